"""Moves rows from a buffer, a checkpoint or a data set into a buffer of other settings."""
