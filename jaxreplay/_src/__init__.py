"""The private implementation. docs/architecture.md is its map."""
