"""Looking inside a buffer, a memory or a checkpoint: `plot`, and the command `jaxreplay`."""
