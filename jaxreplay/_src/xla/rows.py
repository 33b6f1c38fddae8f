"""Gathers of rows, in the forms that a CPU runs fastest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.xla.arrays import count, iota, take, take_elements
from jaxreplay._src.xla.compat import GATHERS_ON_ONE_THREAD
from jaxreplay._src.xla.fusion import by_platform, in_memory

_FEW, _MANY = 32, 4096  # rows; fewer repay no extra kernel, and more do not stay in the cache
_CACHED = 2**16  # a table of fewer rows tends to stay in the caches
_LINE = 64  # bytes in a cache line
_VECTOR, _UNROLLED = 8, 128  # elements of a row: one vector, and the most that LLVM may unroll


def take_rows(arrays: tuple[Array, ...], index: Array) -> list[Array]:
    """`take` from each of `arrays`, at a flat `index`."""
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
        if array.ndim != 2 or not _VECTOR <= array.shape[1] <= _UNROLLED:
            return index
        cold = len(array) >= _CACHED and index.size <= _MANY
        own = _prefetching(array, index) if cold and GATHERS_ON_ONE_THREAD else index
        return _vectorizing(own, number * _UNROLLED + array.shape[1])

    return [for_one(*x) for x in enumerate(arrays)]


def _prefetching(array: Array, index: Array) -> Array:
    """`index`, once a kernel has read a little of each cache line in those rows."""
    width, line = array.shape[1], _LINE // array.dtype.itemsize
    if width < line:
        return index
    columns = np.array(sorted({*range(0, width, line), width - 1}), np.int32)
    places = jnp.stack(jnp.broadcast_arrays(index[:, None], columns[None]), -1)
    n = count(take_elements(array, places) != jnp.zeros((), array.dtype), 1)
    return in_memory(index + (n * (n + 1) & 1))  # zero, which neither XLA nor LLVM can tell


@functools.partial(jax.jit, static_argnums=1)
def _vectorizing(index: Array, salt: int) -> Array:
    """`index`, by way of a loop that XLA fuses into the copy of each row.

    LLVM unrolls the copy of a short row into scalar moves, unless it holds such a loop. It finds
    only later that this one adds zero, drops it, and vectorizes the copy. XLA would not
    fuse a loop that two gathers share, so each has its own `salt`.
    """
    some = jnp.clip((index + salt)[:, None] + iota(4)[None], 0, 2**30 - 1)
    flag = (lax.rem(some, some | 2**30) != 0).any(1).astype(jnp.int32)
    return index + lax.div(flag, flag + 1)
