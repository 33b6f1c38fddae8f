"""Steers how XLA cuts work into kernels. Nothing here changes any value."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxreplay._src.xla.compat import cache_breaks_loops, vary, varying_axes
from jaxreplay._src.xla.indexing import NOWHERE, put

T = TypeVar("T")


def computed_once(value: T) -> T:
    """`value`, computed in one place. XLA would otherwise repeat the work in later kernels.

    A repeated read can fall after the next write, which then has to copy the array.
    """
    return lax.optimization_barrier(value)


def by_platform(*args: Any, default: Callable[..., T], **others: Callable[..., T]) -> T:
    """Call one of several equivalent functions: `cpu`, `cuda`, `tpu`, or else `default`.

    The choice is made when the program is lowered.
    """
    return lax.platform_dependent(*args, default=default, **others)


@jax.jit
def in_one_kernel(*arrays: Array) -> tuple[Array, ...]:
    """Two or more `arrays` of one shape, unchanged, as the results of a single kernel.

    Only a reduction has several results, so this sums each value with a zero.
    """
    zeros, rank = tuple(np.zeros((), x.dtype) for x in arrays), arrays[0].ndim
    padded = tuple(
        lax.pad(x[..., None], zero, [(0, 0, 0)] * rank + [(1, 0, 0)])
        for x, zero in zip(arrays, zeros, strict=True)
    )
    return lax.reduce(padded, zeros, lambda a, b: tuple(map(lax.add, a, b)), [rank])


@custom_vmap
def counters_in_one_kernel(*counters: Array) -> tuple[Array, ...]:
    """`in_one_kernel`, except under `vmap`, where one batched counter would batch them all."""
    return in_one_kernel(*counters)


counters_in_one_kernel.def_vmap(lambda _, batched, *counters: (counters, tuple(batched)))


@jax.jit
def together(*arrays: Array) -> tuple[Array, ...]:
    """`in_one_kernel`, on a CPU, where XLA would repeat their cheap parts in every later kernel.

    Without it, a proportional step takes 1.7 times as long to run, and 1.5 times to compile.
    """
    return by_platform(*arrays, cpu=in_one_kernel, default=lambda *same: same)


@custom_vmap
def in_memory(value: Array) -> Array:
    """Integers, unchanged, and on a CPU written to memory before anything uses them.

    That compiler drops barriers and fuses through nearly everything, but not through a scatter,
    even one of nothing. Without it, a uniform step takes 1.2 to 1.5 times as long.
    """
    nowhere = jnp.array([NOWHERE, NOWHERE - 1], jnp.int32)
    return by_platform(
        value, cpu=lambda x: put(x, nowhere, 0, unique_indices=True), default=lambda x: x
    )


# The scatter stays on the leading axis: for any other, XLA would transpose the whole array.
in_memory.def_vmap(lambda _, batched, value: (in_memory(value), batched[0]))


def side_by_side(columns: list[Array], spare: int = 0) -> Array:
    """Concatenate along axis 1, bit for bit, and add `spare` zeros.

    A TPU concatenates by padding and taking maxima, which would change a float's NaN payload.
    """
    if spare:
        columns = [*columns, jnp.zeros((len(columns[0]), spare), columns[0].dtype)]
    if len(columns) == 1 or columns[0].dtype != np.float32:
        return jnp.concatenate(columns, 1)
    return by_platform(columns, tpu=_by_bits, default=lambda x: jnp.concatenate(x, 1))


@jax.custom_jvp
def _by_bits(columns: list[Array]) -> Array:
    words = [lax.bitcast_convert_type(x, jnp.uint32) for x in columns]
    return lax.bitcast_convert_type(jnp.concatenate(words, 1), jnp.float32)


_by_bits.defjvp(lambda primals, tangents: (_by_bits(*primals), jnp.concatenate(tangents[0], 1)))


def once_if(condition: Array, change: Callable[[T], T], state: T) -> T:
    """`change(state)` if `condition`, at no cost otherwise.

    Under vmap a `cond` runs both branches over the whole state. A loop is still skipped when no
    member needs it.
    """
    axes = varying_axes((condition, state))

    def by_loop(condition: Array, state: T) -> T:
        return lax.while_loop(
            lambda carry: carry[0],
            lambda carry: vary((jnp.zeros((), bool), change(carry[1])), axes),
            (condition, state),
        )[1]

    def by_cond(condition: Array, state: T) -> T:
        return lax.cond(condition, lambda x: vary(change(x), axes), lambda x: x, state)

    condition, state = vary((condition, state), axes)
    if cache_breaks_loops():
        return by_platform(condition, state, cpu=by_cond, default=by_loop)
    return by_loop(condition, state)
