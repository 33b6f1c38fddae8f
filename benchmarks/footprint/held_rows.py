"""What a checkpoint of 100 steps costs, at two capacities.

python -m benchmarks.footprint.held_rows

Observations of 64 bytes at the large capacity show what the bookkeeping alone costs.
"""

import statistics
import tempfile
import time

import numpy as np
import psutil

import jaxreplay

CASES = {
    "frames, capacity 10,000": ((84, 84), 10_000),
    "frames, capacity 1,000,000": ((84, 84), 1_000_000),
    "bookkeeping, capacity 1,000,000": ((8, 8), 1_000_000),
}


def holding(steps: int, shape: tuple[int, ...], capacity: int) -> jaxreplay.ReplayMemory:
    example = jaxreplay.Step(np.zeros(shape, np.uint8), 0, 0.0, False, False)
    memory = jaxreplay.ReplayMemory(
        jaxreplay.transition_buffer,
        example,
        capacity,
        num_envs=1,
        autoreset="next_step",
        store="host",
    )
    for frame in np.random.default_rng(0).integers(0, 256, (steps, *shape), np.uint8):
        memory.add(example.replace(obs=frame))
    return memory


def main() -> None:
    memories = {name: holding(100, *case) for name, case in CASES.items()}
    rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in CASES}
    for _ in range(6):
        for name, memory in memories.items():
            resumed = holding(0, *CASES[name])
            with tempfile.TemporaryDirectory() as folder:
                start = time.perf_counter()
                memory.save(folder)
                saved, resident = time.perf_counter(), psutil.Process().memory_info().rss
                resumed.load(folder, continue_episodes=True)
                loading = time.perf_counter() - saved
                grown = psutil.Process().memory_info().rss - resident
            assert len(resumed) == len(memory)
            rounds[name].append((saved - start, loading, grown / 1e6))
    for name, (_compiling, *others) in rounds.items():
        saving, loading, grown = map(statistics.median, zip(*others, strict=True))
        print(f"{name}: save {saving:.2f} s; load {loading:.2f} s, and {grown:.0f} MB more")


if __name__ == "__main__":
    main()
