"""One program written for flashbax, run on flashbax and on `jaxreplay.flashbax`, in 2^20 slots."""

import functools
from typing import Any, NamedTuple

import flashbax
import jax
import jax.numpy as jnp
from jax import Array

import jaxreplay.flashbax
from benchmarks.common import peers
from benchmarks.common.data_shapes import teams
from benchmarks.common.timing import Contender, looped, scanned
from benchmarks.speed.reference import errors, items

CAPACITY, ENVS, BATCH = 2**20, 64, 256
_FILL = 256  # steps of each environment in one add, while filling


class Case(NamedTuple):
    title: str
    constructor: str
    options: dict[str, Any]
    time: int = 1  # steps of each environment in one add
    times: float = 1  # the target


_FLAT = {
    "max_length": CAPACITY,
    "min_length": ENVS,
    "sample_batch_size": BATCH,
    "add_sequences": True,
}
_ITEMS = _FLAT | {"add_batches": True}
_WINDOWS = {
    "add_batch_size": ENVS,
    "sample_batch_size": 32,
    "sample_sequence_length": 16,
    "period": 1,
    "min_length_time_axis": 16,
    "max_length_time_axis": CAPACITY // ENVS,
}
CASES = {
    "items": Case("uniform items", "make_item_buffer", _ITEMS),
    "pairs": Case("uniform pairs", "make_flat_buffer", _FLAT | {"add_batch_size": ENVS}),
    "trajectories": Case("uniform trajectories", "make_trajectory_buffer", _WINDOWS, time=8),
    "prioritised": Case("prioritised items", "make_prioritised_item_buffer", _ITEMS, times=4),
}


def _step(buffer: Any, state: Any, new: Any, key: Array) -> tuple[Any, Array]:
    """Add, sample, read every leaf, and set priorities if there are any."""
    state = buffer.add(state, new)
    sample = buffer.sample(state, key)
    data = sample.experience
    error = errors(data.first) + errors(data.second) if isinstance(data, tuple) else errors(data)
    if not hasattr(buffer, "set_priorities"):
        return state, error.sum()
    state = buffer.set_priorities(state, sample.indices, peers.flashbax_priorities(error))
    return state, (peers.flashbax_weights(sample.probabilities) * error).sum()


def _contender(case: Case, buffer: Any, filler: Any = None) -> Contender:
    state, chunk = buffer.init(jax.device_put(items())), jax.device_put(items(ENVS, _FILL))
    add = jax.jit((filler or buffer).add, donate_argnums=0)
    for _ in range(CAPACITY // ENVS // _FILL):
        state = add(state, chunk)
    return scanned(functools.partial(_step, buffer), state, items(16, ENVS, case.time))


def field(case: Case) -> dict[str, Contender]:
    ours, theirs = (getattr(x, case.constructor) for x in (jaxreplay.flashbax, flashbax))
    found = {"ours": _contender(case, ours(**case.options))}
    if "prioritised" not in case.constructor:
        return found | {"flashbax": _contender(case, theirs(**case.options))}
    make = functools.partial(peers.prioritized_flashbax, theirs, **case.options)
    # The states are alike under both settings, and this one fills faster.
    return found | {
        f"flashbax ({device})": _contender(case, make(device), make("gpu"))
        for device in peers.FLASHBAX_DEVICES
    }


def from_a_vault() -> dict[str, Contender]:
    """As og-marl samples: 32 windows of 20 from what a Vault's `read` gives, in one call each."""
    experience = jax.device_put(teams(1, 200_000))
    keys = list(jax.random.split(jax.random.key(0), 50))

    def contender(library: Any) -> Contender:
        state_type = library.trajectory_buffer.TrajectoryBufferState
        state = state_type(
            experience=experience, current_index=jnp.array(0), is_full=jnp.array(True)
        )
        sample = jax.jit(library.make_trajectory_buffer(1, 32, 20, 1, 20, None, 20).sample)
        return looped(lambda i: sample(state, keys[i]))

    return {"ours": contender(jaxreplay.flashbax), "flashbax": contender(flashbax)}
