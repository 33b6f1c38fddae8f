"""Counts, running sums and products, in the forms that XLA compiles well."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.xla.fusion import together
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.selects import align

_SHORT = 16  # a running sum of so few is spelled out, which fuses with its neighbours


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
        run, rest = together(run, rest)  # JAX 0.11 would take ten times as long to compile windows.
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


def count(flags: Array, axis: int | None = None) -> Array:
    """How many flags are set, as int32 whether or not x64 is on."""
    return flags.astype(jnp.int32).sum(axis, dtype=jnp.int32)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b
