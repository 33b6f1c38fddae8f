"""Runs a function of one core for each of a buffer's members: vmapped copies, and shards."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
from jax.sharding import AbstractMesh, NamedSharding, Sharding

from jaxreplay._src.buffers.base import Buffer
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

    def spread(self, tree: PyTree) -> PyTree:
        """Arrays that start with the vmapped axes, with each member's part on its devices."""
        is_spread = self.axes and self.shards is None and self.sharding is not None
        return jax.device_put(tree, self.sharding) if is_spread else tree

    def placements(self, tree: PyTree) -> PyTree:
        """Where to put arrays that will replace those of `tree`."""
        return jax.tree.map(lambda x: placement(x) or self.sharding, tree)
