"""Moves what one buffer holds into another, through the target's own way of adding."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.inputs.spec import Leaf, Spec, label
from jaxreplay._src.io import arrangement, stores
from jaxreplay._src.io.arrangement import Arrangement
from jaxreplay._src.io.history import History, histories
from jaxreplay._src.io.members import Members
from jaxreplay._src.io.progress import progress
from jaxreplay._src.io.sources import typed
from jaxreplay._src.records import Index
from jaxreplay._src.sampling.base import NOT_GIVEN
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.view import Rows
from jaxreplay._src.xla.arrays import iota, is_key, saturating_add

B = TypeVar("B", bound=Buffer)
CHUNK_BYTES = 2**24
_CHUNK_ROWS = 2**15  # beyond it, small rows gain no speed, and their bookkeeping takes memory


def transfer(source: Buffer, target: B) -> B:
    """`target`, given what `source` holds, oldest first and with its priorities.

    Capacity, sampler, eviction, `n_step`, stacks, window, `num_envs` and the number of shards may
    differ. Leaves are matched by path, and pools by name. A smaller target evicts as it always
    does. If `num_envs` differs, running episodes are ended, and whole episodes are dealt out.

    Call it outside `jit`. Both arguments stay usable. Indices of `source` mean nothing afterwards.

    Example:
        >>> small = jaxreplay.item_buffer(0, 2).add(jnp.array([1, 2, 3]))
        >>> large = jaxreplay.transfer(small, jaxreplay.item_buffer(0, 100))
        >>> large.add(4).peek(3).data.tolist()
        [2, 3, 4]
    """
    _check(source, target)
    old, new = source._router, target._router
    cores = list(new.cores)
    for core, name in zip(old.cores, old.names or [None], strict=True):
        i = new.position(name)
        cores[i] = _Move(Members.of(old), core, Members.of(new), cores[i]).run()
    return target._with(new.replace(cores=tuple(cores)))


def _check(source: Any, target: Any) -> None:
    for name, buffer in ("source", source), ("target", target):
        if not isinstance(buffer, Buffer):
            raise TypeError(f"{name} must be a buffer, got {type(buffer).__name__}.")
        leaves = jax.tree.leaves(buffer)
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
            raise TypeError(f"{name} must have real contents. Call transfer outside jit and vmap.")
        if not all(getattr(x, "is_fully_addressable", True) for x in leaves):
            raise ValueError(
                f"{name} is spread over several processes. Save the source, and load and transfer "
                f"it in a program of one process."
            )
    old, new = source._router, target._router
    if old.stacked_axes != new.stacked_axes:
        raise ValueError(
            f"the source has the vmapped axes {old.stacked_axes}, but the target has "
            f"{new.stacked_axes}. Pick one member with jax.tree.map(lambda x: x[i], buffers)."
        )
    if bool(old.names) != bool(new.names):
        raise TypeError(
            "only one of source and target is a mixture. Use mixture.pools[name], and put a "
            "result back with mixture.with_pool(name, pool)."
        )
    if lacking := [name for name in old.names if name not in new.names]:
        raise ValueError(f"the target has no pool {lacking[0]!r}, only {list(new.names)}.")


def _matched(old: Spec, new: Spec) -> list[int]:
    """For each of the target's leaves, the position of the source's."""
    paths: list[str | None] = [leaf.path for leaf in old.leaves]
    positions = []
    for leaf in new.leaves:
        if leaf.path not in paths:
            raise ValueError(
                f"the source has nothing for {label('target', leaf.path)}. It holds {old}."
            )
        positions.append(i := paths.index(leaf.path))
        paths[i] = None
        if old.leaves[i].shape != leaf.shape:
            raise ValueError(
                f"{label('source', leaf.path)} has shape {old.leaves[i].shape}, but the target's "
                f"has {leaf.shape}."
            )
    if left := [label("source", path) for path in paths if path is not None]:
        raise ValueError(f"the target has no place for {', '.join(left)}. Add it to its example.")
    return positions


class _Move:
    """From one core to another. Arrays on the host have the axes `[member, lane, ...]`."""

    def __init__(self, sender: Members, old: Core, receiver: Members, new: Core) -> None:
        if (kind := old.signature.STORAGE) != new.signature.STORAGE:
            raise TypeError(
                f"the source holds {kind}, but the target holds {new.signature.STORAGE}. To keep "
                f"examples as items, add the batches that `epoch` and `get` give."
            )
        self.sender, self.old, self.receiver, self.new = sender, old, receiver, new
        self.positions = _matched(old.table.spec, new.table.spec)
        self.lanes = isinstance(new.layout, Lanes)

    def run(self) -> Core:
        sources = histories(self.sender, self.old, self._new_flags())
        if self.lanes:
            used = self.receiver.by_shard(np.asarray(self.new.layout.ring.held))
            plans = [
                arrangement.of_steps(source, self.old, self.new, own.ravel())
                for source, own in zip(sources, used, strict=True)
            ]
        else:
            plans = [arrangement.of_items(source, self.receiver.count) for source in sources]

        def by_lane(name: str) -> np.ndarray:
            return np.stack([getattr(plan, name) for plan in plans])

        # This copies the target, so that the later calls may donate.
        seen = [
            np.full(self.receiver.count, x.state.get("seen", np.zeros(1)).max()) for x in sources
        ]
        begin = by_lane("depth"), by_lane("phase"), np.array(seen, np.float32)
        core = self._call(_begin, jax.tree.map(jnp.copy, self.new), begin)
        for rows in self._chunks(plans, "Transferring"):
            core = self._call(_append, core, (rows, self._data(rows.pop("shard"), rows.pop("row"))))
        if self.lanes and self.new.layout.view.reach.span > 1 and "seen" in sources[0].state:
            for rows in self._chunks(plans, "Setting priorities"):
                core = self._call(_prioritize, core, (rows["age"], rows["priority"]))
        added, passed = zip(*map(self._counts, sources), strict=True)
        return self._call(_finish, core, (by_lane("resetting"), np.stack(added), np.stack(passed)))

    def _new_flags(self) -> tuple[int, ...]:
        """The source's leaves that end an episode only in the target."""
        wanted = getattr(self.new.signature, "end_leaves", None) or ()
        known = getattr(self.old.signature, "end_leaves", None) or ()
        return tuple(self.positions[i] for i in wanted if self.positions[i] not in known)

    def _counts(self, source: History) -> tuple[np.ndarray, np.ndarray]:
        """For each of the target's shards: its part of `added`, and of what a reservoir let go."""
        state, shards = source.state, self.receiver.count
        offers = sum(
            high << 32 | low for high, low in state.get("offers", np.zeros((0, 2))).tolist()
        )
        added, passed = (
            [(total + i) // shards for i in range(shards)]
            for total in (sum(state["added"].tolist()), max(offers - len(source.held), 0))
        )
        wide = np.array([divmod(n, 2**32) for n in passed], np.uint32)
        return np.minimum(added, 2**31 - 1).astype(np.int32), wide

    def _chunks(self, plans: list[Arrangement], doing: str) -> Iterator[dict[str, np.ndarray]]:
        """The planned rows, some of each lane at a time. `age` is -1 where a lane has no more."""
        lanes = len(plans[0].depth)
        loads = np.stack([np.bincount(plan.held.lane, minlength=lanes) for plan in plans])[
            ..., None
        ]
        if not (longest := int(loads.max())):
            return
        firsts = np.cumsum(loads).reshape(loads.shape) - loads
        names = "shard", "row", "priority", "pending", "kind", "ends"
        flat = {x: np.concatenate([getattr(plan.held, x) for plan in plans]) for x in names}
        leaves = self.new.table.spec.leaves
        row_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)
        most = max(min(CHUNK_BYTES // max(row_bytes, 1), _CHUNK_ROWS) // loads.size, 1)
        n = min(most, _rounded_up(longest))
        for start in progress(range(0, longest, n), doing, n * loads.size, "rows"):
            nth = start + np.arange(n)
            chunk = {name: np.take(x, firsts + nth, mode="clip") for name, x in flat.items()}
            chunk["shard"] = np.where(nth < loads, chunk["shard"], -1)
            yield chunk | {"age": np.maximum(loads - 1 - nth, -1).astype(np.int32)}

    def _data(self, shard: np.ndarray, row: np.ndarray) -> list[np.ndarray]:
        """The source's rows in the target's dtypes. Each shard is asked only for its own."""
        flat, shards = shard.reshape(len(shard), -1), self.sender.count
        own = flat[:, None] == np.arange(shards)[:, None]  # [member, shard, wanted]
        place = (own * (own.cumsum(-1) - 1)).sum(1)
        width = flat.shape[1] if shards == 1 else _rounded_up(int(place.max()) + 1)
        member, wanted = np.nonzero(flat >= 0)
        asked = np.zeros((len(flat), shards, width), np.int32)
        asked[member, flat[member, wanted], place[member, wanted]] = row[shard >= 0]
        read = _read(self.sender, self.old.table, self.sender.put(asked))
        at = np.arange(len(flat))[:, None], np.maximum(flat, 0), place

        def column(i: int, leaf: Leaf) -> np.ndarray:
            x = self.sender.by_shard(np.asarray(read[i]))[at]
            x = x.reshape(*shard.shape, *x.shape[2:])
            return _cast(x, shard >= 0, self.old.table.spec.leaves[i], leaf)

        return list(map(column, self.positions, self.new.table.spec.leaves))

    def _call(self, op: Callable[..., Core], core: Core, args: Any) -> Core:
        """`op` on each of the target's members, with arguments of the axes `[env, ...]`."""

        def split(x: np.ndarray) -> Array:
            shards = self.receiver.count
            return self.receiver.put(x.reshape(len(x), shards, x.shape[1] // shards, *x.shape[2:]))

        placed = self.receiver.placements(self.new)
        apply = jax.jit(_apply, static_argnums=(0, 1), donate_argnums=2, out_shardings=placed)
        args = jax.tree.map(split, args)
        return apply(self.receiver, op, jax.block_until_ready(core), args)


def _rounded_up(n: int) -> int:
    """To a power of two, so that few shapes are compiled."""
    return 1 << (n - 1).bit_length()


def _cast(x: np.ndarray, real: np.ndarray, old: Leaf, new: Leaf) -> np.ndarray:
    if old.dtype == new.dtype:
        return x
    if is_key(old.dtype) or is_key(new.dtype):
        raise TypeError(
            f"{label('source', old.path)} is {old.dtype}, but the target's {new.dtype}."
        )
    x[~real] = 0
    return typed(x, new.dtype, label("source", old.path))


@functools.partial(jax.jit, static_argnums=0)
def _read(members: Members, table: Table, rows: Array) -> list[Array]:
    def read(own: tuple[Table, Array]) -> list[Array]:
        return [stores.unwrapped(x) for x in jax.tree.leaves(own[0].read(own[1]))]

    return members.each(read, (table, rows))


def _apply(members: Members, op: Callable[..., Core], core: Core, args: Any) -> Core:
    return members.each(lambda own: op(own[0], *own[1]), (core, args))


# What is done to each of the target's cores.


def _begin(core: Core, depth: Array, phase: Array, seen: Array) -> Core:
    """End the target's own episodes, and let its empty lanes start where the source's stood."""
    core, _ = core.admit(seen, jnp.ones(1, bool))
    if not isinstance(core.layout, Lanes):
        return core
    core = core.end_episodes(None, jnp.ones(depth.shape, bool))
    lanes = core.layout
    empty, stride = lanes.ring.held == 0, lanes.view.reach.stride
    # Skipping a period leaves a sign that rows are gone, for a later transfer to see.
    skip = (phase - lanes.ring.head) % stride + jnp.where(depth > 0, stride, 0)
    ring = lanes.ring.advance(jnp.where(empty, skip, 0)).clear(empty)
    episodes = lanes.episodes.replace(elapsed=jnp.where(empty, depth, 0))
    return core.replace(layout=lanes.replace(ring=ring, episodes=episodes))


def _append(core: Core, rows: dict[str, Array], columns: list[Array]) -> Core:
    rows, columns = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), (rows, columns))
    spec, real = core.table.spec, rows["age"] >= 0
    data = spec.unflatten(map(stores.wrapped, columns, (leaf.dtype for leaf in spec.leaves)))
    steps = isinstance(core.layout, Lanes)
    # A window takes the largest of its rows' priorities, so its own is set afterwards.
    own = (rows["priority"] != NOT_GIVEN) & (not steps or core.layout.view.reach.span == 1)
    priority = jnp.where(own, rows["priority"], rows["pending"])
    core, offered = core.admit(priority, real & (priority != NOT_GIVEN))
    if not steps:
        return core.adopt(core.layout.place(data, real.shape, real, offered), offered)
    new = Rows(data, Kept.of(real, real.shape), rows["ends"], rows["kind"])
    return core.adopt(core.layout.append(new), offered)


def _prioritize(core: Core, age: Array, priority: Array) -> Core:
    lanes, stride = core.layout, core.layout.view.reach.stride
    held = (age >= 0) & (age < lanes.ring.held[:, None])
    rows = lanes.row(iota(len(age))[:, None], lanes.ring.head[:, None] - 1 - age)
    slots = jnp.where(held & (rows % stride == 0) & (priority != NOT_GIVEN), rows // stride, -1)
    index = core.index_of(Index(slots, jnp.zeros_like(slots, jnp.uint32)))
    return core.update_priorities(index, priority, None)


def _finish(core: Core, resetting: Array, added: Array, passed: Array) -> Core:
    layout = core.layout
    if core.signature.STORAGE == "transitions":
        layout = layout.replace(view=layout.view.replace(resetting=resetting))
    elif getattr(core.signature, "evict", None) == "reservoir":
        # Items that the source let go were offered too, or later ones would be favoured.
        offers = layout.eviction.offers + passed[0]
        offers = offers.at[0].add((offers[1] < passed[0, 1]).astype(jnp.uint32))
        layout = layout.replace(eviction=layout.eviction.replace(offers=offers))
    return core.replace(layout=layout, added=saturating_add(core.added, added[0]))
