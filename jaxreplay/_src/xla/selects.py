"""Choosing between arrays, and rearranging them, so that every float keeps its bits."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.xla.dtypes import is_narrow_float
from jaxreplay._src.xla.indexing import iota

T = TypeVar("T")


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
