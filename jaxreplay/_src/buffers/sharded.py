"""One logical buffer over an axis of a device mesh."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.dealing import add_in_turn
from jaxreplay._src.buffers.routing import Change, Op, Router
from jaxreplay._src.buffers.shuffling import shuffled
from jaxreplay._src.buffers.weights import Normalize, reference_bias, weigh
from jaxreplay._src.inputs import arguments
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.xla import compat
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.sums import ceil_div

AxisName = str | tuple[str, ...]

# The `slot` arrays whose rows are known to stand in their own shards' parts, by `Shards._key`.
# Arrays and tracers are immutable, so moving a row makes a new one, which is not listed.
_as_drawn: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


class Shards(Router):
    """One core on each device, as one `Core` whose leaves have a leading axis of shards.

    Outside, slots are numbered through all shards. If an index is as it was drawn, each shard works
    on its own part of it, and only scalars pass between the devices. Any other index goes to every
    shard whole, and each row of the result is taken from the shard that holds its example.
    """

    mesh: Mesh = struct.field(pytree_node=False)
    axis_name: AxisName = struct.field(pytree_node=False)

    REFUSALS: ClassVar[Mapping[str, str]] = {
        "top": "a sharded buffer has no top: priorities are ordered only within a shard.",
        "peek": "a sharded buffer has no peek or pop: each shard has its own oldest item.",
    }

    @property
    def shards(self) -> int:
        return shards_along(self.mesh, self.axis_name)

    @property
    def stacked_axes(self) -> tuple[int, ...]:
        return super().stacked_axes[:-1]

    def share(self, i: int) -> float:
        return 1 / self.shards

    # Running a function on every shard

    @property
    def _is_explicit(self) -> bool:
        return self.mesh is not None and _names(self.axis_name)[0] in _explicit_axes(self.mesh)

    def split(self, axis: int | None) -> P:
        return _spec(axis, self.axis_name)

    def mapped(self, function: Op, args: Any, in_axes: Any, out_axis: int | None) -> Any:
        """`function(*args)` for each shard, with each leaf split along its axis, or whole for None.

        The results are concatenated along `out_axis`. If that is None, all must be the same.
        """
        if _explicit_axes(self.mesh):
            names = self.axis_name if self._is_explicit else ()
            args = jax.tree.map(
                lambda x, axis: compat.reshard(x, NamedSharding(self.mesh, _spec(axis, names))),
                args,
                in_axes,
            )
        specs = jax.tree.map(lambda _, axis: self.split(axis), args, in_axes)
        return compat.shard_map(function, self.mesh, specs, self.split(out_axis))(*args)

    def run(self, function: Op, core: PyTree, *args: PyTree, axis: int | None, joined: bool) -> Any:
        def on_shard(stack: PyTree, *args: PyTree) -> Any:
            result = function(jax.tree.map(lambda x: lax.squeeze(x, (0,)), stack), *args)
            return result if joined else jax.tree.map(lambda x: x[None], result)

        in_axes = _along(0, core), *_along(axis, args)
        return self.mapped(on_shard, (core, *args), in_axes, axis or 0 if joined else 0)

    def run_all(self, function: Op, *args: PyTree) -> Any:
        return function(self, *args)

    # Taking an index to the shards that hold its examples

    @property
    def _slots_each(self) -> int:
        return self.cores[0].layout.num_slots

    def to_core(self, i: int, core: Core, index: Index) -> Index:
        slot = index.slot - lax.axis_index(self.axis_name) * core.layout.num_slots
        return index.replace(slot=jnp.where((slot >= 0) & (slot < core.layout.num_slots), slot, -1))

    def from_core(self, i: int, core: Core, index: Index) -> Index:
        slot = index.slot + lax.axis_index(self.axis_name) * core.layout.num_slots
        return index.replace(slot=jnp.where(index.slot < 0, -1, slot))

    def _key(self, index: Index, axis: int) -> Any:
        return id(index.slot), axis, self.shards, self._slots_each

    def split_axis(self, index: Index) -> int | None:
        for axis, length in enumerate(np.shape(index.slot)):
            if length == 0 or self._key(index, axis) in _as_drawn:
                return axis
        return None

    def _remembered(self, result: Any, axis: int) -> Any:
        """Note that any index in `result` has each shard's examples in its part of `axis`."""
        if isinstance(index := result.index if isinstance(result, Batch) else result, Index):
            _as_drawn[self._key(index, axis)] = index.slot
        return result

    def read_at(self, op: Op, index: Index, *rows: PyTree) -> Any:
        result = super().read_at(op, index, *rows)
        if (axis := self.split_axis(index)) is not None:
            return self._remembered(result, axis)
        shards, axis = self.replace(cores=()), self._result_axis(index)
        return _from_owners(shards, result, index.slot, self._slots_each, axis)

    def read(self, op: Op, *args: PyTree, pool: int | None = None) -> Any:
        if op is not Core.index_at:
            return super().read(op, *args, pool=pool)
        config, (age, env) = self.cores[0].config, args
        if config.storage == "items":
            raise TypeError(
                "sharded items have no index_at: each shard has its own ages. Use Recent."
            )
        # The index of an environment's first slot takes the question to that environment's shard.
        first = jnp.clip(env, -1, config.lanes) * (self._slots_each // config.num_envs)
        lanes = self._as_batch(Index(first, jnp.zeros_like(first, jnp.uint32)))
        return self.read_at(_index_at, lanes, age)

    def _as_batch(self, index: Index) -> Index:
        """`index`, split along its last axis as a drawn one is, if that axis divides."""
        shape = index.slot.shape
        axis = len(shape) - 1 if shape and shape[-1] % self.shards == 0 else None
        return self.mapped(lambda same: same, (index,), _along(axis, (index,)), axis)

    def _result_axis(self, index: Index) -> int | None:
        """Under Explicit axes, the one along which the index is split. Otherwise the last."""
        shape, spec = np.shape(index.slot), jax.typeof(index.slot).sharding.spec
        axes = (
            [i for i, names in enumerate(spec) if names] if self._is_explicit else [len(shape) - 1]
        )
        return axes[0] if shape and axes and shape[axes[0]] % self.shards == 0 else None

    # Adding and drawing

    def apply(self, change: Change, drawn: Index | None = None) -> Self:
        config = self.cores[0].config
        if change.op is Core.add and config.storage == "items":
            items, _, mask, *_ = change.args
            shape = config.example.batch_axes(items)
            if not shape or shape[-1] % self.shards or np.ndim(mask):
                change = change.replace(op=add_in_turn, axis=None)
        return super().apply(change, drawn)

    def sample(self, key: Array, n: int, *options: Any) -> Batch:
        if n % self.shards:
            raise ValueError(
                f"batch_size={n} must divide among {self.shards} shards, each of which draws an "
                f"equal part. Use {ceil_div(n, self.shards) * self.shards}."
            )
        return self._remembered(super().sample(key, n, *options), 0)

    def draw(
        self, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
    ) -> Batch:
        n //= self.shards

        def draw(core: Core, key: Array, options: ReadOptions, beta: Array) -> Batch:
            drawn = core.draw(jax.random.fold_in(key, lax.axis_index(self.axis_name)), n)
            reference = reference_bias(drawn, normalize, lambda: core.least_bias(n))
            if normalize is not None:
                reference = lax.pmin(reference, self.axis_name)
            batch = weigh(core.batch(drawn, options), drawn.bias, beta, reference)
            return self.to_whole(0, core, batch)

        return self.run(draw, self.cores[0], key, options, beta, axis=None, joined=True)

    def shuffle(self, key: Array, batch_size: int) -> Index:
        args = self.survey(Core.everything), key
        shuffle = functools.partial(shuffled, batch_size=batch_size)
        return self._as_batch(self.mapped(shuffle, args, _along(None, args), None))


class Folded(Shards):
    """Shards on one device, for a checkpoint that is opened where devices are too few.

    `vmap` stands in for `shard_map`, so every operation means what it did. `mesh` is None.
    """

    count: int = struct.field(pytree_node=False)

    @property
    def shards(self) -> int:
        return self.count

    def mapped(self, function: Op, args: Any, in_axes: Any, out_axis: int | None) -> Any:
        def split(x: Array, at: int | None) -> Array:
            if at is None:
                return x
            return x.reshape(
                *x.shape[:at], self.count, x.shape[at] // self.count, *x.shape[at + 1 :]
            )

        if out_axis is None:
            return function(*args)
        each = jax.vmap(function, in_axes, out_axis, axis_name=self.axis_name)
        result = each(*jax.tree.map(split, args, in_axes))
        return jax.tree.map(lambda x: lax.collapse(x, out_axis, out_axis + 2), result)


def _names(axis_name: AxisName) -> tuple[str, ...]:
    return (axis_name,) if isinstance(axis_name, str) else axis_name


def shards_along(mesh: Mesh, axis_name: AxisName) -> int:
    """How many devices lie along these axes; 0 if the mesh lacks one."""
    return math.prod(mesh.shape.get(name, 0) for name in _names(axis_name))


def _explicit_axes(mesh: Mesh) -> set[str]:
    kinds = zip(mesh.axis_names, mesh.axis_types, strict=True)
    return {name for name, kind in kinds if kind == AxisType.Explicit}


def _spec(axis: int | None, names: AxisName) -> P:
    return P() if axis is None or not names else P(*[None] * axis, names)


def _along(axis: int | None, tree: PyTree) -> PyTree:
    """For each leaf, `axis` if it has that axis, and otherwise None."""
    return jax.tree.map(lambda x: axis if axis is not None and np.ndim(x) > axis else None, tree)


def _index_at(core: Core, lane: Index, age: Array) -> Index:
    return core.index_at(age, lane.slot // (core.layout.num_slots // core.config.num_envs))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _from_owners(router: Shards, answers: PyTree, slot: Array, each: int, axis: int | None) -> Any:
    """Of `[shard, *slot.shape, ...]` answers, those of the shards that have the slots.

    Each shard has `each` slots. The result is split along `axis`.
    """

    def pick(answers: PyTree, slot: Array) -> PyTree:
        owner = jnp.clip(slot // each, 0, router.shards - 1)
        rows = owner * slot.size + iota(slot.size).reshape(slot.shape)
        return jax.tree.map(lambda x: take(lax.collapse(x, 0, 1 + slot.ndim), rows), answers)

    in_axes = _along(None if axis is None else axis + 1, answers), axis
    return router.mapped(pick, (answers, slot), in_axes, axis)


def placed(make_shard: Callable[[], Buffer], count: int, axis_name: AxisName) -> Buffer:
    """`count` shards on the current mesh or the first devices. If those do not suit, on one."""
    mesh, devices, names = compat.current_mesh(), jax.devices(), _names(axis_name)
    suffice = len(devices) == count or (len(devices) > count and jax.process_count() == 1)
    if mesh is None and suffice:
        mesh = jax.make_mesh((count, *[1] * len(names[1:])), names, devices=devices[:count])
    if mesh is not None and shards_along(mesh, names) == count:
        return sharded(lambda *_: make_shard(), None, count, mesh=mesh, axis=names)
    core = make_shard()._router.cores[0].as_shard(count, axis_name)
    core = jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *x.shape)), core)
    return Buffer(Folded((core,), None, axis_name, count))  # type: ignore[arg-type]


