"""Adds to and samples plain states, by laying one of our buffers over their arrays."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.constructors import sequence_buffer
from jaxreplay._src.flashbax.rings import cursors, get_tree_shape_prefix, step_of
from jaxreplay._src.flashbax.states import TrajectoryBufferState, extent
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.indexing import NOWHERE
from jaxreplay._src.xla.selects import zero_unless

ArrayState = TrajectoryBufferState  # Pickles that 0.3.0 wrote name a plain state by this path.


class _Overlay(struct.PyTreeNode):
    """Stands in a buffer for its `Table`. Each lane's first row is the state's oldest step."""

    experience: PyTree  # [env, time, ...]
    oldest: Array  # int32[]
    spec: Spec = struct.field(pytree_node=False)
    lane_length: int = struct.field(pytree_node=False)

    def _at(self, rows: Array) -> tuple[Array, Array]:
        env, nth = jnp.divmod(rows, self.lane_length)
        return env, (self.oldest + nth) % get_tree_shape_prefix(self.experience, 2)[1]

    def read(self, rows: Array) -> PyTree:
        at = self._at(rows)
        data = jax.tree.map(lambda x: x.at[at].get(mode="clip"), self.experience)
        return zero_unless(rows != NOWHERE, data)

    def write(self, rows: Array, data: PyTree) -> Self:
        at = self._at(rows)
        written = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), self.experience, data)
        return self.replace(experience=written)


def _laid_over(state: Any, length: int, period: int) -> Buffer:
    """A sequence buffer that reads and writes the state's arrays. It costs nothing under `jit`."""
    if np.ndim(state.is_full) or np.ndim(state.current_index):
        raise ValueError("this is a stack of states. Call the buffer's functions under jax.vmap.")
    envs, time = get_tree_shape_prefix(state.experience, 2)
    if length > time:
        raise ValueError(
            f"state has {time} steps for each environment, too few for windows of {length}."
        )
    capacity = envs * max(time, length + period - 1)
    make = functools.partial(sequence_buffer, num_envs=envs, length=length, period=period)
    empty, (oldest, held) = make(step_of(state.experience), capacity), extent(state)
    table = _Overlay(state.experience, oldest, engine.tables(empty)[0].spec, empty.capacity // envs)
    return engine.with_cursors(engine.with_tables(empty, [table]), held, held)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def sample(state: Any, key: Array, batch_size: int, length: int, period: int) -> PyTree:
    """Windows, from any state that has the three fields."""
    return _laid_over(state, length, period).sample(key, batch_size, normalize=None).data


@jax.jit
def add(state: Any, steps: PyTree) -> Any:
    """`state`, in its own type, after these `[time, env]` steps."""
    buffer = _laid_over(state, 1, 1).add(steps)
    (table,), ring = engine.tables(buffer), cursors(buffer)
    index = (table.oldest + ring.head[0]) % ring.length
    return state.replace(
        experience=table.experience,
        current_index=index.astype(jnp.result_type(state.current_index)),
        is_full=ring.held[0] == ring.length,
    )
