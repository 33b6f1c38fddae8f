"""What the code needs to know of XLA, and of the versions of JAX."""
