"""What the benchmarks share: the timer, the peers and the data."""
