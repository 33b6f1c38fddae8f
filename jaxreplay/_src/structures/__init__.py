"""Data structures that know nothing of replay."""
