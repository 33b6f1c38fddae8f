"""Reads and writes by index, in the forms that XLA compiles well."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxreplay._src.xla.compat import TRANSPOSES_FOR_SHARED_INDICES

# Fills the unused places of a fixed-size list of indices. It lies past the end of every array, so
# writes to it are dropped; -1 would wrap around.
NOWHERE = 2**31 - 1
_SMALL = 4096  # elements; copying so few costs no more than any other operation


def only(valid: Array, index: Array) -> Array:
    """`index` where `valid`, and NOWHERE elsewhere."""
    return jnp.where(valid, index, NOWHERE)


def take(array: Array, index: Array) -> Array:
    """`array[index]`, with indices out of range clipped."""
    if isinstance(index, np.ndarray) and np.array_equal(index.ravel(), np.arange(len(array))):
        return array.reshape(index.shape + array.shape[1:])  # XLA would still gather
    if array.size > _SMALL and index.size == 1:
        # A single read becomes a slice, which XLA repeats in later kernels, after the next write,
        # and so copies the array for. A gather of two stays where it is.
        return take(array, jnp.stack([index, index + 1]))[0]
    if array.size > _SMALL:
        index = _batched_with(index, array)
    # What `array.at[index].get(mode="clip")` does, at a fraction of the time to trace.
    numbers = lax.GatherDimensionNumbers(
        tuple(range(index.ndim, index.ndim + array.ndim - 1)), (0,), (0,)
    )
    starts = lax.expand_dims(index, [index.ndim])
    return lax.gather(array, starts, numbers, (1, *array.shape[1:]), mode="clip")


def take_elements(matrix: Array, places: Array) -> Array:
    """The elements at `places`, whose last axis holds a row and a column. Both are clipped."""
    numbers = lax.GatherDimensionNumbers((), (0, 1), (0, 1))
    return lax.gather(matrix, places, numbers, (1, 1), mode="clip")


def put(
    array: Array, index: Array, values: Any, how: Callable[..., Array] = lax.scatter, **hints: bool
) -> Array:
    """`array` with `values` at `index`, with indices out of range dropped.

    `how` may be another scatter, such as `lax.scatter_add`.
    """
    values = jnp.broadcast_to(jnp.asarray(values, array.dtype), (*index.shape, *array.shape[1:]))
    if array.size > _SMALL:
        if index.size == 1:
            # XLA copies the array if a single write is followed by a reshape, and jaxlib 0.11.1
            # takes time in proportion to the array for one. So add a second, which is dropped.
            dropped = jnp.full_like(index, NOWHERE - 1)
            index, values = jnp.stack([index, dropped]), jnp.stack([values, values])
        index = _batched_with(index, (array, values))
    numbers = lax.ScatterDimensionNumbers(tuple(range(index.ndim, values.ndim)), (0,), (0,))
    return how(array, lax.expand_dims(index, [index.ndim]), values, numbers, mode="drop", **hints)


def _batched_with(index: Array, others: Any) -> Array:
    """`index`, unchanged, except that a `vmap` over any of `others` also batches it.

    Indices that all members share refer to the second axis of a batched array. Older versions of
    XLA then transpose the whole array around each read and write, on a CPU.
    """
    return _spread(index, lax.stop_gradient(others)) if TRANSPOSES_FOR_SHARED_INDICES else index


@custom_vmap
def _spread(index: Array, others: Any) -> Array:
    return index


@_spread.def_vmap
def _(members: int, batched: Any, index: Array, others: Any) -> tuple[Array, bool]:
    if not batched[0]:
        index = jnp.broadcast_to(index, (members, *index.shape))
    return _spread(index, others), True


def put_distinct(array: Array, index: Array, values: Array) -> Array:
    """`put`, for a flat `index` of which each is distinct or NOWHERE."""
    # On a GPU, a scatter that is not promised distinct indices writes with atomic operations.
    index = jnp.where(index == NOWHERE, NOWHERE - iota(index.size), index)
    return put(array, index, values, unique_indices=True)


def last_of_each(index: Array) -> Array:
    """A flat `index`, with NOWHERE for each that comes again later.

    Which of two writes to one place wins would otherwise depend on the back end.
    """
    ordered, source = lax.sort((index, iota(index.size)), num_keys=1, is_stable=True)
    last = ordered != jnp.append(ordered[1:], jnp.int32(NOWHERE))
    return put(index, source, only(last, ordered))


def last_position(index: Array) -> Array:
    """For each element of a flat `index`, the position of the last that equals it."""
    ordered, source = lax.sort((index, iota(index.size)), num_keys=1, is_stable=True)
    is_last = ordered != jnp.append(ordered[1:], jnp.int32(-1))
    return put(
        index, source, take(source, lax.cummin(only(is_last, iota(index.size)), reverse=True))
    )


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)
