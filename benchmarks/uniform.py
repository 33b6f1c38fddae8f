"""Uniform transitions and windows from 64 environments, in 2^20 slots, against flashbax's."""

import warnings
from collections.abc import Callable
from typing import Any

import flashbax
import jax
from jax import Array

import jaxreplay
from benchmarks.data_shapes import errors, items
from benchmarks.timing import Contender, scanned

CAPACITY, ENVS, BATCH, WINDOWS, LENGTH, GAMMA = 2**20, 64, 256, 32, 16, 0.99
_FILL = 256  # steps of each environment in one add, while filling


def _steps(*shape: int) -> jaxreplay.Step:
    x = items(*shape)
    return jaxreplay.Step(x["obs"], x["action"], x["reward"], x["done"], None)


def _target(t: jaxreplay.Transition) -> Array:
    return (t.obs.sum(1) + t.action + t.reward + t.discount * t.next_obs.sum(1)).sum()


def _both(
    name: str, empty: Callable[[], Any], add: Any, read: Any, chunk: Any, new: Any
) -> dict[str, Contender]:
    """One contender that adds a step of each environment, and one that samples and reads."""

    def full() -> Any:
        state, fill = empty(), jax.jit(add, donate_argnums=0)
        for _ in range(CAPACITY // ENVS // _FILL):
            state = fill(state, chunk)
        return state

    return {
        f"{name} add": scanned(lambda state, x, _: (add(state, x), ()), full(), new),
        f"{name} sample": scanned(lambda state, _, key: (state, read(state, key)), full(), new),
    }


def transitions() -> dict[str, Contender]:
    with warnings.catch_warnings(action="ignore"):
        flat = flashbax.make_flat_buffer(CAPACITY, ENVS, BATCH, True, ENVS)

    def theirs(state: Any, key: Array) -> Array:
        a, b = flat.sample(state, key).experience
        discount = GAMMA * ~a.terminated
        return _target(jaxreplay.Transition(a.obs, a.action, a.reward, discount, b.obs, None))

    return _both(
        "ours",
        lambda: jaxreplay.transition_buffer(
            _steps(), CAPACITY, num_envs=ENVS, autoreset="same_step", gamma=GAMMA
        ),
        jaxreplay.add,
        lambda buffer, key: _target(buffer.sample(key, BATCH).data),
        _steps(_FILL, ENVS),
        _steps(16, 1, ENVS),
    ) | _both(
        "flashbax",
        lambda: flat.init(jax.device_put(_steps())),
        flat.add,
        theirs,
        _steps(ENVS, _FILL),
        _steps(16, ENVS, 1),
    )


def windows() -> dict[str, Contender]:
    theirs = flashbax.make_trajectory_buffer(
        ENVS, WINDOWS, LENGTH, 1, LENGTH, max_length_time_axis=CAPACITY // ENVS
    )
    return _both(
        "ours",
        lambda: jaxreplay.sequence_buffer(items(), CAPACITY, num_envs=ENVS, length=LENGTH),
        jaxreplay.add,
        lambda buffer, key: errors(buffer.sample(key, WINDOWS).data).sum(),
        items(_FILL, ENVS),
        items(16, 1, ENVS),
    ) | _both(
        "flashbax",
        lambda: theirs.init(jax.device_put(items())),
        theirs.add,
        lambda state, key: errors(theirs.sample(state, key).experience).sum(),
        items(ENVS, _FILL),
        items(16, ENVS, 1),
    )
