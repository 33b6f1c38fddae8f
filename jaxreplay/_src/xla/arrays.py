"""Array operations in the forms that XLA compiles well."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxreplay._src.xla.compat import TRANSPOSES_FOR_SHARED_INDICES, wrap_key_data

T = TypeVar("T")
# Fills the unused places of a fixed-size list of indices. It lies past the end of every array, so
# writes to it are dropped; -1 would wrap around.
NOWHERE = 2**31 - 1
_SHORT = 16  # a running sum of so few is spelled out, which fuses with its neighbours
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


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_bits(x: Any) -> Any:
    """Keys as their bits, and any other array as it is."""
    return jax.random.key_data(x) if is_key(x.dtype) else x


def from_key_bits(bits: Any, dtype: Any) -> Any:
    return wrap_key_data(bits, dtype) if is_key(dtype) else bits


def is_narrow_float(dtype: Any) -> bool:
    return not is_key(dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def saturating_add(total: Array, more: Array | int) -> Array:
    return total + jnp.minimum(more, 2**31 - 1 - total)


def saturating_sum(counts: Array, axes: Sequence[int]) -> Array:
    high, low = (x.sum(axes, jnp.int32) for x in (counts >> 16, counts & 0xFFFF))
    return jnp.where(high + (low >> 16) < 2**15, (high << 16) + low, 2**31 - 1)


def sums_before(x: Array) -> Array:
    """The int32 sums of the earlier elements along the first axis."""
    x = x.astype(jnp.int32)
    if len(x) > _SHORT:
        return jnp.cumsum(x, 0, dtype=jnp.int32) - x
    earlier = iota(len(x))[:, None] > iota(len(x))[None]
    return jnp.where(align(earlier, x[None]), x[None], 0).sum(1, dtype=jnp.int32)


def run_holding(lengths: Array, n: Array) -> tuple[Array, Array]:
    """With runs of these `lengths` laid end to end, which holds each `n`, and where in it."""
    if lengths.size <= _SHORT:  # Spelled out, it fuses with what comes before and after.
        run, rest, passed = jnp.zeros_like(n), n, jnp.ones(n.shape, bool)
        for length in lax.split(lengths, [1] * lengths.size)[:-1]:
            passed &= rest >= length
            run, rest = run + passed.astype(jnp.int32), rest - jnp.where(passed, length, 0)
        return run, rest
    starts = sums_before(lengths)
    if lengths.size > 8 * _SHORT:
        run = lax.platform_dependent(starts, n, cuda=_last_reached, default=_searched)
        return run, n - take(starts, run)
    passed = starts[None, 1:] <= n[:, None]
    run, start = sums_of_rows(passed, jnp.where(passed, lengths[None, :-1], 0))
    return run, n - start


def _searched(starts: Array, n: Array) -> Array:
    return jnp.searchsorted(starts[1:], n, "right", method="scan_unrolled").astype(jnp.int32)


def _last_reached(starts: Array, n: Array) -> Array:
    """`_searched`, with one number for each query in place of two, which fits one GPU kernel."""
    run = jnp.zeros_like(n)
    for bit in reversed(range((starts.size - 1).bit_length())):
        later = run + 2**bit
        run = jnp.where((later < starts.size) & (take(starts, later) <= n), later, run)
    return run


def sums_of_rows(a: Array, b: Array) -> tuple[Array, Array]:
    """As int32. A CPU keeps two sums in one loop, and would write all the terms out for one."""
    terms, zeros = (a.astype(jnp.int32), b.astype(jnp.int32)), (np.int32(0), np.int32(0))
    return lax.reduce(terms, zeros, lambda x, y: tuple(map(lax.add, x, y)), [1])


def running_products(x: Array, axis: int) -> Array:
    if x.shape[axis] > _SHORT:
        return lax.cumprod(x, axis)
    factors = lax.split(x, [1] * x.shape[axis], axis)
    return jnp.concatenate(list(itertools.accumulate(factors, lax.mul)), axis)


def times_or_zero(weight: Array, value: Array) -> Array:
    """`weight * value`, except that a weight of 0 gives 0 for a NaN or infinite value too."""
    return weight * jnp.where((weight != 0) | jnp.isfinite(value), value, jnp.zeros_like(value))


def iota(size: int) -> Array:
    return lax.iota(jnp.int32, size)


def count(flags: Array, axis: int | None = None) -> Array:
    """How many flags are set, as int32 whether or not x64 is on."""
    return flags.astype(jnp.int32).sum(axis, dtype=jnp.int32)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def align(leading: Array, array: Array) -> Array:
    """Give `leading` trailing axes of size 1, to broadcast against the first axes of `array`."""
    return leading.reshape(leading.shape + (1,) * (array.ndim - leading.ndim))


def select(flags: Array, on_true: T, on_false: T) -> T:
    """`jnp.where` over two pytrees, with `flags` covering the leading axes of each leaf."""

    def one(a: Array, b: Array) -> Array:
        return (_where_bits if is_narrow_float(a.dtype) else jnp.where)(align(flags, a), a, b)

    return jax.tree.map(one, on_true, on_false)


@jax.custom_jvp
def _where_bits(flags: Array, a: Array, b: Array) -> Array:
    """A CPU selects narrow floats by way of float32, which loses a NaN's payload."""
    a_bits, b_bits = (lax.bitcast_convert_type(x, f"uint{jnp.finfo(a.dtype).bits}") for x in (a, b))
    return lax.bitcast_convert_type(jnp.where(flags, a_bits, b_bits), a.dtype)


_where_bits.defjvp(lambda xs, dxs: (_where_bits(*xs), jnp.where(xs[0], dxs[1], dxs[2])))


def interleaved(a: Array, b: Array) -> Array:
    """`a[0], b[0], a[1], ...`. Unlike a concatenation, a select keeps every float's bits."""
    return select(iota(2)[None] == 0, a[:, None], b[:, None]).reshape(2 * len(a), *a.shape[1:])


def second_axis_reversed_and_last(x: Array) -> Array:
    """`jnp.moveaxis(x[:, ::-1], 1, -1)`.

    A CPU transposes three axes several times as fast as five. From JAX 0.11, it also takes up to
    ten times as long for a kernel that only transposes as for one that reverses too.
    """
    x = _flip_bits(x) if is_narrow_float(x.dtype) else jnp.flip(x, 1)
    flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return jnp.swapaxes(flat, 1, 2).reshape(len(x), *x.shape[2:], x.shape[1])


@jax.custom_jvp
def _flip_bits(x: Array) -> Array:
    """A CPU reverses narrow floats by way of float32, which loses a NaN's payload."""
    bits = lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")
    return lax.bitcast_convert_type(jnp.flip(bits, 1), x.dtype)


_flip_bits.defjvp(lambda xs, dxs: (_flip_bits(*xs), jnp.flip(dxs[0], 1)))


def zero_unless(flags: Array, tree: T) -> T:
    return select(flags, tree, jax.tree.map(jnp.zeros_like, tree))
