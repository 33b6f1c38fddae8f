"""`save` and `load`: a buffer's content in files."""
