"""`ReplayMemory`: one mutable buffer, for Python loops."""
