"""Puts all of a buffer's examples in random order, for `epoch`."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.records import Index
from jaxreplay._src.xla.indexing import only, put, take
from jaxreplay._src.xla.sums import ceil_div


def shuffled(everything: Index, key: Array, batch_size: int) -> Index:
    """The valid rows of `everything` in random order, then invalid ones, cut into minibatches."""
    order = jax.random.permutation(key, everything.slot.size)
    valid = take(everything.slot, order) >= 0
    places = only(valid, jnp.cumsum(valid.astype(jnp.int32), dtype=jnp.int32) - 1)
    rows = ceil_div(order.size, batch_size) * batch_size
    invalid = jax.tree.map(lambda x: jnp.zeros(rows, x.dtype), everything)
    return jax.tree.map(
        lambda out, x: put(out, places, take(x, order)).reshape(-1, batch_size),
        invalid.replace(slot=invalid.slot - 1),
        everything,
    )
