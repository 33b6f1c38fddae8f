"""One logical buffer over an axis of a device mesh."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxreplay import arguments, compat
from jaxreplay.arrays import ceil_div, count
from jaxreplay.assertions import expect
from jaxreplay.buffer import SingleBuffer
from jaxreplay.interface import Buffer, Lift
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.spec import Shape
from jaxreplay.weights import Normalize, weigh

# An argument, and which of its axes is split over the shards. None: each shard gets all of it.
Split = tuple[PyTree, int | None]


class Sharded(Buffer):
    """A stack of single buffers, one on each device. Only scalars pass between them."""

    _shards: SingleBuffer  # each leaf is [shards, ...]
    _mesh: Mesh = struct.field(pytree_node=False)
    _axis: str = struct.field(pytree_node=False)

    @property
    def size(self) -> Array:
        return self._shards.size.sum(-1, dtype=jnp.int32)

    @property
    def capacity(self) -> int:
        return self._shards.capacity * self._count

    @property
    def rejected_priorities(self) -> Array:
        return self._shards.rejected_priorities.sum(-1, dtype=jnp.int32)

    def __repr__(self) -> str:
        return f"Sharded({self._count} times {self._shards})"

    @property
    def _count(self) -> int:
        return self._mesh.shape[self._axis]

    @property
    def _stacked_axes(self) -> tuple[int, ...]:
        return self._shards._stacked_axes[:-1]

    @property
    def _takes_gamma(self) -> bool:
        return self._shards._takes_gamma

    def _spec(self, split: int | None) -> P:
        return P() if split is None else P(*[None] * split, self._axis)

    def _map(self, function: Callable[..., Any], *args: Split, out: int = 0) -> Any:
        """Run `function` on each device's parts of `args`; join the results along axis `out`."""
        values, specs = [x for x, _ in args], tuple(self._spec(split) for _, split in args)
        if AxisType.Explicit in self._mesh.axis_types:
            values = [
                compat.reshard(x, NamedSharding(self._mesh, spec))
                for x, spec in zip(values, specs, strict=True)
            ]
        return compat.shard_map(function, self._mesh, specs, self._spec(out))(*values)

    def _ask(self, read: Callable[..., Any], *args: Split, out: int = 0) -> Any:
        return self._map(lambda s, *xs: read(_only(s), *xs), (self._shards, 0), *args, out=out)

    def _change(self, write: Callable[..., SingleBuffer], *args: Split) -> Self:
        return self.replace(_shards=self._ask(lambda *xs: _stack_of_one(write(*xs)), *args))

    def _last_axis(self, shape: Shape, name: str) -> int:
        if not shape or shape[-1] % self._count:
            raise ValueError(
                f"{name} has batch axes {shape}, but the last must divide among {self._count} "
                f"shards."
            )
        return len(shape) - 1

    def _by_row(self, index: Index, *more: PyTree) -> list[Split]:
        axis = self._last_axis(np.shape(index.slot), "index")
        return [(x, axis) for x in (index, *more)]

    # Outside, slots are numbered through all shards.

    def _first_slot(self) -> Array:
        return lax.axis_index(self._axis) * self._shards._num_slots

    def _globally(self, index: Index) -> Index:
        return index.replace(slot=jnp.where(index.slot < 0, -1, index.slot + self._first_slot()))

    def _locally(self, index: Index) -> tuple[Index, Array]:
        """`index` as this shard's own, and which of its rows belong to another shard."""
        slot = index.slot - self._first_slot()
        astray = (index.slot >= 0) & ((slot < 0) | (slot >= self._shards._num_slots))
        expect(~astray, "a row of a sharded batch was moved to another shard's part of it")
        return index.replace(slot=slot), astray

    def _after(self, reads: PyTree) -> Self:
        def split(read: Any) -> Split:
            rows = read.valid if isinstance(read, Batch) else jax.tree.leaves(read)[0]
            return read, rows.ndim - 1

        return self._change(lambda shard, *reads: shard._after(reads), *map(split, reads))

    def _add(self, items: PyTree, priority: Any, mask: Any) -> Self:
        return self._write(*self._shards._conform(items, priority, mask, self._count))

    @functools.partial(jax.jit, static_argnums=2)
    def _write(self, items: PyTree, shape: Shape, priority: Any, mask: Any) -> Self:
        axis = self._last_axis(shape, "what you add")
        part = (*shape[:-1], shape[-1] // self._count)
        return self._change(
            lambda shard, items, *rest: shard._write(items, part, *rest, self._axis),
            (items, axis),
            *((x, axis if np.ndim(x) else None) for x in (priority, mask)),
        )

    @functools.partial(jax.jit, static_argnums=(2, 4))
    def _sample(
        self, key: Array, batch_size: int, beta: Array, normalize: Normalize, gamma: Array | None
    ) -> Batch:
        self._last_axis((batch_size,), "the batch")

        def sample(shard: SingleBuffer, key: Array, beta: Array, gamma: Array | None) -> Batch:
            key = jax.random.fold_in(key, lax.axis_index(self._axis))
            drawn = shard._draw(key, batch_size // self._count, gamma)
            # Each shard fills the same share of the batch, whatever its share of the examples.
            size = shard.size.astype(jnp.float32)
            scale = lax.psum(size, self._axis) / (self._count * jnp.maximum(size, 1))
            reference: Array | float = 1.0
            if normalize is not None:
                reference = lax.pmin(shard._reference(drawn, normalize) * scale, self._axis)
            drawn = self._as_whole(drawn).replace(weight=drawn.weight * scale)
            return weigh(drawn, beta, reference)

        return self._ask(sample, (key, None), (beta, None), (gamma, None))

    def _as_whole(self, batch: Batch) -> Batch:
        probability = batch.probability / self._count
        return batch.replace(index=self._globally(batch.index), probability=probability)

    def _update(self, index: Index, priorities: Any) -> Self:
        self._by_row(index)
        return self._prioritize(index, priorities) if self._shards._prioritized else self

    @jax.jit
    def _prioritize(self, index: Index, priorities: Array) -> Self:
        def update(shard: SingleBuffer, index: Index, priorities: Array) -> SingleBuffer:
            index, astray = self._locally(index)
            return shard._update(index, priorities)._reject(count(astray))

        return self._change(update, *self._by_row(index, priorities))

    @jax.jit
    def _get(self, index: Index) -> Batch:
        return self._ask(
            lambda shard, index: self._as_whole(shard._get(self._locally(index)[0])),
            *self._by_row(index),
            out=index.slot.ndim - 1,
        )

    @jax.jit
    def _priorities(self, index: Index) -> Array:
        return self._ask(
            lambda shard, index: shard._priorities(self._locally(index)[0]),
            *self._by_row(index),
            out=index.slot.ndim - 1,
        )

    @functools.partial(jax.jit, static_argnums=2)
    def _epoch(self, key: Array, batch_size: int) -> Index:
        self._last_axis((batch_size,), "a minibatch")

        def epoch(shard: SingleBuffer, key: Array) -> Index:
            key = jax.random.fold_in(key, lax.axis_index(self._axis))
            return self._globally(shard._epoch(key, batch_size // self._count))

        return self._ask(epoch, (key, None), out=1)

    @jax.jit
    def _with_alpha(self, alpha: Array) -> Self:
        return self._change(SingleBuffer._with_alpha, (alpha, None))

    @jax.jit
    def _clear(self, where: Array) -> Self:
        return self._change(SingleBuffer._clear, (where, None))

    def _end_episodes(self, where: Any, final_obs: PyTree) -> Self:
        return self._truncate(*self._shards._storage.conform_ending(where, final_obs, self._count))

    @jax.jit
    def _truncate(self, where: Array, final_obs: PyTree) -> Self:
        return self._change(
            lambda shard, *args: shard._truncate(*args, self._axis), (where, 0), (final_obs, 0)
        )

    def _update_steps(self, index: Index, steps: PyTree) -> Self:
        return self._rewrite(index, self._shards._storage.conform_steps(steps, index.slot.shape))

    @jax.jit
    def _rewrite(self, index: Index, steps: PyTree) -> Self:
        return self._change(
            lambda shard, index, steps: shard._rewrite(self._locally(index)[0], steps),
            *self._by_row(index, steps),
        )

    def _top(self, k: int) -> Index:
        raise TypeError("a sharded buffer has no top: priorities are ordered only within a shard.")

    def _oldest(self, n: int) -> Index:
        raise TypeError("a sharded buffer has no peek or pop: each shard has its own oldest item.")

    def _settings(self) -> dict[str, Any]:
        shard = self._shards._settings()
        return {"shards": self._count, **shard, "capacity": self.capacity}

    def _placement(self) -> jax.sharding.Sharding | None:
        return NamedSharding(self._mesh, self._spec(len(self._stacked_axes)))

    def _on_shards(self, lift: Lift) -> Lift:
        def each(function: Callable[..., Any]) -> Callable[..., Any]:
            def local(*args: PyTree) -> PyTree:
                return _stack_of_one(function(*_only(args)))

            return lift(lambda *args: self._map(local, *((x, 0) for x in args)))

        return each

    def _export(self, lift: Lift) -> dict[str, Any]:
        return self._shards._export(self._on_shards(lift))

    def _restore(self, state: dict[str, Any], lift: Lift) -> Self:
        return self.replace(_shards=self._shards._restore(state, self._on_shards(lift)))


def _only(stack: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.squeeze(x, (0,)), stack)


def _stack_of_one(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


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

    def allocate() -> SingleBuffer:
        shard = constructor(example, capacity, **options)
        if not isinstance(shard, SingleBuffer):
            raise TypeError(f"only single buffers can be sharded, got {type(shard).__name__}.")
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (shards, *x.shape)), shard)

    return Sharded(jax.jit(allocate, out_shardings=NamedSharding(mesh, P(name)))(), mesh, name)
