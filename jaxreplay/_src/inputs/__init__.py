"""Checks and converts what users pass."""
