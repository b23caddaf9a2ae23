"""Barriers, votes and the iteration built on them. No framework is known here."""