def sharded(
    constructor: Callable[..., Buffer],
    example: PyTree,
    capacity: int,
    *,
    mesh: Mesh,
    axis: str | Sequence[str] | None = None,
    **options: Any,
) -> Buffer:
    """An empty buffer spread over the devices along one axis of a mesh.

    Each shard is allocated on its own device, stores an equal part of the environments or items,
    and fills its part of every batch. Weights correct for shards of unequal fill or mass, and an
    empty shard's part is invalid. The default priority and the normalization of weights are global.
    Ranks, strata, evictions, a `Blend`'s shares and the ages of items are for each shard.

    Added items stay on their devices if the last batch axis divides among the shards, and `mask` is
    None or a scalar. Otherwise every shard sees the whole add, and they take the items in turn.
    Under `Explicit` axes, what you read at an index is split as that index is. `epoch` takes room
    on each device for an index of the whole buffer.

    In a `ReplayMemory`, it needs `store="device"`, and room for a copy during `map_data`.

    Args:
        constructor: `item_buffer`, `transition_buffer` or `sequence_buffer`.
        example: The template, as for `constructor`.
        capacity: The total, rounded up to divide among the shards.
        mesh: The devices.
        axis: If the mesh has several axes, the name of one, or a tuple of names. The buffer is
            replicated along the others.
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
            "one device: sharded(jaxreplay.item_buffer, template, capacity, mesh=mesh)."
        )
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must come from jax.make_mesh, got {type(mesh).__name__}.")
    if axis is None and len(mesh.axis_names) == 1:
        (axis,) = mesh.axis_names
    given = axis if isinstance(axis, tuple | list) and axis else [axis]
    names = tuple(arguments.choice(x, "axis", mesh.axis_names) for x in given)
    if len(set(names)) < len(names):
        raise ValueError(f"axis must name each axis of the mesh at most once, got {axis!r}.")
    if len({x in _explicit_axes(mesh) for x in names}) > 1:
        raise ValueError(
            f"the mesh axes {names} must be all Explicit or all Auto. Give jax.make_mesh such "
            f"axis_types, or name only one of them."
        )
    name = names if len(names) > 1 else names[0]
    shards = shards_along(mesh, name)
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
