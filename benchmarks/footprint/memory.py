"""Memory at full size, on a CPU under Linux.

python -m benchmarks.footprint.memory {atari,checkpoint}
"""

import argparse
import functools
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay
from benchmarks.common.images import N_STEP, STACK, atari_buffer
from benchmarks.common.timing import nbytes
from benchmarks.footprint.peak import with_peak

FRAME = 84 * 84


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def frame(number: jax.Array) -> jax.Array:
    """Different bytes for each step."""
    x = (number[..., None].astype(jnp.uint32) + 1) * (jnp.arange(FRAME, dtype=jnp.uint32) + 40_503)
    return (x >> 7).astype(jnp.uint8).reshape(*number.shape, 84, 84)


def atari() -> bool:
    """Fill a million frames, and read transitions back from all over them."""
    capacity, envs, chunk = 1_000_000, 8, 125

    def add(buffer: jaxreplay.Buffer, start: jax.Array) -> jaxreplay.Buffer:
        number = start + jnp.arange(chunk * envs).reshape(chunk, envs)
        never = jnp.zeros(number.shape, bool)
        return buffer.add(jaxreplay.Step(frame(number), number, never, never, never))

    buffer, add = atari_buffer(capacity, envs), jax.jit(add, donate_argnums=0)
    for start in range(0, capacity + 8000, chunk * envs):
        buffer = jax.block_until_ready(add(buffer, start))
    batch = buffer.sample(jax.random.key(0), 256)
    stacked = batch.data.action[:, None] + envs * jnp.arange(1 - STACK, 1)
    right = all(
        (obs == jnp.moveaxis(frame(stacked + envs * ahead), 1, -1)).all()
        for obs, ahead in ((batch.data.obs, 0), (batch.data.next_obs, N_STEP))
    )
    offsets = np.asarray(batch.index.slot, np.int64) * FRAME
    beyond = [int((offsets > 2**bits).sum()) for bits in (31, 32)]
    state, peak = nbytes(buffer) / 1e9, peak_gigabytes()
    print(
        f"{int(buffer.size):,} transitions: state {state:.2f} GB, peak process memory {peak:.2f} GB"
    )
    print(
        f"bytes right in 256 rows: {right} ({beyond[0]} past element 2^31, {beyond[1]} past 2^32)"
    )
    return right and all(beyond) and state < 7.3 and peak < 9


def checkpoint() -> bool:
    """Save 512 MB of incompressible data, let go of it, and load it. Compiling counts."""
    capacity, chunk = 128_000, 1000

    def make() -> jaxreplay.Buffer:
        return jaxreplay.item_buffer(jnp.zeros(1000), capacity, sampler=jaxreplay.Proportional())

    def add(buffer: jaxreplay.Buffer, key: jax.Array) -> jaxreplay.Buffer:
        return buffer.add(jax.random.bits(key, (chunk, 1000)).astype(jnp.float32))

    def measured(doing: str, work: Callable[[], Any], held: int) -> tuple[Any, float]:
        start = time.perf_counter()
        result, grown = with_peak(work)
        print(
            f"{doing} {size / 1e6:,.0f} MB in {time.perf_counter() - start:.1f} s, with a peak of "
            f"{held + grown / size:.2f} buffers; target 1.5"
        )
        return result, held + grown / size

    buffer, add = make(), jax.jit(add, donate_argnums=0)
    for key in jax.random.split(jax.random.key(0), capacity // chunk):
        buffer = jax.block_until_ready(add(buffer, key))
    size, wanted = nbytes(buffer), buffer.sample(jax.random.key(0), 256).data
    with tempfile.TemporaryDirectory() as folder:
        _, saving = measured("saved", functools.partial(jaxreplay.save, folder, buffer), 1)
        del buffer
        buffer, loading = measured(
            "loaded", lambda: jaxreplay.load(folder, jax.eval_shape(make)), 0
        )
    same = bool((buffer.sample(jax.random.key(0), 256).data == wanted).all())
    print(f"same samples: {same}")
    return same and max(saving, loading) < 1.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["atari", "checkpoint"])
    met = {"atari": atari, "checkpoint": checkpoint}[parser.parse_args().benchmark]()
    sys.exit(0 if met else "a target was missed")
