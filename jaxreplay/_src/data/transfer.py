"""Moves what one buffer or memory holds into another."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Members, Priorities, Settings
from jaxreplay._src.data.arrangement import Held
from jaxreplay._src.data.moves import BufferSink, MemorySink, matched, move, rounded_up
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.inputs.spec import label
from jaxreplay._src.memory.memory import ReplayMemory, owner_of
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import is_key

T = TypeVar("T", bound=Buffer | ReplayMemory)


def transfer(source: Buffer | ReplayMemory, target: T, *, pool: str | None = None) -> T:
    """`target`, given what `source` holds, oldest first and with its priorities.

    Capacity, sampler, eviction, `n_step`, stacks, window, `num_envs` and the number of shards may
    differ. Leaves are matched by path, and pools by name. A smaller target evicts as it always
    does. If `num_envs` differs, running episodes are ended, and whole episodes are dealt out.

    Call it outside `jit`. Both arguments stay usable. Indices of `source` mean nothing afterwards.

    Args:
        source: A buffer, or a `ReplayMemory` under any store.
        target: Likewise. A memory is changed and returned.
        pool: If the target is a mixture and the source is not, the pool that gets the rows.

    Example:
        >>> small = jaxreplay.item_buffer(0, 2).add(jnp.array([1, 2, 3]))
        >>> large = jaxreplay.transfer(small, jaxreplay.item_buffer(0, 100))
        >>> large.add(4).peek(3).data.tolist()
        [2, 3, 4]
    """
    old, new = _checked(source, "source"), _checked(target, "target")
    if source is target and isinstance(source, ReplayMemory):
        raise ValueError("source and target are the same memory. Transfer its snapshot() instead.")
    pools = _target_pools(old, new, pool)
    memories = [x for x in (source, target) if isinstance(x, ReplayMemory)]
    with contextlib.ExitStack() as locks:
        for memory in sorted(memories, key=id):  # One order for all, so that no two calls deadlock.
            locks.enter_context(owner_of(memory).turn())
        read = owner_of(source).read if isinstance(source, ReplayMemory) else lambda op: op(source)
        settings = rows.settings(new)
        sources = {to: _Stored(read, old, i, settings[to]) for i, to in enumerate(pools)}
        if isinstance(target, ReplayMemory):
            move(sources, MemorySink(target), "Transferring")
            return target
        sink = BufferSink(jax.tree.map(jnp.copy, target))
        move(sources, sink, "Transferring")
        return sink.buffer  # type: ignore[return-value]


def _checked(buffer: Any, name: str) -> Buffer:
    """The buffer, or a memory's abstract one."""
    if isinstance(buffer, ReplayMemory):
        return owner_of(buffer).like
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{name} must be a buffer or a ReplayMemory, got {type(buffer).__name__}.")
    leaves = jax.tree.leaves(buffer)
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
        raise TypeError(f"{name} must have real contents. Call transfer outside jit and vmap.")
    if not all(getattr(x, "is_fully_addressable", True) for x in leaves):
        raise ValueError(
            f"{name} is spread over several processes. Save the source, and load and transfer "
            f"it in a program of one process."
        )
    return buffer


def _target_pools(source: Buffer, target: Buffer, pool: str | None) -> list[int]:
    """For each of the source's pools, the position of the target's."""
    old_axes, new_axes = (Members.of(x).vmapped_axes for x in (source, target))
    if old_axes != new_axes:
        raise ValueError(
            f"the source has the vmapped axes {old_axes}, but the target has {new_axes}. Pick one "
            f"member with jax.tree.map(lambda x: x[i], buffers)."
        )
    old, new = rows.pool_names(source), rows.pool_names(target)
    if old and pool is not None:
        raise TypeError("the source is a mixture, whose pools go by their names. Leave out pool=.")
    if bool(old) != bool(new) and pool is None:
        raise TypeError(
            "only one of source and target is a mixture. Name a target's pool with pool=, and "
            "take a source's with mixture.pools[name]."
        )
    if lacking := [name for name in old if name not in new]:
        raise ValueError(f"the target has no pool {lacking[0]!r}, only {list(new)}.")
    return [rows.position(target, name) for name in old or [pool]]


