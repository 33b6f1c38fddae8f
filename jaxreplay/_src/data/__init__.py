"""Moves rows from data sets, buffers and memories into buffers and memories."""
