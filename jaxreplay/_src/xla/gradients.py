"""Makes a gradient that cannot flow an error, and not a silent zero.

Values that are stored as bits lose their derivatives. So a write ties them to a scalar *witness*,
and a read ties its result to that. Only a gradient that would really pass between them fails.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero


@jax.custom_jvp
def witnessed(witness: Array, values: list[Array]) -> Array:
    return witness


@witnessed.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return primals[0], tangents[0] + sum(x.astype(jnp.float32).sum() for x in tangents[1])


@jax.custom_vjp
def guarded(value: Array, witness: Array) -> Array:
    return value


def _refuse(_: None, cotangent: Any) -> tuple[None, None]:
    if isinstance(cotangent, SymbolicZero):
        return None, None
    raise TypeError(
        f"a gradient cannot flow through stored {cotangent.dtype} data, which is kept as its bits. "
        f"Store it as float32, or pass it through jax.lax.stop_gradient before adding it."
    )


guarded.defvjp(lambda value, witness: (value.value, None), _refuse, symbolic_zeros=True)
