"""A buffer's config together with its traced options, as its constructor would take them."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.sampling.base import sampler_of
from jaxreplay._src.xla.dtypes import is_key


def settings_of(router: Router) -> Mapping[str, Any]:
    pools = [_of_one_pool(core, len(router.stacked_axes)) for core in router.cores]
    if not router.names:
        return pools[0]
    shares = known(router.shares)  # type: ignore[attr-defined]
    each = [None] * len(pools) if shares is None else map(known, np.moveaxis(shares, -1, 0))
    by_name = (MappingProxyType(dict(zip(router.names, x, strict=True))) for x in (pools, each))
    return MappingProxyType({"kind": "mixture", "pools": next(by_name), "shares": next(by_name)})


def _of_one_pool(core: Core, stacked_axes: int) -> Mapping[str, Any]:
    config = core.config
    shard_axis = None if config.axis_name is None else stacked_axes
    values = jax.tree.map(lambda x: known(x, shard_axis), core.selector.option_values)
    found = {"kind": config.storage, "example": config.example.abstract(), **config.arguments()}
    if config.storage == "transitions":
        found["gamma"] = known(core.layout.view.gamma, shard_axis)
    found["sampler"] = sampler_of(config.sampler, values)
    if config.axis_name is not None:
        found |= {"shards": config.shards, "axis": config.axis_name}
    return MappingProxyType(found)


def known(x: Any, shard_axis: int | None = None) -> Any:
    """A copy on the host, which outlives a donated buffer, or None if `x` has no value now."""
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) or is_key(x.dtype):
        return None
    if isinstance(x, jax.Array):
        if x.is_deleted():
            return None
        x = x if x.is_fully_addressable else x.addressable_data(0)
    value = np.array(x) if shard_axis is None else np.asarray(x).take(0, shard_axis)
    if value.ndim:
        return value
    # By way of its text, a float32 shows as 0.99 and not as 0.9900000095.
    return float(str(value[()])) if value.dtype == np.float32 else value.item()
