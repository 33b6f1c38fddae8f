"""The members of a buffer: its shards, and the copies that `vmap` has stacked."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import NamedSharding, Sharding

from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.buffers.rows import placement
from jaxreplay._src.buffers.sharded import Shards
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.compat import without_explicit_axes


@dataclasses.dataclass(frozen=True)
class Members:
    """Hashable, so that it can be a static argument."""

    axes: Shape  # the leading axes of every array: vmapped ones, and then that of the shards
    shards: Shards | None  # without its cores
    sharding: Sharding | None  # of those axes; None if the buffer is not bound to any device

    @classmethod
    def of(cls, router: Router) -> Self:
        scalar = router.cores[0].added
        if not isinstance(router, Shards):
            return cls(scalar.shape, None, placement(scalar))
        sharding = placement(scalar)
        if sharding is None and router.mesh is not None:
            sharding = NamedSharding(router.mesh, router.split(scalar.ndim - 1))
        return cls(scalar.shape, router.replace(cores=()), sharding)

    def each(self, function: Callable[..., Any], own: PyTree, *shared: PyTree) -> Any:
        """`function(own, *shared)` for each member, which gets its own part of `own`."""

        def run(own: PyTree) -> Any:
            if self.shards is None:
                return without_explicit_axes(function, own, *shared)
            return self.shards.run(function, own, *shared, axis=None, joined=False)

        for _ in range(len(self.axes) - (self.shards is not None)):
            run = jax.vmap(run)
        return run(own)

    @property
    def count(self) -> int:
        """Of the shards."""
        return 1 if self.shards is None else self.shards.shards

    def by_shard(self, x: np.ndarray) -> np.ndarray:
        """`x` with its leading axes as `[vmapped member, shard]`."""
        return x.reshape(math.prod(self.axes) // self.count, self.count, *x.shape[len(self.axes) :])

    def put(self, x: np.ndarray) -> jax.Array:
        """Undo `by_shard`, and give each member its part."""
        return jax.device_put(x.reshape(*self.axes, *x.shape[2:]), self.sharding)

    def placements(self, tree: PyTree) -> PyTree:
        """Where to put arrays that will replace those of `tree`."""
        return jax.tree.map(lambda x: placement(x) or self.sharding, tree)
