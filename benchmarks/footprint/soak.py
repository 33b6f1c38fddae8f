"""A long run of mixed calls on a `ReplayMemory`, on Linux: python -m benchmarks.footprint.soak

Adds range from one row to 8 MiB. After the first fifth of the calls, neither the private memory nor
the number of compiled programs may grow.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxreplay
from benchmarks.footprint.peak import private_bytes

ROW, MOST_ROWS = np.zeros(256, np.float32), 8192
ROWS = np.ones((MOST_ROWS, *ROW.shape), np.float32)


def learn(total: Any, batch: jaxreplay.Batch) -> tuple[Any, Any, None]:
    return total + batch.weight.sum(), batch.data.sum(1), None


def soak(store: Any, calls: int, compilations: list[Any]) -> bool:
    sampler, rng = jaxreplay.Proportional(), np.random.default_rng(0)
    memory = jaxreplay.ReplayMemory(
        jaxreplay.item_buffer, ROW, 20_000, sampler=sampler, store=store
    )
    operations = [
        (0.55, lambda: memory.add(ROW)),
        (0.05, lambda: memory.add(ROW, priority=rng.random())),
        (0.05, lambda: memory.add(ROWS[: round(MOST_ROWS ** rng.random())])),
        (0.15, lambda: memory.train(learn, np.float32(0), 32, beta=rng.random())),
        (0.15, lambda: memory.update_priorities(memory.sample(32).index, rng.random(32))),
        (0.05, lambda: len(memory)),
    ]
    readings = []
    for part in np.split(rng.choice(len(operations), calls, p=[x for x, _ in operations]), 5):
        for i in part:
            operations[i][1]()
        readings.append((private_bytes() // 10**6, len(compilations)))
    megabytes, programs = zip(*readings, strict=True)
    name = store if isinstance(store, str) else "files"
    print(f"{name}, after each fifth: {megabytes} MB of private memory, {programs} compilations")
    return max(megabytes) < megabytes[0] + 32 and programs[-1] == programs[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000, help="a multiple of 5")
    calls, events = parser.parse_args().calls, []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event) if "backend_compile" in event else None
    )
    with tempfile.TemporaryDirectory(dir=".") as folder:
        is_flat = [soak(store, calls, events) for store in ("device", "host", Path(folder))]
    sys.exit(0 if all(is_flat) else "something grew")
