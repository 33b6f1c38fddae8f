"""Sums up one batch of values, as a whole or slot by slot, and writes results back."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.xla.arrays import NOWHERE, iota, only, put, saturating_add
from jaxreplay._src.xla.fusion import in_one_kernel
from jaxreplay._src.xla.ordering import after

T = TypeVar("T")
_FEW = 512  # Comparing all pairs of so many slots is quicker than sorting them.


def tally(largest: Array, values: Array, total: Array, more: Array) -> tuple[Array, ...]:
    """A running maximum, raised to the nonnegative `values`, and a running `total` plus `more`."""
    return in_one_kernel(jnp.maximum(largest, values.max(initial=0)), saturating_add(total, more))


def by_slot(slots: Array, values: Array) -> tuple[Array, Array, Array]:
    """Each of int32[n] `slots` once, among NOWHERE, with its largest uint32 value and its count."""
    place = iota(slots.size)
    if slots.size <= _FEW:
        same = slots[:, None] == slots[None]
        terms = (
            jnp.where(same, values[None], 0),
            same.astype(jnp.int32),
            jnp.where(same, place[None], 0),
        )
        largest, counts, last = lax.reduce(
            terms,
            (np.uint32(0), np.int32(0), np.int32(0)),
            lambda a, b: (lax.max(a[0], b[0]), a[1] + b[1], lax.max(a[2], b[2])),
            [1],
        )
        return only(last == place, slots), largest, counts
    slots, values = lax.sort((slots, values), num_keys=2)
    is_last = slots != jnp.append(slots[1:], jnp.int32(NOWHERE))
    first = lax.cummax(jnp.where(jnp.roll(is_last, 1), place, 0))
    return only(is_last, slots), values, place - first + 1


def put_each(arrays: T, slots: Array, values: T) -> T:
    """`put` for pytrees. No write starts before all `values` are known, so none causes a copy."""
    slots = after(slots, values)
    return jax.tree.map(lambda array, x: put(array, slots, x), arrays, values)
