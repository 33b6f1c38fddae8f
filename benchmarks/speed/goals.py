"""1,024 observations, each with a later one of its episode, a geometric number of steps on.

They come from 1,000,000 steps in episodes of 1,000. The peer is NumPy indexing, which is given the
end of each step's episode beforehand.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay
from benchmarks.common.timing import Contender, looped, scanned

STEPS, EPISODE, WIDTH, PAIRS, GAMMA = 1_000_000, 1000, 29, 1024, 0.99


def pairs(buffer: jaxreplay.Buffer, key: Array) -> tuple[Array, Array]:
    """The recipe of docs/reach_goals.md."""
    sample_key, goal_key = jax.random.split(key)
    batch = buffer.sample(sample_key, PAIRS)
    offset = jax.random.geometric(goal_key, 1 - GAMMA, (PAIRS,))
    offset = jnp.minimum(offset, buffer.steps_left(batch.index))
    return batch.data.obs, buffer.ahead(batch.index, offset).data.obs


def _filled(obs: np.ndarray) -> jaxreplay.Buffer:
    example = jaxreplay.Step(obs[0], None, 0.0, False, False)
    buffer = jaxreplay.transition_buffer(example, STEPS, num_envs=1, autoreset="same_step")
    last = (np.arange(STEPS) % EPISODE == EPISODE - 1)[:, None]
    never = np.zeros_like(last)
    return buffer.add(jaxreplay.Step(obs[:, None], None, never, never, last))


def _ours_from_python(buffer: jaxreplay.Buffer) -> Contender:
    draw = jax.jit(lambda buffer, i: pairs(buffer, jax.random.key(i)))
    seeds = np.random.default_rng(0)
    return looped(lambda _: draw(buffer, np.uint32(seeds.integers(2**32))))


def _numpy(obs: np.ndarray) -> Contender:
    rng, steps = np.random.default_rng(0), np.arange(STEPS)
    ends = steps - steps % EPISODE + EPISODE - 1

    def draw(_: int) -> Any:
        rows = rng.integers(STEPS, size=PAIRS)
        goals = np.minimum(rows + rng.geometric(1 - GAMMA, PAIRS), ends[rows])
        return obs[rows], obs[goals]

    return looped(draw)


def field() -> dict[str, Contender]:
    obs = np.random.default_rng(0).random((STEPS, WIDTH), np.float32)
    return {
        "ours": scanned(lambda b, _, key: (b, pairs(b, key)), _filled(obs), np.zeros(1)),
        "ours from Python": _ours_from_python(_filled(obs)),
        "numpy": _numpy(obs),
    }
