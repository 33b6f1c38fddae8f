"""Where flashbax's `[env, time]` positions lie in one of our buffers, whose rings may be longer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Shape, label, named_leaves
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import iota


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


def cursors(buffer: Buffer) -> Any:
    """Each ring's head, held rows and laps."""
    return jax.tree.map(jnp.ravel, rows.ring(buffer))


def with_cursors(buffer: Buffer, written: Any, held: Any) -> Buffer:
    """`buffer` as if each lane had taken `written` steps, and kept the last `held`."""
    members, ring = rows.Members.of(buffer), rows.ring(buffer)
    (state,), _ = rows.export(buffer, members)
    laps, head = divmod(written, ring.length)
    for name, x in ("storage-laps", laps), ("storage-head", head), ("storage-held", held):
        state[name] = jnp.full_like(state[name], x)
    return rows.with_tables(rows.restore(buffer, members, [state], {}), rows.tables(buffer))


def flashbax_head(buffer: Buffer, time: int) -> Array:
    """`[env]`: where each ring's head would be, if the ring had `time` rows."""
    ring = cursors(buffer)
    gained = ring.laps % time * (ring.length - time) % time
    return (gained.astype(jnp.int32) + ring.head) % time


def table_rows(buffer: Buffer, time: int) -> Array:
    """`[env, time]`: the table's row for each position of flashbax's rings."""
    ring = cursors(buffer)
    age = (flashbax_head(buffer, time)[:, None] - 1 - iota(time)[None]) % time
    return iota(len(age))[:, None] * ring.length + (ring.head[:, None] - 1 - age) % ring.length
