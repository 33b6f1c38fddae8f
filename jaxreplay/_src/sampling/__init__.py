"""Samplers: which slot is drawn, and how likely that was. Never data."""
