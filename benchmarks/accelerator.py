"""Checks and races on whatever device JAX sees: python -m benchmarks.accelerator [--quick]

It needs no network. It writes one table, and fails if a check does. Run it from a checkout.
"""

import argparse
import functools
import gc
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jaxreplay
from benchmarks.common.images import N_STEP, STACK, atari_buffer
from benchmarks.common.timing import race
from benchmarks.speed import tables
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.run import compare, setting
from benchmarks.speed.workloads import WORKLOADS
from tests.support import driver, kinds

# Each storage and each sampler comes at least once.
PAIRS = [
    ("transitions", "proportional"),
    ("items", "rank"),
    ("items", "distinct"),
    ("sequences", "uniform"),
    ("episodes", "custom_blend"),
    ("scored", "stored"),
]
OPERATIONS = ["add", "add", "update"] * 4 + ["clear", "add", "update"]
_CHUNK = 2000  # frames in one add


def follows_the_model(kind: str, sampler: str) -> None:
    run = driver.Run(kinds.ALL[kind], kinds.SAMPLERS[sampler], seed=0)
    for operation in OPERATIONS:
        getattr(run, operation)()
        run.check()


def rows_keep_their_bits() -> None:
    """Random bits, among them NaNs and subnormal numbers, in narrow, wide and large leaves."""
    rng, dtypes = np.random.default_rng(0), (jnp.float32, jnp.bfloat16, jnp.int32, jnp.uint8)
    items = [
        rng.integers(256, size=(512, width * jnp.dtype(dtype).itemsize), dtype=np.uint8).view(dtype)
        for dtype in dtypes
        for width in (1, 17, 67, 1100)
    ]
    buffer = jaxreplay.item_buffer([x[0] for x in items], 512).add(items)
    for got, wanted in zip(buffer.peek(512).data, items, strict=True):
        assert np.asarray(got).tobytes() == wanted.tobytes()


def _frames(number: jax.Array) -> jax.Array:
    pixel = jnp.arange(84 * 84).reshape(84, 84)
    return ((number[..., None, None] >> pixel % 3 * 8) + pixel).astype(jnp.uint8)


def holds_frames(count: int) -> str | None:
    """A million of them lie past elements 2^31 and 2^32 of their array."""
    stats = jax.devices()[0].memory_stats() or {"bytes_limit": psutil.virtual_memory().available}
    if stats["bytes_limit"] < 1.25 * count * 84 * 84:
        return "do not fit"

    @functools.partial(jax.jit, donate_argnums=0)
    def add(buffer: jaxreplay.Buffer, first: int) -> jaxreplay.Buffer:
        number = first + jnp.arange(_CHUNK)[:, None]
        return buffer.add(jaxreplay.Step(_frames(number), number, 0.0 * number, *[number < 0] * 2))

    buffer = functools.reduce(add, range(0, count, _CHUNK), atari_buffer(count))
    t = buffer.sample(jax.random.key(0), 256).data
    assert t.action.max() > 0.9 * count
    for stack, ahead in (t.obs, 0), (t.next_obs, N_STEP):
        numbers = t.action[:, None] + ahead + jnp.arange(1 - STACK, 1)
        wanted = jnp.where(numbers[..., None, None] >= 0, _frames(numbers), 0)
        assert (stack == jnp.moveaxis(wanted, 1, -1)).all()
    return None


def raced(name: str) -> str:
    workload = WORKLOADS[name]
    results = race(AGENTS[name].field(compiles=1) if name in AGENTS else workload.field())
    c = next(filter(None, (compare(target, results) for target in workload.targets)), None)
    ours = f"{tables.rounded(results[workload.targets[0].ours]['microseconds'])} µs"
    return (
        ours if c is None else f"{ours}, {tables.rounded(c['ratio'])} times as fast as {c['peer']}"
    )


def tasks(quick: bool) -> dict[str, Callable[[], str | None]]:
    frames = 2 * _CHUNK if quick else 10**6
    races = ["purejaxrl"] if quick else ["uniform", "reference", *AGENTS]
    return {
        **{
            f"The naive model: {', '.join(pair)}": functools.partial(follows_the_model, *pair)
            for pair in PAIRS[: 1 if quick else None]
        },
        "Rows keep their bits": rows_keep_their_bits,
        f"{frames:,} Atari frames": functools.partial(holds_frames, frames),
        **{
            WORKLOADS[name].title: functools.partial(raced, name)
            for name in [*races, "loop_uniform"]
        },
    }


def report(quick: bool) -> str:
    """A table in Markdown. A task that fails shows as FAILED, and the others still run."""
    rows = []
    for title, task in tasks(quick).items():
        start = time.perf_counter()
        try:
            result = task() or "right"
        except Exception as error:
            traceback.print_exc()
            result = f"FAILED with {type(error).__name__}"
        rows.append([title, result, f"{time.perf_counter() - start:.0f}"])
        print(*rows[-1][:2], sep=": ", file=sys.stderr, flush=True)
        gc.collect()
    git = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
    commit = subprocess.run(git, capture_output=True, text=True).stdout.strip() or "unknown"
    heading = f"{setting()}, jaxreplay {jaxreplay.__version__} at commit {commit}"
    return f"{heading}\n\n{tables.markdown(['Task', 'Result', 'Seconds'], rows)}\n"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few small tasks of each kind")
    parser.add_argument("--output", type=Path, default=Path("accelerator.md"))
    args = parser.parse_args()
    args.output.write_text(table := report(args.quick))
    print(table)
    sys.exit("FAILED" in table)
