"""Races against the peers. `workloads` lists them, and `python -m benchmarks.speed` runs them."""
