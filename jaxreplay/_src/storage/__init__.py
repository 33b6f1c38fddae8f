"""Storages: what is kept, and how a slot becomes a training example. Never priorities."""
