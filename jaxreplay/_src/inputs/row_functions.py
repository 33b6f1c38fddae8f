"""Checks that a user's function of a chunk of rows treats each row alone."""

from collections.abc import Callable
from typing import Any

import jax

from jaxreplay._src.records import PyTree

_ROWS = 7919  # a prime, so that no other axis is likely to be as long
_ALONG_AXES = "reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "cumsum", "sort"


def require_rowwise(fn: Callable[..., PyTree], chunk: PyTree, args: tuple[Any, ...]) -> None:
    """Refuse an `fn(chunk, *args)` whose result depends on a mean or the like over the chunk."""
    longer = jax.tree.map(lambda x: jax.ShapeDtypeStruct((_ROWS, *x.shape[1:]), x.dtype), chunk)
    if _reduces_rows(jax.make_jaxpr(lambda rows: fn(rows, *args))(longer).jaxpr):
        raise ValueError(
            "map_data's function takes a sum, a mean, an extreme or an order over its rows. It "
            "gets only a chunk of them at a time, padded with zeros, so that would be wrong. "
            "Compute such statistics first, from jaxreplay.episodes or contents(), and pass them "
            "as arguments."
        )


def _reduces_rows(jaxpr: Any) -> bool:
    needed = set(map(id, jaxpr.outvars))
    for step in reversed(jaxpr.eqns):
        if needed.isdisjoint(map(id, step.outvars)):  # such as the sum that a gradient starts from
            continue
        needed.update(map(id, step.invars))
        if step.primitive.name in _ALONG_AXES:
            params, shape = step.params, step.invars[0].aval.shape
            axes = params.get("axes", [params.get("axis", params.get("dimension"))])
            if any(shape[axis] == _ROWS for axis in axes):
                return True
        inner = (getattr(x, "jaxpr", x) for x in step.params.values())
        if any(_reduces_rows(x) for x in inner if hasattr(x, "eqns")):
            return True
    return False
