"""Keeps XLA from copying an array, by ordering reads before the writes that follow them.

XLA updates an array in place only if the write depends, through data, on every earlier read of
it. Otherwise it copies the whole array, twice in a loop. Nothing here changes any value.
The CPU compiler needs this up to JAX 0.11.1.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.xla.dtypes import is_key
from jaxreplay._src.xla.fusion import by_platform, computed_once
from jaxreplay._src.xla.indexing import NOWHERE, put

T = TypeVar("T")


def after(value: Array, reads: Any) -> Array:
    """The int32 `value`, unchanged, but not computable before the pytree `reads` is."""
    # The CPU compiler of JAX 0.10 drops barriers, hence the arithmetic.
    leaves = computed_once([x for x in jax.tree.leaves(reads) if x.size])
    token = jnp.ones((), jnp.int32)
    for leaf in leaves:
        if is_key(leaf.dtype):
            leaf = jax.random.key_data(leaf)
        token |= (leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)).astype(jnp.int32)
    return value + (token - 1)


def touch(tree: T, reads: Any) -> T:
    """`tree`, with each leaf put through a write of nothing that follows `reads`.

    In a branch of a `cond`, the CPU compiler copies an array that is read, written once and read
    again. If it is written twice, it does not.
    """
    nowhere = after(jnp.full(2, NOWHERE, jnp.int32), reads)
    return by_platform(
        tree,
        cpu=lambda tree: jax.tree.map(lambda leaf: put(leaf, nowhere, 0), tree),
        default=lambda tree: tree,
    )
