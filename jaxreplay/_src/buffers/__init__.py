"""Joins storage to sampling, and routes operations to pools and shards."""
