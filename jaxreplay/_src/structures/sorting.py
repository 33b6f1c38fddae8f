"""Compares and sorts keys of several words."""

import functools
import operator

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.xla.fusion import in_memory
from jaxreplay._src.xla.indexing import iota, put
from jaxreplay._src.xla.sums import sums_of_rows

_FEW = 512  # Comparing all pairs of so many keys is quicker than sorting them.

Keys = tuple[Array, ...]  # uint32[...] for each word, the most significant first


def at_least(a: Keys, b: Keys) -> Array:
    """Whether each key of `a` is at least that of `b`."""
    result = a[-1] >= b[-1]
    for x, y in reversed(list(zip(a[:-1], b[:-1], strict=True))):
        result = (x > y) | (x == y) & result
    return result


def in_order(keys: Keys, k: int) -> Array:
    """The positions of the `k` least keys, in order. Among equals, the earlier comes first."""
    places = iota(keys[0].size)
    if places.size > _FEW:
        return lax.sort((*keys, places), num_keys=len(keys) + 1)[-1][:k]
    words = in_memory(jnp.stack(keys))
    own, other = tuple(x[:, None] for x in words), tuple(x[None] for x in words)
    is_equal = functools.reduce(operator.and_, map(operator.eq, own, other))
    is_later = places[:, None] > places[None]
    less, tied = sums_of_rows(~at_least(other, own), is_equal & is_later)
    return put(places[:k], less + tied, places, unique_indices=True)
