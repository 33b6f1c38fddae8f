"""Keeps XLA from copying a buffer, by ordering reads before the writes that follow them.

XLA updates an array in place only if the write depends, through data, on every earlier read of
it. Otherwise it copies the whole array, twice in a loop. Nothing here changes any value.
"""

import weakref

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreplay.arrays import by_platform, put
from jaxreplay.casts import is_key
from jaxreplay.compat import trace_of, varying_axes
from jaxreplay.records import PyTree
from jaxreplay.slots import NOWHERE


def settled(read: PyTree) -> PyTree:
    """`read`, done here and once. A GPU would repeat it in later kernels, after the next write."""
    return lax.optimization_barrier(read)


def after(value: Array, reads: PyTree) -> Array:
    """The int32 `value`, unchanged, but not computable before `reads` are."""
    # The CPU compiler of JAX 0.10 drops barriers, hence the arithmetic.
    leaves = settled([x for x in jax.tree.leaves(reads) if x.size])
    token = jnp.ones((), jnp.int32)
    for leaf in leaves:
        if is_key(leaf.dtype):
            leaf = jax.random.key_data(leaf)
        token |= (leaf[(0,) * leaf.ndim] != jnp.zeros((), leaf.dtype)).astype(jnp.int32)
    return value + (token - 1)


def touch(tree: PyTree, reads: PyTree) -> PyTree:
    """`tree`, with each leaf put through a write of nothing that follows `reads`.

    In a branch of a `cond`, the CPU compiler copies an array that is read, written once and read
    again. If it is written twice, it does not.
    """
    nowhere = after(jnp.full(2, NOWHERE, jnp.int32), reads)
    return by_platform(
        tree,
        cpu=lambda tree: jax.tree.map(lambda leaf: put(leaf, nowhere, 0), tree),
        accelerator=lambda tree: tree,
    )


# `sample` returns no buffer, so a later `add` has no argument that could carry the dependency.
# While tracing, the reads wait here, by the identity of the buffer that they came from.
_reads: dict[int, list[PyTree]] = {}


def note_read(buffer: PyTree, result: PyTree) -> None:
    """Remember `result` for as long as `buffer` lives, if both belong to the same trace."""
    source, leaves = jax.tree.leaves(buffer)[0], jax.tree.leaves(result)
    trace = trace_of(source)
    if trace is None or any(trace_of(leaf) is not trace for leaf in leaves):
        return  # an inner trace's values must not outlive it
    if not varying_axes(result) <= varying_axes(source):
        return  # the dependency would change the buffer's type inside shard_map
    if id(buffer) not in _reads:
        weakref.finalize(buffer, _reads.pop, id(buffer), None)
    _reads.setdefault(id(buffer), []).append(result)


def reads_of(buffer: PyTree) -> list[PyTree]:
    return _reads.get(id(buffer), [])
