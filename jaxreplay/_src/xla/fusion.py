"""Steers how XLA cuts work into kernels. Nothing here changes any value."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.xla.compat import COMPILES_LOOPS_WHOLE, vary, varying_axes

T = TypeVar("T")


def computed_once(value: T) -> T:
    """`value`, computed in one place. XLA would otherwise repeat the work in later kernels.

    A repeated read can fall after the next write, which then has to copy the array.
    """
    return lax.optimization_barrier(value)


def by_platform(*args: Any, cpu: Callable[..., T], accelerator: Callable[..., T]) -> T:
    """Call one of two equivalent functions, chosen when the program is lowered."""
    return lax.platform_dependent(*args, cpu=cpu, default=accelerator)


@jax.jit
def together(*arrays: Array) -> tuple[Array, ...]:
    """Two or more `arrays` of one shape, unchanged. On a CPU, one kernel computes them all.

    Otherwise XLA repeats their cheap parts in every kernel that uses them, and leaves each gather
    a kernel of its own, which it splits between threads at more than the gather's cost. Only a
    reduction has several results, so this sums each value with a zero.
    """

    def through_a_reduction(*arrays: Array) -> tuple[Array, ...]:
        zeros, rank = tuple(np.zeros((), x.dtype) for x in arrays), arrays[0].ndim
        padded = tuple(
            lax.pad(x[..., None], zero, [(0, 0, 0)] * rank + [(1, 0, 0)])
            for x, zero in zip(arrays, zeros, strict=True)
        )
        return lax.reduce(padded, zeros, lambda a, b: tuple(map(lax.add, a, b)), [rank])

    return by_platform(*arrays, cpu=through_a_reduction, accelerator=lambda *same: same)


def listed(index: Array) -> Array:
    """`index`, clipped to 30 bits, and on a CPU written to memory before it is used.

    XLA would compute each index inside the gather's loop, which is then too long for the processor
    to overlap its cache misses. It never moves a division there.
    """
    index = jnp.clip(index, 0, 2**30 - 1)
    return by_platform(index, cpu=lambda x: lax.rem(x, x | 2**30), accelerator=lambda x: x)


def compiled_whole(step: Callable[[T], T], state: T) -> T:
    """`step(state)`. On a CPU it is a loop of one turn, which XLA compiles as one function.

    That function can be vectorized, and uses one thread. Before JAX 0.12, a loop only adds cost.
    """
    if not COMPILES_LOOPS_WHOLE:
        return step(state)
    step = jax.jit(step)  # traced once for both platforms
    return by_platform(
        state, cpu=lambda x: once_if(lax.optimization_barrier(True), step, x), accelerator=step
    )


def side_by_side(columns: list[Array]) -> Array:
    """Concatenate along axis 1, bit for bit.

    A TPU concatenates by padding and taking maxima, which would change a float's NaN payload.
    """
    if len(columns) == 1 or columns[0].dtype != np.float32:
        return jnp.concatenate(columns, 1)
    return lax.platform_dependent(columns, tpu=_by_bits, default=lambda x: jnp.concatenate(x, 1))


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
    return lax.while_loop(
        lambda carry: carry[0],
        lambda carry: vary((jnp.zeros((), bool), change(carry[1])), axes),
        vary((condition, state), axes),
    )[1]
