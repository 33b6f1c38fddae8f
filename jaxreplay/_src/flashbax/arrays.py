"""States that are flashbax's three plain fields. A buffer is laid over them for each call."""

import functools
from typing import Any, Generic, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.constructors import sequence_buffer
from jaxreplay._src.flashbax.records import Experience, Record
from jaxreplay._src.inputs.spec import Shape, Spec, label, named_leaves
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import NOWHERE, zero_unless

FIELDS = {"experience", "current_index", "is_full"}


class ArrayState(Generic[Experience], Record):
    """A uniform buffer's state, which keeps the arrays that it was made from."""

    experience: Experience  # [env, time, ...]
    current_index: Array
    is_full: Array


def get_tree_shape_prefix(tree: PyTree, n_axes: int = 1) -> Shape:
    """The first `n_axes` sizes, which every leaf must share."""
    found = {np.shape(x)[:n_axes]: label("tree", path) for path, x in named_leaves(tree)}
    if [len(shape) for shape in found] != [n_axes]:
        came = ", ".join(f"{path} starts with {shape}" for shape, path in found.items())
        raise ValueError(f"every leaf needs the same {n_axes} leading axes: {came or 'none came'}.")
    return next(iter(found))


def step_of(experience: PyTree) -> PyTree:
    """One step of one environment, as an abstract example."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), experience)


def extent(state: Any) -> tuple[Array, Array]:
    """The position of the oldest step on the time axis, and how many steps are held."""
    index, is_full = jnp.asarray(state.current_index, jnp.int32), jnp.asarray(state.is_full, bool)
    time = get_tree_shape_prefix(state.experience, index.ndim + 2)[-1]
    index = jnp.clip(index, 0, time)  # A state that is filled to the end may say either.
    return jnp.where(is_full, index, 0), jnp.where(is_full, time, index)


def with_cursors(buffer: Buffer, written: Any, held: Any) -> Buffer:
    """`buffer` as if each lane had taken `written` steps, and kept the last `held`."""
    members, ring = rows.Members.of(buffer), rows.ring(buffer)
    (state,), _ = rows.export(buffer, members)
    laps, head = divmod(written, ring.length)
    for name, x in ("storage-laps", laps), ("storage-head", head), ("storage-held", held):
        state[name] = jnp.full_like(state[name], x)
    return rows.with_tables(rows.restore(buffer, members, [state], {}), rows.tables(buffer))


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


def _laid_over(state: ArrayState, length: int, period: int) -> Buffer:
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
    table = _Overlay(state.experience, oldest, rows.tables(empty)[0].spec, empty.capacity // envs)
    return with_cursors(rows.with_tables(empty, [table]), held, held)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def sample(state: Any, key: Array, batch_size: int, length: int, period: int) -> PyTree:
    """Windows, from any state that has the three fields."""
    arrays = ArrayState(state.experience, state.current_index, state.is_full)
    return _laid_over(arrays, length, period).sample(key, batch_size, normalize=None).data


@jax.jit
def add(state: Any, steps: PyTree) -> Any:
    """`state`, in its own type, after these `[time, env]` steps."""
    buffer = _laid_over(state, 1, 1).add(steps)
    (table,), time = rows.tables(buffer), rows.ring(buffer).length
    index = (table.oldest + rows.ring(buffer).head[0]) % time
    return state.replace(
        experience=table.experience,
        current_index=index.astype(jnp.result_type(state.current_index)),
        is_full=rows.ring(buffer).held[0] == time,
    )
