"""RETURNN."""
