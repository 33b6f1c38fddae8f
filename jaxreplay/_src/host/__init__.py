"""`ReplayMemory` and what it is made of: the only mutable code."""
