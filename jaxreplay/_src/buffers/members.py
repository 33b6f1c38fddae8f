"""Runs a function of one core for each of a buffer's members: vmapped copies, and shards."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.routing import Change
from jaxreplay._src.buffers.sharded import Shards
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.compat import without_explicit_axes


def placement(x: Any) -> Sharding | None:
    """The devices that an array, real or abstract, is bound to."""
    bound = x.committed if isinstance(x, jax.Array) else isinstance(x, jax.ShapeDtypeStruct)
    if not bound or isinstance(getattr(x.sharding, "mesh", None), AbstractMesh):
        return None
    return x.sharding


@dataclasses.dataclass(frozen=True)
class Members:
    """Describes the leading axes of a buffer's arrays. It is hashable, to be a static argument."""

    axes: Shape  # the vmapped axes, and then that of the shards
    shards: Shards | None  # the router, without its cores
    sharding: Sharding | None  # of those axes; None if the buffer is not bound to any device

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        router, scalar = buffer._router, buffer._router.cores[0].added
        sharding = None if isinstance(scalar, jax.core.Tracer) else placement(scalar)
        if not isinstance(router, Shards):
            return cls(scalar.shape, None, sharding)
        if sharding is None and router.mesh is not None:
            sharding = NamedSharding(router.mesh, router.split(scalar.ndim - 1))
        return cls(scalar.shape, router.replace(cores=()), sharding)

    @property
    def vmapped_axes(self) -> Shape:
        return self.axes if self.shards is None else self.axes[:-1]

    def vmapped(self, function: Callable[..., Any]) -> Callable[..., Any]:
        for _ in self.vmapped_axes:
            function = jax.vmap(function)
        return function

    def each(self, function: Callable[..., Any], own: PyTree, *shared: PyTree) -> Any:
        """`function(own, *shared)` for each member, which gets its own part of `own`."""

        def run(own: PyTree) -> Any:
            if self.shards is None:
                return without_explicit_axes(function, own, *shared)
            return self.shards.run(function, own, *shared, axis=None, joined=False)

        return self.vmapped(run)(own)

    def spread(self, change: Change) -> Change:
        """`change`, with each member's part of its arrays on that member's devices alone."""
        if self.shards is None:
            is_spread = self.axes and self.sharding is not None
            return jax.device_put(change, self.sharding) if is_spread else change
        if self.shards.mesh is None or change.axis is None:
            return change
        axis = len(self.vmapped_axes) + change.axis
        split = NamedSharding(self.shards.mesh, self.shards.split(axis))

        def placed(x: Any) -> Any:
            is_split = isinstance(x, np.ndarray) and x.ndim > axis
            return jax.make_array_from_callback(x.shape, split, x.__getitem__) if is_split else x

        return jax.tree.map(placed, change)

    def placements(self, tree: PyTree) -> PyTree:
        """Where to put arrays that will replace those of `tree`."""
        return jax.tree.map(lambda x: placement(x) or self.sharding, tree)