class _Stored:
    """One pool as a `Source`. `read(op)` is `op(buffer)`, and `like` is shaped as that buffer."""

    def __init__(self, read: Callable[..., Any], like: Buffer, pool: int, new: Settings) -> None:
        self._read, self._pool, self._axes = read, pool, Members.of(like).vmapped_axes
        self.settings = old = rows.settings(like)[pool]
        if old.storage != new.storage:
            raise TypeError(
                f"the source holds {old.storage}, but the target holds {new.storage}. To keep "
                f"examples as items, add the batches that `epoch` and `get` give."
            )
        self._spec, self._leaves = new.stored, matched(old.stored, new.stored)
        # These leaves end an episode only in the target.
        flags = {self._leaves[i] for i in new.end_leaves or ()} - {*(old.end_leaves or ())}
        self.totals = self._ask(rows.read_totals)
        cursors = self._ask(rows.read_cursors)
        marks = self._ask(rows.read_marks, tuple(sorted(flags)))
        self.held: list[Held] = []
        # By member and position: the shard, the row of its table, and the row where the example
        # starts that the row belongs to.
        self._places: list[tuple[np.ndarray, ...]] = []
        for member in range(math.prod(self._axes)):
            self._add_member(*jax.tree.map(lambda x, i=member: x[i], (cursors, marks)))

    def _add_member(self, cursors: rows.Cursors, marks: rows.Marks) -> None:
        old = self.settings
        is_held = np.arange(len(marks.row), dtype=np.int32) < cursors.held[:, None]
        shard = (np.arange(old.lanes) // old.num_envs).astype(np.uint16).repeat(cursors.held)
        marks = rows.Marks(*(x.T[is_held] for x in marks))
        if old.storage == "items" and old.shards > 1:
            # Shards have no common clock, so items of the same age take turns.
            age = np.cumsum(cursors.held)[shard] - np.arange(len(shard))
            order = np.lexsort((shard, -age))
            shard, marks = shard[order], rows.Marks(*(x[order] for x in marks))
        start = marks.row
        if old.reach.span > 1 and old.has_priorities:  # A row belongs to the latest window over it.
            at = np.arange(len(start), dtype=np.int32)
            latest = np.maximum.accumulate(np.where(marks.starts, at, -old.reach.span))
            start = start[np.where(at - latest < old.reach.span, latest, at)]
        self.held.append(Held(cursors, marks.kind, marks.flagged, marks.continues))
        self._places.append((shard, marks.row, start))

    def data(self, positions: np.ndarray) -> PyTree:
        found = jax.tree.leaves(self._at(positions, lambda b, i, row, _: rows.read_data(b, i, row)))
        leaves = []
        for i, new in zip(self._leaves, self._spec.leaves, strict=True):
            x, name = found[i], label("source", new.path)
            if x.dtype != new.dtype:
                if is_key(x.dtype) or is_key(new.dtype):
                    raise TypeError(f"{name} is {x.dtype}, but the target's {new.dtype}.")
                x[positions < 0] = 0
                x = typed(x, new.dtype, name)
            leaves.append(x)
        return self._spec.unflatten(leaves)

    def priorities(self, positions: np.ndarray) -> Priorities:
        return self._at(positions, rows.read_priorities)

    def _at(self, positions: np.ndarray, op: Callable[..., Any]) -> Any:
        """`op(buffer, pool, rows, starts)` for these positions. Each shard gets only its own."""
        flat, shards = positions.reshape(len(positions), -1), self.settings.shards
        member, nth = np.nonzero(flat >= 0)
        found = [[x[at[at >= 0]] for x in own] for at, own in zip(flat, self._places, strict=True)]
        shard, *wanted = map(np.concatenate, zip(*found, strict=True))
        place = np.broadcast_to(np.arange(flat.shape[1]), flat.shape).copy()  # in what is asked
        width = flat.shape[1]
        if shards > 1:
            owns = np.zeros((*flat.shape, shards), bool)
            owns[member, nth, shard] = True
            earlier = owns.cumsum(1)[member, nth, shard] - 1
            width = rounded_up(int(earlier.max(initial=0)) + 1)
            place[flat < 0], place[member, nth] = 0, shard.astype(int) * width + earlier
        asked = np.zeros((2, len(flat), shards * width), np.int32)
        asked[:, member, place[member, nth]] = wanted
        answer = self._ask(op, *asked.reshape(2, *self._axes, -1))
        at = np.arange(len(flat))[:, None], place
        return jax.tree.map(lambda x: x[at].reshape(positions.shape + x.shape[2:]), answer)

    def _ask(self, op: Callable[..., Any], *args: Any) -> Any:
        """`op(buffer, pool, *args)` on the host, with the vmapped axes merged into one."""

        def fetched(x: jax.Array) -> Any:
            shape = (math.prod(self._axes), *x.shape[len(self._axes) :])
            if not is_key(x.dtype):
                return np.asarray(x).reshape(shape)
            words: Any = np.asarray(jax.random.key_data(x))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x)).reshape(shape)

        return jax.tree.map(fetched, self._read(lambda buffer: op(buffer, self._pool, *args)))
