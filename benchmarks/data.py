"""Loading a data set, on a CPU under Linux: python -m benchmarks.data [STEPS ...]

The eviction policies' step is here too, and is raced by `python -m benchmarks.speed`.
"""

import argparse
import statistics
import sys

import jax
import numpy as np

import jaxreplay
from benchmarks.peak import with_peak
from benchmarks.reference import PROPORTIONAL, Reference, errors, fill, items
from benchmarks.timing import Contender, nbytes, race, scanned


def evicting(evict: str) -> dict[str, Contender]:
    """The reference step on a full buffer, large and small."""

    def contender(capacity: int) -> Contender:
        key = jax.random.key(0) if evict == "reservoir" else None
        empty = jaxreplay.item_buffer(items(), capacity, sampler=PROPORTIONAL, evict=evict, key=key)
        full = fill(lambda buffer, x: buffer.add(x, priority=errors(x)), empty, capacity)
        step = Reference(capacity)
        return scanned(step.our_step, full, items(16, step.add))

    return {"ours": contender(2**20), "ours at 2^14": contender(2**14)}


def half_cheetah(steps: int) -> dict[str, np.ndarray]:
    """Random numbers in the shapes of D4RL's HalfCheetah sets, with episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    obs = rng.random((steps // 1000, 1001, 17), np.float32)
    return {
        "observations": obs[:, :-1].reshape(-1, 17),
        "next_observations": obs[:, 1:].reshape(-1, 17),
        "actions": rng.random((steps, 6), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % 1000 == 999,
    }


def loading(steps: int) -> bool:
    data = half_cheetah(steps)
    contenders = {
        "from_dataset": Contender(lambda: jaxreplay.from_dataset(data), 1),
        "copy": Contender(lambda: [x.copy() for x in data.values()], 1),
    }
    ours, copy = race(contenders).values()
    ratios = [a / b for a, b in zip(ours["rounds"], copy["rounds"], strict=True)]
    buffer, grown = with_peak(lambda: jaxreplay.from_dataset(data))
    ratio, memory = statistics.median(ratios), grown / nbytes(buffer)
    print(
        f"{int(buffer.size):,} transitions in {ours['microseconds'] / 1e3:,.0f} ms: {ratio:.1f} "
        f"({min(ratios):.1f} - {max(ratios):.1f}) times a copy of the arrays; target 10. Peak "
        f"memory beside the source: {memory:.2f} times the buffer's {nbytes(buffer) / 1e6:,.0f} "
        f"MB; target 1.5."
    )
    return buffer.size == steps and ratio < 10 and memory < 1.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", type=int, nargs="*", default=[10**6, 10**7], help="multiples of 1,000"
    )
    jax.config.update("jax_platforms", "cpu")
    met = [loading(steps) for steps in parser.parse_args().steps]
    sys.exit(0 if all(met) else "a target was missed")
