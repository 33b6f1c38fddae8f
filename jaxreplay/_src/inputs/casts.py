"""Turns what users pass into arrays, refusing any cast that could truncate or wrap."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.xla.arrays import is_key
from jaxreplay._src.xla.assertions import expect

DType = Any
_KINDS = ("bool", "integral", "real floating", "complex floating")


def as_array(value: Any, name: str) -> Array | np.ndarray:
    """`value` as an array in its own dtype. Host data stays on the host."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{name} is ragged. Bring it to a fixed shape, with jaxreplay.pad for instance."
        ) from error
    if array.dtype.kind in "UST":
        raise TypeError(f"{name} holds strings, which JAX cannot store. Tokenize them first.")
    if array.dtype.kind == "O" or not jnp.isdtype(array.dtype, _KINDS):
        came = "None" if value is None else f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(f"{name}: expected numbers, got {came}. Convert it to a numeric array.")
    return array


def cast(value: Any, dtype: DType, name: str, *, may_overflow: bool = False) -> Array | np.ndarray:
    """`value` as an array of `dtype`. The rules are tabled in docs/buffers.md.

    Host data is copied, since JAX may go on reading it after the caller has reused the array.
    """
    array = as_array(value, name)
    source = array.dtype
    if source == dtype:
        return owned(array)
    if is_key(source) or is_key(dtype):
        raise TypeError(f"{name}: expected {dtype}, got {source}. Use the example's kind of key.")
    if dtype == np.bool_:
        _require(array, (array == 0) | (array == 1), f"{name}: expected flags (bool, 0 or 1)")
    elif _kind(source) > _kind(dtype):
        raise TypeError(
            f"{name}: expected {dtype}, got {source}, and the cast would truncate. If the "
            f"example's dtype is wrong, build the buffer from a {source} one; otherwise round "
            f"and call .astype('{dtype}') yourself."
        )
    elif jnp.issubdtype(dtype, jnp.integer) and not np.can_cast(source, dtype):
        # JAX itself narrows 64 bits to 32 while x64 is off, and Python's integers have no width.
        narrowed_by_jax = source.itemsize == 8 and np.can_cast(f"{source.kind}4", dtype)
        if not (narrowed_by_jax or isinstance(value, int | list | tuple)):
            raise TypeError(
                f"{name}: expected {dtype}, got {source}, and the cast could wrap around. If "
                f"the values fit, call .astype('{dtype}') yourself; otherwise build the buffer "
                f"from a {source} example."
            )
        narrow = array.astype(dtype)
        fits = (narrow.astype(source) == array) & ((narrow < 0) == (array < 0))
        _require(array, fits, f"{name}: expected values that fit {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if _kind(dtype) > 1 and not may_overflow and _largest(source) > _largest(dtype):
        finite = np.isfinite if isinstance(array, np.ndarray) else jnp.isfinite
        fits = finite(result) | ~finite(array)
        _require(array, fits, f"{name}: expected values that fit {dtype}")
    return result


def owned(value: Any) -> Any:
    """`value`, or a copy if it is a host array that the caller could change."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _largest(dtype: DType) -> float:
    if dtype == np.bool_:
        return 1
    return float((jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype).max)


def _kind(dtype: DType) -> int:
    return next(rank for rank, kind in enumerate(_KINDS) if jnp.isdtype(dtype, kind))


def _require(array: Any, holds: Any, message: str) -> None:
    """Raise now if the values are known; otherwise leave the check to `checkify`."""
    if isinstance(holds, jax.core.Tracer):
        expect(jnp.asarray(holds), message.replace("{", "{{").replace("}", "}}"))
    elif not holds.all():
        raise ValueError(f"{message}, got {np.asarray(array)[~np.asarray(holds)].flat[0]}.")
