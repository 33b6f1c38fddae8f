"""Reads from flat arrays in whole rows of a TPU's tiles. It would copy an array to cut it finer."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.xla.arrays import iota, take

LANES, _SHIFT = 128, 7


def row_around(array: Array, index: Array) -> tuple[Array, Array]:
    """The `[n, LANES]` elements of the row that holds each `index`, and their indices."""
    rows = jnp.pad(array, (0, -array.size % LANES)).reshape(-1, LANES)
    row = index >> _SHIFT
    values = jnp.broadcast_to(rows, (index.size, LANES)) if len(rows) == 1 else take(rows, row)
    return values, (row << _SHIFT)[:, None] + iota(LANES)[None]


def sums_before_in_row(values: Array) -> Array:
    """For float32 rows, the sum of the elements before each, as one product of matrices."""
    earlier = iota(LANES)[:, None] < iota(LANES)[None]
    return jnp.dot(values, earlier.astype(values.dtype), precision=lax.Precision.HIGHEST)


def at_largest(key: Array, *others: Array) -> tuple[Array, ...]:
    """Each row's largest `key`, which is unique or -1, and `others` there, in one kernel."""

    def larger(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(lax.select(a[0] > b[0], x, y) for x, y in zip(a, b, strict=True))

    least = jnp.int32(-1), *(jnp.zeros((), x.dtype) for x in others)
    return lax.reduce((key, *others), least, larger, [1])
