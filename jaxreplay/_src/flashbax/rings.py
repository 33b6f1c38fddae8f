"""Where flashbax's `[env, time]` positions lie in one of our buffers, whose rings may be longer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Shape, label, named_leaves
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.indexing import iota


def get_tree_shape_prefix(tree: PyTree, n_axes: int = 1) -> Shape:
    """The first `n_axes` sizes, which every leaf must share."""
    found = {np.shape(x)[:n_axes]: label("tree", path) for path, x in named_leaves(tree)}
    if [len(shape) for shape in found] != [n_axes]:
        came = ", ".join(f"{path} starts with {shape}" for shape, path in found.items())
        raise ValueError(f"every leaf needs the same {n_axes} leading axes: {came or 'none came'}.")
    return next(iter(found))


def step_of(experience: PyTree) -> PyTree:
    """One step of one environment, as an abstract template."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), experience)


class RingCursors(NamedTuple):
    """Of each environment's ring, or of the only ring of items."""

    head: Array  # int32[env]: the position to write next
    held: Array  # int32[env]
    laps: Array  # uint32[env]: how often the head has wrapped
    length: int


def cursors(buffer: Buffer) -> RingCursors:
    (config,), (head, held, laps) = engine.config_of(buffer).pools, engine.cursors(buffer)
    return RingCursors(head.ravel(), held.ravel(), laps.ravel(), config.capacity // config.num_envs)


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
