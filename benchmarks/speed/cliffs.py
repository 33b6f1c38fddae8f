"""Two forms of program that some versions of XLA run in time that grows with the capacity."""

from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreplay
import jaxreplay.flashbax
from benchmarks.common.timing import Contender, scanned

ROW = np.zeros(16, np.float32)
SEEDS, ENVS, WIDTH, STEPS = 2, 8, 512, 2000


def _one_row(storage: str, capacity: int) -> Contender:
    rows = np.ones((4, 1, *ROW.shape), np.float32)
    if storage == "items":
        buffer = jaxreplay.item_buffer(ROW, capacity)
    else:
        example, no = jaxreplay.Step(ROW, 0, 0.0, False, False), np.zeros((4, 1), bool)
        buffer = jaxreplay.transition_buffer(example, capacity, num_envs=1, autoreset="next_step")
        rows = jaxreplay.Step(rows, no, no, no, no)
    return scanned(lambda buffer, row, _: (buffer.add(row), ()), buffer, rows, steps=1000)


def one_row() -> dict[str, Contender]:
    """A `scan` that adds one row of 16 floats at each step."""
    return {
        f"{storage} at 10^{power}": _one_row(storage, 10**power)
        for storage in ("items", "transitions")
        for power in (3, 6)
    }


def _sweep(library: Any) -> Contender:
    buffer = library.make_trajectory_buffer(ENVS, 32, 1, 1, 32, max_length_time_axis=625)

    def run(key: Array) -> Array:
        rows = jax.random.normal(key, (ENVS, 1, WIDTH))

        def step(carry: Any, key: Array) -> tuple[Any, None]:
            state, mean = carry
            state = buffer.add(state, rows + mean)
            return (state, buffer.sample(state, key).experience.mean((0, 1)) / 2), None

        start = buffer.init(jnp.zeros(WIDTH)), jnp.zeros(WIDTH)
        return lax.scan(step, start, jax.random.split(key, STEPS))[0][1]

    sweep, keys = jax.jit(jax.vmap(run)), jax.random.split(jax.random.key(0), SEEDS)
    return Contender(lambda: jax.block_until_ready(sweep(keys)), STEPS)


def sweep() -> dict[str, Contender]:
    """A whole run under a `vmap` over seeds, which batches the data but not the cursors."""
    return {"ours": _sweep(jaxreplay.flashbax), "flashbax": _sweep(flashbax)}
