"""Checks of scalar arguments and options, and the library's limits."""

import math
import operator
import os
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.inputs.casts import DType, as_array, cast, fetched, owned
from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.dtypes import is_key
from jaxreplay._src.xla.indexing import last_of_each

MAX_CAPACITY = 2**30  # leaves int32 room for a cursor plus a write, and for NOWHERE
MAX_BATCH_SIZE = 2**20  # the edges of strata are float32


def integer(value: Any, name: str, low: int = 1, high: int = MAX_CAPACITY) -> int:
    """A whole number that is known while tracing. `1e6` counts."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} sets an array's shape, so it must be a Python int, but it is traced. Close "
            f"over it, or name it in jax.jit's static_argnames."
        )
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}.") from None
    if isinstance(value, bool) or not low <= number <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, got {value!r}.")
    return number


def real(value: Any, name: str, high: float = math.inf) -> Array:
    """A float32 scalar from 0 to `high`, possibly traced, in an array of its own."""
    if callable(value):
        raise TypeError(f"{name} must be a number, got a function. Call the schedule first.")
    array = as_array(value, name)
    if array.shape:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}. To sweep, use vmap.")
    if not isinstance(array, jax.core.Tracer):
        number = float(array)
        if not (math.isfinite(number) and 0 <= number <= high):
            bounds = "finite and at least 0" if high == math.inf else f"from 0 to {high:g}"
            raise ValueError(f"{name} must be {bounds}, got {value}.")
    return jnp.array(owned(array), jnp.float32)


def step_count(value: Any, name: str, high: int) -> Array:
    """An int32 scalar from 1 to `high`. A traced one is clipped, and fails under `checkify`."""
    if not isinstance(value, jax.core.Tracer):
        return jnp.int32(integer(value, name, high=high))
    count = per_row(value, name, (), np.int32)
    expect((count >= 1) & (count <= high), f"{name} must be from 1 to {high}")
    return jnp.clip(count, 1, high)


def shares(by_name: Mapping[Any, Any]) -> Array:
    """float32[n]: relative shares, which may be traced."""
    stacked = jnp.stack([real(x, f"shares[{name!r}]") for name, x in by_name.items()])
    is_traced = any(isinstance(x, jax.core.Tracer) for x in by_name.values())
    if not is_traced and not any(map(float, by_name.values())):
        raise ValueError("shares are all 0. At least one must be positive.")
    usable = jnp.isfinite(stacked) & (stacked >= 0)
    expect(usable & (stacked.sum() > 0), "shares must be finite, at least 0, and not all 0")
    return jnp.where(usable, stacked, 0)


def env_numbers(value: Any, num_envs: int) -> Any:
    """int32[k]: distinct environments. Wrong numbers that are traced fail under checkify."""
    given = as_array(value, "envs")
    envs = cast(value, np.dtype(np.int32), "envs") if given.size else np.zeros(0, np.int32)
    is_flags = given.dtype == np.bool_
    if envs.ndim != 1 or is_flags:
        came = "flags, which are for mask=" if is_flags else f"shape {envs.shape}"
        raise ValueError(f"envs must be a list of environments' numbers, such as [3], got {came}.")
    message = f"envs must be distinct, and from 0 to {num_envs - 1}"
    if isinstance(envs, jax.core.Tracer):
        expect((envs >= 0) & (envs < num_envs) & (last_of_each(envs) == envs), message)
    elif len(set(known := envs.tolist())) < len(known) or not all(0 <= x < num_envs for x in known):
        raise ValueError(f"{message}, got {known}.")
    return envs


def warn(message: str) -> None:
    """A warning that points at the user's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in ("jaxreplay", "jax"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def choice(value: Any, name: str, options: tuple[Any, ...]) -> Any:
    if not any(isinstance(value, type(option)) and value == option for option in options):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}.")
    return value


def per_row(
    value: Any, name: str, shape: tuple[int, ...], dtype: DType, on_host: bool = False
) -> Any:
    """One value for each row of a batch of `shape`, or a scalar for all of them."""
    value = fetched(value) if on_host else value
    array = cast(value, np.dtype(dtype), name, may_overflow=True)  # to a priority that is rejected
    if array.shape not in ((), shape):
        wanted = f"a scalar or shape {shape}" if shape else "a scalar"
        raise ValueError(
            f"{name}: expected {wanted}, got shape {array.shape}. Nothing is broadcast: reduce "
            f"or reshape it first."
        )
    return array


def random_key(key: Any) -> Array:
    """One PRNG key, of either style."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype is not None and is_key(dtype) and shape == ():
        return key
    if dtype == np.uint32 and key.ndim == 1:
        return owned(key)
    came = repr(key) if dtype is None else f"{dtype}{list(key.shape)}"
    raise TypeError(
        f"key must be one PRNG key, such as jax.random.key(0), got {came}. It comes before the "
        f"batch size; for many keys, use jax.vmap."
    )


def local_folder(path: str | os.PathLike[str], *, reading: bool = False) -> Path:
    """`path` made absolute, unless it is a URL. If `reading`, any folder that exists will do."""
    text = os.fspath(path)
    # pathlib turns "s3://bucket" into "s3:/bucket". One letter before the colon is a drive.
    is_url = "://" in text or re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", text)
    if is_url and not (reading and os.path.isdir(text)):
        raise ValueError(f"{path} is a URL. Use a local or mounted folder.")
    return Path(path).expanduser().resolve()
