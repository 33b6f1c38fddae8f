"""Deals items to the shards in turn, when an add does not divide evenly among them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.records import PyTree
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.indexing import iota, only, put, take
from jaxreplay._src.xla.sums import ceil_div


def add_in_turn(
    core: Core,
    items: PyTree,
    priority: Array | None,
    mask: Array | None,
    envs: None,
    is_real: Array | None = None,
) -> Core:
    """`Core.add`, for a shard that is given all the items, and takes those whose turn it has."""
    shape, axis_name = core.config.example.batch_axes(items), core.config.axis_name
    if 0 in shape:
        return core
    shard, shards, kept = lax.axis_index(axis_name), core.config.shards, Kept.flat(mask, shape)
    turn = lax.psum(turns_taken(core.layout.export(), core.layout.num_slots, shards), axis_name)
    is_own = kept.flags & ((turn + kept.before) % shards == shard)
    rows = jnp.full(ceil_div(is_own.size, shards), -1, jnp.int32)
    rows = put(rows, only(is_own, kept.before // shards), iota(is_own.size))

    def own(x: Array) -> Array:
        return take(x.reshape(is_own.size, *x.shape[len(shape) :]), rows)

    items = jax.tree.map(own, items)
    priority = None if priority is None else own(jnp.broadcast_to(priority, shape))
    is_real = jnp.ones(shape, bool) if is_real is None else is_real
    return core.add(items, priority, rows >= 0, None, jnp.where(shard == 0, is_real, False))


def turns_taken(storage: Mapping[str, Any], capacity: int, shards: int) -> Any:
    """How many items a shard has ever taken, modulo `shards`, by its layout's exported arrays.

    The sum over all shards, modulo `shards` again, is the shard that takes the next item.
    """
    if "births" in storage:
        return (storage["births"][..., 1] % shards).astype(np.int32)
    laps = (storage["laps"] % shards).astype(np.int32)
    return (laps * (capacity % shards) + storage["head"]) % shards
