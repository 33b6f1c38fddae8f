"""Turns what users pass into arrays, refusing any cast that could truncate or wrap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.dtypes import is_key

DType = Any
_KINDS = ("bool", "integral", "real floating", "complex floating")
_INTEGRAL = _KINDS.index("integral")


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
    if _kind(array.dtype) is None:
        came = "None" if value is None else f"{type(value).__name__} of dtype {array.dtype}"
        raise TypeError(f"{name}: expected numbers, got {came}. Convert it to a numeric array.")
    return array


def cast(value: Any, dtype: DType, name: str, *, may_overflow: bool = False) -> Array | np.ndarray:
    """`value` as an array of `dtype`. The rules are tabled in docs/reference.md.

    Host data is copied, since JAX may go on reading it after the caller has reused the array.
    """
    array = as_array(value, name)
    source = array.dtype
    if source == dtype:
        return owned(array)
    is_python = isinstance(value, int | list | tuple)
    if refusal := _refusal(source, dtype, is_python):
        raise TypeError(f"{name}: expected {dtype}, got {source}{refusal}")
    if isinstance(array, np.ndarray) and _surely_fits(array, dtype):
        return array.astype(dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(dtype)
    if dtype == np.bool_:
        _require(array, (array == 0) | (array == 1), f"{name}: expected flags (bool, 0 or 1)")
    elif _kind(dtype) == _INTEGRAL and not np.can_cast(source, dtype):
        fits = (result.astype(source) == array) & ((result < 0) == (array < 0))
        _require(array, fits, f"{name}: expected values that fit {dtype}")
    elif _kind(dtype) > _INTEGRAL and not may_overflow and _range(source)[1] > _range(dtype)[1]:
        finite = np.isfinite if isinstance(array, np.ndarray) else jnp.isfinite
        fits = finite(result) | ~finite(array)
        _require(array, fits, f"{name}: expected values that fit {dtype}")
    return result


def typed(x: np.ndarray, dtype: DType, name: str) -> np.ndarray:
    """`cast`, without a copy where the dtype is already right."""
    return x if x.dtype == dtype else np.asarray(cast(x, dtype, name))


@functools.cache
def _refusal(source: DType, dtype: DType, is_python: bool) -> str:
    """Why no values may be cast so, as the end of a sentence. Empty if some may."""
    if is_key(source) or is_key(dtype):
        return ". Use the template's kind of key."
    if dtype == np.bool_:
        return ""
    if _kind(source) > _kind(dtype):
        return (
            f", and the cast would truncate. If the template's dtype is wrong, build the buffer "
            f"from a {source} one; otherwise round and call .astype('{dtype}') yourself."
        )
    if _kind(dtype) != _INTEGRAL or np.can_cast(source, dtype):
        return ""
    # Python's integers have no width, and JAX itself narrows 64 bits to 32 while x64 is off.
    if is_python or (source.itemsize == 8 and np.can_cast(f"{source.kind}4", dtype)):
        return ""
    return (
        f", and the cast could wrap around. If the values fit, call .astype('{dtype}') yourself; "
        f"otherwise build the buffer from a {source} template."
    )


def _surely_fits(array: np.ndarray, dtype: DType) -> bool:
    """A quick test of real numbers, which spares a Python loop the exact one."""
    if array.dtype.kind not in ("biu" if dtype == np.bool_ else "biuf") or not array.size:
        return False
    low, high = _range(dtype)
    if array.size == 1:
        return low <= array.item() <= high
    return low <= array.min().item() and array.max().item() <= high


def owned(value: Any) -> Any:
    """`value`, or a copy if it is a host array that the caller could change."""
    return value.copy() if isinstance(value, np.ndarray) else value


def fetched(value: Any) -> Any:
    """`value`, as a NumPy array if it is on a device. Keys stay there."""
    is_on_device = isinstance(value, jax.Array) and not is_key(value.dtype)
    return jax.device_get(value) if is_on_device else value


@functools.cache
def _range(dtype: DType) -> tuple[float, float]:
    if dtype == np.bool_:
        return 0, 1
    if _kind(dtype) == _INTEGRAL:
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


@functools.cache
def _kind(dtype: DType) -> Any:
    """The position in `_KINDS`, or None if it is no kind of number."""
    kinds = (i for i, kind in enumerate(_KINDS) if dtype.kind != "O" and jnp.isdtype(dtype, kind))
    return next(kinds, None)


def _require(array: Any, holds: Any, message: str) -> None:
    """Raise now if the values are known; otherwise leave the check to `checkify`."""
    if isinstance(holds, jax.core.Tracer):
        expect(jnp.asarray(holds), message.replace("{", "{{").replace("}", "}}"))
    elif not holds.all():
        raise ValueError(f"{message}, got {np.asarray(array)[~np.asarray(holds)].flat[0]}.")
