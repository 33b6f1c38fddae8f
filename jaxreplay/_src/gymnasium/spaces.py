"""What Gymnasium's spaces mean for a buffer."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from gymnasium import Space, spaces

from jaxreplay._src.inputs.casts import as_array
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree

_ARRAYS = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def over(function: Callable[..., Any], space: Space, name: str, *values: Any) -> PyTree:
    """`function(space, name, *values)` for each space of arrays, in plain dicts and tuples."""
    if isinstance(space, _ARRAYS):
        return function(space, name, *values)
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        raise TypeError(
            f"{name} has a {type(space).__name__} space, but record takes Box, Discrete, "
            f"MultiDiscrete, MultiBinary, Tuple and Dict. Wrap the environment so that it gives "
            f"arrays of fixed shapes."
        )
    parts = space.spaces if isinstance(space.spaces, Mapping) else dict(enumerate(space.spaces))
    results = {}
    for key, part in parts.items():
        try:
            own = [x[key] for x in values]
        except (LookupError, TypeError):
            raise ValueError(f"{name} lacks the part {key!r}, which its space has.") from None
        results[key] = over(function, part, f"{name}.{key}", *own)
    return results if isinstance(space, spaces.Dict) else tuple(results.values())


def example(space: Space, name: str) -> PyTree:
    return over(lambda x, _: np.zeros(x.shape, x.dtype), space, name)


def copied(space: Space, name: str, value: Any, envs: Shape) -> PyTree:
    """A copy of `value` with the space's structure and shapes, after the axes `envs`."""

    def leaf(space: Any, name: str, value: Any) -> Any:
        array, shape = np.array(value), envs + space.shape
        if array.shape != shape:
            # Environments take a scalar for a Box of one, and the like.
            if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
                raise ValueError(f"{name}: expected shape {shape}, got {array.shape}.")
            array = array.reshape(shape)
        if array.dtype == space.dtype or space.dtype.kind == "f":
            return array
        with np.errstate(invalid="ignore"):
            whole = as_array(array, name).astype(space.dtype)
        if (whole != array).any():
            raise ValueError(f"{name}: expected values of {space.dtype}, got {value}.")
        return whole

    if type(value) is np.ndarray and value.dtype == space.dtype and isinstance(space, _ARRAYS):
        return (
            value.copy() if value.shape == envs + (space.shape or ()) else leaf(space, name, value)
        )
    return over(leaf, space, name, value)


def replaced(space: Space, name: str, batch: PyTree, rows: dict[int, Any], envs: Shape) -> PyTree:
    """`batch`, which `copied` gave, with other values for the environments that `rows` names."""
    if not rows:
        return batch
    values = [copied(space, name, x, ()) for x in rows.values()]

    def leaf(old: np.ndarray, *new: np.ndarray) -> np.ndarray:
        # A space of floats may have been given whole numbers.
        array = old.astype(np.result_type(old, *{x.dtype for x in new}))
        array[list(rows)] = new
        return array

    return jax.tree.map(leaf, batch, *values) if envs else values[0]


def differ(a: PyTree, b: PyTree) -> np.ndarray:
    """bool[env]: whether two batches of values differ. NaNs count as equal."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    unequal = ((x != y) & ((x == x) | (y == y)) for x, y in pairs)
    return np.any([x.any(tuple(range(1, x.ndim))) for x in unequal], 0)


def stacked(space: Space, frames: PyTree, padding: str) -> Space:
    """The space of stacks. `frames` has the number, or None, for each of its arrays."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, stacked(x, frames[key], padding)) for key, x in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(stacked(x, k, padding) for x, k in zip(space, frames, strict=True))
    if frames is None:
        return space
    low, high = (np.broadcast_to(x, space.shape or ()) for x in _bounds(space))
    if padding == "zero":
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    dtype: Any = jax.dtypes.canonicalize_dtype(space.dtype)
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None
    if limits is not None:
        low, high = (np.clip(x, limits.min, limits.max) for x in (low, high))
    with np.errstate(over="ignore"):
        low, high = (np.stack([x] * frames, -1).astype(dtype) for x in (low, high))
    return spaces.Box(low, high, dtype=dtype)


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + count - 1
