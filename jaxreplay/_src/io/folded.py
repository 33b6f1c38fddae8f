"""A sharded buffer on one device, for a checkpoint that is opened where devices are too few."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.routing import Op
from jaxreplay._src.buffers.sharded import Shards
from jaxreplay._src.records import PyTree


class Folded(Shards):
    """`vmap` stands in for `shard_map`, so every operation means what it did. `mesh` is None."""

    count: int = struct.field(pytree_node=False)

    @property
    def shards(self) -> int:
        return self.count

    def run(self, function: Op, core: PyTree, *args: PyTree, axis: int | None, joined: bool) -> Any:
        at = axis or 0

        def axis_of(x: Array) -> int | None:
            return axis if axis is not None and np.ndim(x) > axis else None

        def split(x: Array) -> Array:
            if axis_of(x) is None:
                return x
            return x.reshape(
                *x.shape[:at], self.count, x.shape[at] // self.count, *x.shape[at + 1 :]
            )

        def join(x: Array) -> Array:
            return jax.lax.collapse(x, at, at + 2)

        in_axes = 0, *jax.tree.map(axis_of, args)
        each = jax.vmap(function, in_axes, at if joined else 0, axis_name=self.axis_name)
        result = each(core, *jax.tree.map(split, args))
        return jax.tree.map(join, result) if joined else result


def folded(shard: Buffer, count: int, axis_name: str) -> Buffer:
    core = shard._router.cores[0].replace(axis_name=axis_name)
    core = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), core)
    return Buffer(Folded((core,), None, axis_name, count))  # type: ignore[arg-type]
