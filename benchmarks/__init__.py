"""Measurements. Nothing here is a test: `make bench` and `make soak` print figures."""
