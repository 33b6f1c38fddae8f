"""Array operations in the forms that XLA compiles well."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay.compat import COMPILES_LOOPS_WHOLE, vary, varying_axes

T = TypeVar("T")
_SMALL = 4096  # elements; copying so few costs no more than any other operation


def take(array: Array, index: Array) -> Array:
    """`array[index]`, with indices out of range clipped."""
    if array.size > _SMALL and index.size == 1:
        # A single read becomes a slice, which XLA repeats in later kernels, after the next write,
        # and so copies the array for. A gather of two stays where it is.
        return take(array, jnp.stack([index, index + 1]))[0]
    # What `array.at[index].get(mode="clip")` does, at a fraction of the time to trace.
    numbers = lax.GatherDimensionNumbers(
        tuple(range(index.ndim, index.ndim + array.ndim - 1)), (0,), (0,)
    )
    starts = lax.expand_dims(index, [index.ndim])
    return lax.gather(array, starts, numbers, (1, *array.shape[1:]), mode="clip")


def put(
    array: Array, index: Array, values: Any, how: Callable[..., Array] = lax.scatter, **hints: bool
) -> Array:
    """`array` with `values` at `index`, with indices out of range dropped.

    `how` may be another scatter, such as `lax.scatter_add`.
    """
    values = jnp.broadcast_to(jnp.asarray(values, array.dtype), (*index.shape, *array.shape[1:]))
    if array.size > _SMALL and index.size == 1 and not hints:
        # XLA copies the array if a single write is followed by a reshape. Two writes stay put.
        index, values = jnp.stack([index, index * 0 - 1]), jnp.stack([values, values])
    numbers = lax.ScatterDimensionNumbers(tuple(range(index.ndim, values.ndim)), (0,), (0,))
    return how(array, lax.expand_dims(index, [index.ndim]), values, numbers, mode="drop", **hints)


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
    return jax.tree.map(lambda a, b: jnp.where(align(flags, a), a, b), on_true, on_false)


def zero_unless(flags: Array, tree: T) -> T:
    return select(flags, tree, jax.tree.map(jnp.zeros_like, tree))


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
