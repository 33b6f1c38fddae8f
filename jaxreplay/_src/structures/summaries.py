"""Small pieces of a sampler's state: running totals, and arrays by slot."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.xla.fusion import computed_once, in_one_kernel
from jaxreplay._src.xla.indexing import put, take
from jaxreplay._src.xla.ordering import after
from jaxreplay._src.xla.sums import saturating_add

T = TypeVar("T")


def tally(largest: Array, values: Array, total: Array, more: Array) -> tuple[Array, ...]:
    """A running maximum, raised to the nonnegative `values`, and a running `total` plus `more`."""
    return in_one_kernel(jnp.maximum(largest, values.max(initial=0)), saturating_add(total, more))


def take_each(arrays: T, slots: Array) -> T:
    """`take` for pytrees. XLA does not repeat it after a later write, which would cause a copy."""
    return computed_once(jax.tree.map(lambda array: take(array, slots), arrays))


def put_each(arrays: T, slots: Array, values: T) -> T:
    """`put` for pytrees. No write starts before all `values` are known, so none causes a copy."""
    slots = after(slots, values)
    return jax.tree.map(lambda array, x: put(array, slots, x), arrays, values)
