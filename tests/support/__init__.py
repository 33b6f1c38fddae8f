"""Helpers for the tests. A test module imports from here, and never from another test module."""
