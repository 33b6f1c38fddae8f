"""Unsigned 64-bit arithmetic with x64 off. A number is a last axis of a high and a low word."""

import jax.numpy as jnp
from jax import Array


def high_word(a: Array, b: Array) -> Array:
    """The upper half of the product of two words. `lax.mulhi` fails to lower inside `shard_map`."""
    (a1, a0), (b1, b0) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((a0 * b1 + (cross & 0xFFFF)) >> 16)


def plus(number: Array, *words: Array) -> Array:
    high, low = number[..., 0], number[..., 1]
    for word in words:
        total = low + word.astype(jnp.uint32)
        high, low = high + (total < low).astype(jnp.uint32), total
    return jnp.stack([high, low], -1)


def distance(later: Array, earlier: Array) -> Array:
    """The difference as an int32, saturating."""
    borrow = (later[..., 1] < earlier[..., 1]).astype(jnp.uint32)
    high, low = later[..., 0] - earlier[..., 0] - borrow, later[..., 1] - earlier[..., 1]
    return jnp.where(high == 0, jnp.minimum(low, 2**31 - 1), 2**31 - 1).astype(jnp.int32)


def scaled(fraction: Array, number: Array) -> Array:
    """`fraction * number / 2**64`, rounded down."""
    (a1, a0), (b1, b0) = ((x[..., 0], x[..., 1]) for x in (fraction, number))
    middle = plus(jnp.stack([jnp.zeros_like(a1), a1 * b0], -1), a0 * b1, high_word(a0, b0))
    top = jnp.stack([high_word(a1, b1), a1 * b1], -1)
    return plus(top, high_word(a1, b0), high_word(a0, b1), middle[..., 0])
