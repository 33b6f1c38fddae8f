"""Gathers of rows, in the forms that a CPU and a TPU run fastest."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.xla.fusion import by_platform, in_memory
from jaxreplay._src.xla.indexing import iota, take

_FEW = 32  # rows; fewer do not repay an extra kernel
_VECTOR, _UNROLLED = 8, 128  # elements of a row: one vector, and the most that LLVM may unroll
LANES, _SHIFT = 128, 7  # elements in a row of a TPU's tile


def take_rows(arrays: tuple[Array, ...], index: Array) -> list[Array]:
    """`take` from each of `arrays`, at a flat `index`.

    Without the CPU's form, a uniform step takes 1.5 to 2.5 times as long.
    """
    if index.size < _FEW:
        return [take(x, index) for x in arrays]
    stopped = lax.stop_gradient(arrays)
    indices = by_platform(stopped, index, cpu=_for_a_cpu, default=lambda xs, i: [i] * len(xs))
    return list(map(take, arrays, indices))


def take_runs(array: Array, starts: Array, width: int) -> Array:
    """The `width` elements of a flat `array` from each of `starts`, as rows. Made for a CPU."""
    numbers = lax.GatherDimensionNumbers((1,), (), (0,))
    return lax.gather(array, _vectorizing(starts, width)[:, None], numbers, (width,), mode="clip")


def _for_a_cpu(arrays: tuple[Array, ...], index: Array) -> list[Array]:
    """`index`, unchanged, for each array."""
    # Computed inside the gather's loop, it would keep the processor from overlapping cache misses.
    index = in_memory(index)

    def for_one(number: int, array: Array) -> Array:
        is_short = array.ndim == 2 and _VECTOR <= array.shape[1] <= _UNROLLED
        return _vectorizing(index, number * _UNROLLED + array.shape[1]) if is_short else index

    return [for_one(*x) for x in enumerate(arrays)]


@functools.partial(jax.jit, static_argnums=1)
def _vectorizing(index: Array, salt: int) -> Array:
    """`index`, by way of a loop that XLA fuses into the copy of each row.

    LLVM unrolls the copy of a short row into scalar moves, unless it holds such a loop. It finds
    only later that this one adds zero, drops it, and vectorizes the copy. XLA would not
    fuse a loop that two gathers share, so each has its own `salt`. Without this, a uniform step
    takes 1.5 times as long.
    """
    some = jnp.clip((index + salt)[:, None] + iota(4)[None], 0, 2**30 - 1)
    flag = (lax.rem(some, some | 2**30) != 0).any(1).astype(jnp.int32)
    return index + lax.div(flag, flag + 1)


# A TPU would copy a flat array to read less than a row of its tiles.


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
