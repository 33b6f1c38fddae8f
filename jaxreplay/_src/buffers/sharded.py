"""One logical buffer over an axis of a device mesh."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import ASTRAY, Core
from jaxreplay._src.buffers.routing import Op, Router, shuffled
from jaxreplay._src.buffers.weights import Normalize, reference_bias, weigh
from jaxreplay._src.inputs import arguments
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.xla import compat
from jaxreplay._src.xla.arrays import ceil_div
from jaxreplay._src.xla.assertions import expect


class Shards(Router):
    """One core on each device, as one `Core` whose leaves have a leading axis of shards.

    Only scalars pass between the devices. Outside, slots are numbered through all shards.
    """

    mesh: Mesh = struct.field(pytree_node=False)
    axis_name: str = struct.field(pytree_node=False)

    REFUSALS: ClassVar[Mapping[str, str]] = {
        "top": "a sharded buffer has no top: priorities are ordered only within a shard.",
        "index_at": "a sharded buffer has no index_at: each shard has its own ages. Use Recent.",
        "peek": "a sharded buffer has no peek or pop: each shard has its own oldest item.",
    }

    @property
    def shards(self) -> int:
        return self.mesh.shape[self.axis_name]

    @property
    def stacked_axes(self) -> tuple[int, ...]:
        return super().stacked_axes[:-1]

    def check_split(self, shape: tuple[int, ...], name: str) -> None:
        if not shape or shape[-1] % self.shards:
            raise ValueError(
                f"{name} has batch axes {shape}, but the last must divide among {self.shards} "
                f"shards."
            )

    def split(self, axis: int | None) -> P:
        return P() if axis is None else P(*[None] * axis, self.axis_name)

    def run(self, function: Op, core: PyTree, *args: PyTree, axis: int | None, joined: bool) -> Any:
        def spec(x: Array) -> P:
            return self.split(axis if axis is not None and np.ndim(x) > axis else None)

        def on_shard(stack: PyTree, *args: PyTree) -> Any:
            result = function(jax.tree.map(lambda x: lax.squeeze(x, (0,)), stack), *args)
            return result if joined else jax.tree.map(lambda x: x[None], result)

        values = core, *args
        specs = jax.tree.map(lambda _: self.split(0), core), *jax.tree.map(spec, args)
        if AxisType.Explicit in self.mesh.axis_types:
            values = jax.tree.map(
                lambda x, to: compat.reshard(x, NamedSharding(self.mesh, to)), values, specs
            )
        return compat.shard_map(on_shard, self.mesh, specs, self.split(axis or 0 if joined else 0))(
            *values
        )

    def run_all(self, function: Op, *args: PyTree) -> Any:
        return function(self, *args)

    def _first_slot(self, core: Core) -> Array:
        return lax.axis_index(self.axis_name) * core.layout.num_slots

    def to_core(self, i: int, core: Core, index: Index) -> Index:
        slot = index.slot - self._first_slot(core)
        astray = (index.slot >= 0) & ((slot < 0) | (slot >= core.layout.num_slots))
        expect(~astray, "a row of a sharded batch was moved to another shard's part of it")
        return index.replace(slot=jnp.where(astray, ASTRAY, slot))

    def from_core(self, i: int, core: Core, index: Index) -> Index:
        return index.replace(
            slot=jnp.where(index.slot < 0, -1, index.slot + self._first_slot(core))
        )

    def share(self, i: int) -> float:
        return 1 / self.shards

    def _own_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, lax.axis_index(self.axis_name))

    def draw(
        self, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
    ) -> Batch:
        self.check_split((n,), "the batch")
        n //= self.shards

        def draw(core: Core, key: Array, options: ReadOptions, beta: Array) -> Batch:
            drawn = core.draw(self._own_key(key), n)
            reference = reference_bias(drawn, normalize, lambda: core.least_bias(n))
            if normalize is not None:
                reference = lax.pmin(reference, self.axis_name)
            batch = weigh(core.batch(drawn, options), drawn.bias, beta, reference)
            return self.to_whole(0, core, batch)

        return self.run(draw, self.cores[0], key, options, beta, axis=None, joined=True)

    def shuffle(self, key: Array, batch_size: int) -> Index:
        self.check_split((batch_size,), "a minibatch")

        def shuffle(core: Core, key: Array) -> Index:
            index = shuffled(core.everything(), self._own_key(key), batch_size // self.shards)
            return self.from_core(0, core, index)

        return self.run(shuffle, self.cores[0], key, axis=1, joined=True)


class Folded(Shards):
    """Shards on one device, for a checkpoint that is opened where devices are too few.

    `vmap` stands in for `shard_map`, so every operation means what it did. `mesh` is None.
    """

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

        in_axes = 0, *jax.tree.map(axis_of, args)
        each = jax.vmap(function, in_axes, at if joined else 0, axis_name=self.axis_name)
        result = each(core, *jax.tree.map(split, args))
        return jax.tree.map(lambda x: lax.collapse(x, at, at + 2), result) if joined else result


def folded(shard: Buffer, count: int, axis_name: str) -> Buffer:
    """`count` copies of `shard`, as the shards of one buffer on one device."""
    core = shard._router.cores[0].as_shard(count, axis_name)
    core = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), core)
    return Buffer(Folded((core,), None, axis_name, count))  # type: ignore[arg-type]


def sharded(
    constructor: Callable[..., Buffer],
    example: PyTree,
    capacity: int,
    *,
    mesh: Mesh,
    axis: str | None = None,
    **options: Any,
) -> Buffer:
    """An empty buffer spread over the devices along one axis of a mesh.

    Each shard is allocated on its own device, stores its part of the last batch axis of what you
    add, and fills its part of every batch. Weights correct for shards of unequal fill or mass.

    Args:
        constructor: `item_buffer`, `transition_buffer` or `sequence_buffer`.
        example: As for `constructor`.
        capacity: The total, rounded up to divide among the shards.
        mesh: The devices.
        axis: The name of the mesh axis, if there are several.
        **options: The other arguments of `constructor`. `num_envs` is the total.

    Example:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("data",))
        >>> buffer = jaxreplay.sharded(jaxreplay.item_buffer, 0.0, 1024, mesh=mesh)
        >>> int(buffer.add(jnp.ones(64)).size)
        64
    """
    if not callable(constructor):
        raise TypeError(
            "sharded takes a constructor and its arguments, so that the whole buffer is never on "
            "one device: sharded(jaxreplay.item_buffer, example, capacity, mesh=mesh)."
        )
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, got {type(mesh).__name__}.")
    if axis is None and len(mesh.axis_names) == 1:
        (axis,) = mesh.axis_names
    name = arguments.choice(axis, "axis", mesh.axis_names)
    shards = mesh.shape[name]
    capacity = ceil_div(arguments.integer(capacity, "capacity"), shards)
    if "num_envs" in options:
        num_envs = arguments.integer(options["num_envs"], "num_envs")
        if num_envs % shards:
            raise ValueError(f"num_envs={num_envs} must divide among {shards} shards.")
        options["num_envs"] = num_envs // shards

    def one(key: Any) -> Core:
        shard = constructor(example, capacity, **options, **({} if key is None else {"key": key}))
        if not isinstance(shard, Buffer) or type(shard._router) is not Router:
            raise TypeError(f"only single buffers can be sharded, got {type(shard).__name__}.")
        return shard._router.cores[0].as_shard(shards, name)

    def allocate() -> Core:
        keys = None if key is None else jax.random.split(arguments.random_key(key), shards)
        return jax.vmap(one, axis_size=shards)(keys)

    key = options.pop("key", None)
    core = jax.jit(allocate, out_shardings=NamedSharding(mesh, P(name)))()
    return Buffer(Shards((core,), mesh, name))
