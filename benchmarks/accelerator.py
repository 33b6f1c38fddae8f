"""Checks and races on whatever device JAX sees: python -m benchmarks.accelerator [--quick]

It needs no network. It writes one table, and fails if a check does. Run it from a checkout.
"""

import argparse
import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
from tests.support import driver, kinds, meshes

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


class OnTwoDevices(kinds.Sharded):
    """The tests' own shards are always on the CPU."""

    def make(self, sampler: Any, capacity: int | None = None) -> jaxreplay.Buffer:
        mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
        return meshes.sharded(self.inner, sampler, mesh, capacity)


def follows_the_model(kind: kinds.Kind, sampler: str) -> str | None:
    if kind.shards > jax.device_count():
        return "needs several devices"
    run = driver.Run(kind, kinds.SAMPLERS[sampler], seed=0)
    for operation in OPERATIONS:
        getattr(run, operation)()
        run.check()
    return None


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


def _recorded(store: Any) -> jaxreplay.ReplayMemory:
    memory = jaxreplay.ReplayMemory(atari_buffer, 256, store=store)
    number = np.arange(300)[:, None]
    memory.add(jaxreplay.Step(_frames(number), number, 0.0 * number, number % 50 == 49, number < 0))
    return memory


def stores_and_checkpoints_agree() -> None:
    """Every store gives the device's batch, and so does its checkpoint, in another store."""
    with tempfile.TemporaryDirectory() as folder:
        wanted, path = _recorded("device").sample(32), Path(folder, "saved")
        for store in "device", "host", "compressed", Path(folder, "rows"):
            (memory := _recorded(store)).save(path)
            opened = jaxreplay.ReplayMemory.open(path, store="host", continue_episodes=True)
            for batch in memory.sample(32), opened.sample(32):
                jax.tree.map(np.testing.assert_array_equal, batch, wanted)
            loaded = jaxreplay.load(path).get(wanted.index)
            jax.tree.map(np.testing.assert_array_equal, loaded.data, wanted.data)


def shards_are_saved_and_gathered() -> str | None:
    if (shards := jax.device_count()) == 1:
        return "needs several devices"
    mesh, items = jax.make_mesh((shards,), ("data",)), np.arange(8 * shards)
    buffer = jaxreplay.sharded(jaxreplay.item_buffer, 0, items.size, mesh=mesh).add(items)
    with tempfile.TemporaryDirectory() as folder:
        jaxreplay.save(folder, buffer)
        whole = jaxreplay.load(folder, lambda: jaxreplay.item_buffer(0, items.size))
    assert sorted(whole.contents()[0].tolist()) == items.tolist()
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
            f"The naive model: {kind}, {sampler}": functools.partial(
                follows_the_model, kinds.ALL[kind], sampler
            )
            for kind, sampler in PAIRS[: 1 if quick else None]
        },
        "The naive model: shards": functools.partial(
            follows_the_model, OnTwoDevices(kinds.Transitions()), "blend"
        ),
        "Rows keep their bits": rows_keep_their_bits,
        "Stores, save and load": stores_and_checkpoints_agree,
        "A checkpoint of shards": shards_are_saved_and_gathered,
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
