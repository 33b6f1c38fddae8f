"""The one loop that takes rows from a source to a buffer or a memory, a chunk at a time.

Arrays on the host start with an axis of *members*: the buffers of a vmapped stack, or just one.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Protocol

import jax
import numpy as np

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Change, Members, Priorities, Settings, Totals
from jaxreplay._src.data import arrangement
from jaxreplay._src.data.arrangement import Arrangement, Held
from jaxreplay._src.inputs.spec import Spec, label
from jaxreplay._src.memory.memory import ReplayMemory, owner_of
from jaxreplay._src.progress import progress
from jaxreplay._src.records import PyTree

CHUNK_BYTES = 2**22
CHUNK_ROWS = 2**15  # Beyond it, small rows gain no speed, and their bookkeeping takes memory.


class Source(Protocol):
    """Rows for one pool of a target. `positions` is `[member, lane, time]`, and -1 for no row."""

    settings: Settings
    totals: Totals
    held: list[Held]  # for each member

    def data(self, positions: np.ndarray) -> PyTree:
        """The rows, in the structure and the dtypes of the target's table."""

    def priorities(self, positions: np.ndarray) -> Priorities:
        """Asked only if `settings.has_priorities`."""


class BufferSink:
    """Changes a pure buffer in place, so nobody else may hold its arrays."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.members, self.pools = buffer, Members.of(buffer), rows.settings(buffer)
        placements = self.members.placements(buffer)
        self._apply = jax.jit(rows.apply, donate_argnums=0, out_shardings=placements)

    def cursors(self, pool: int) -> rows.Cursors:
        return rows.read_cursors(self.buffer, pool)

    def write(self, change: Change) -> None:
        # Waiting keeps chunks from piling up. The next one is still read during this one's write.
        self.buffer = self._apply(jax.block_until_ready(self.buffer), self.members.spread(change))

    def filling(self, pool: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class MemorySink:
    """The caller holds the memory's turn."""

    def __init__(self, memory: ReplayMemory) -> None:
        self._memory, self._owner = memory, owner_of(memory)
        self.members, self.pools = Members.of(self._owner.like), rows.settings(self._owner.like)

    def cursors(self, pool: int) -> rows.Cursors:
        return self._owner.read(lambda buffer: rows.read_cursors(buffer, pool))

    def write(self, change: Change) -> None:
        def write() -> None:
            self._owner.write(change)
            self._owner.count_added()

        self._owner.run(write, reports_failures=False)

    @contextlib.contextmanager
    def filling(self, pool: int) -> Iterator[None]:
        """If the rows stop coming, end the episodes that they began, and say what has arrived."""
        before, names = self._memory.added, rows.pool_names(self._owner.like)
        self._owner.refills[pool] += 1
        try:
            yield
        except BaseException as error:
            if self.pools[pool].tracks_episodes:
                self._memory.end_episodes(pool=names[pool] if names else None)
            error.add_note(
                f"The memory is usable. It has taken the first {self._memory.added - before:,} "
                f"rows after what it held, and its episodes have been ended."
            )
            raise


Sink = BufferSink | MemorySink


def move(sources: Mapping[int, Source], sink: Sink, doing: str) -> None:
    """Append each source to the pool of that position. All are checked before any row moves."""
    for pending in [_Move(source, sink, pool) for pool, source in sources.items()]:
        with sink.filling(pending.pool):
            pending.run(doing)


class _Move:
    def __init__(self, source: Source, sink: Sink, pool: int) -> None:
        self.source, self.sink, self.pool, self.new = source, sink, pool, sink.pools[pool]
        used = np.asarray(sink.cursors(pool).held).reshape(len(source.held), -1)
        self.plans: list[Arrangement] = [
            arrangement.of_items(held, self.new.shards)
            if self.new.storage == "items"
            else arrangement.of_steps(held, source.settings, self.new, own)
            for held, own in zip(source.held, used, strict=True)
        ]
        self.start = rows.Cursors(
            *map(np.stack, zip(*(x.cursors for x in self.plans), strict=True))
        )
        self.keeps_priorities = source.settings.has_priorities and self.new.has_priorities
        self.keeps_states = (
            self.new.states is not None and self.new.states == source.settings.states
        )

    def run(self, doing: str) -> None:
        new, start = self.new, self.start
        seen = self.source.totals.seen.max(1, keepdims=True).repeat(new.shards, 1)
        self._write(rows.begin_move(self.pool, start, seen))
        for positions, _ in self._chunks(doing):
            kind, ends = np.zeros(positions.shape, np.uint8), np.zeros(positions.shape, bool)
            for i, (plan, at) in enumerate(zip(self.plans, positions, strict=True)):
                if len(plan.kind):
                    kind[i], ends[i] = plan.kind[at], plan.ends[at]
            given = self._priorities(positions) if self.keeps_priorities else None
            chunk = _by_time((self.source.data(positions), positions >= 0, kind, ends, given))
            self._write(rows.append_rows(self.pool, *chunk))
        # These examples became drawable later than their first rows, with priorities of their own.
        is_delayed = new.storage != "items" and (new.reach.span > 1 or self.keeps_states)
        if self.keeps_priorities and is_delayed:
            for positions, age in self._chunks("Setting priorities"):
                chunk = _by_time((age, self._priorities(positions)))
                self._write(rows.assign_priorities(self.pool, *chunk))
        self._write(rows.finish_move(self.pool, start.resetting, self._other_totals()))

    def _chunks(self, doing: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows of each lane at a time: their positions, and their ages in the end, or -1."""
        loads = self.start.held[..., None]
        most = min(CHUNK_BYTES // max(self.new.stored.nbytes, 1), CHUNK_ROWS) // loads.size
        n = max(min(most, rounded_up(int(loads.max()))), 1)
        for first in progress(range(0, loads.max(), n), doing, n * loads.size, "rows"):
            nth = first + np.arange(n, dtype=np.int32)
            yield np.stack([x.positions(nth) for x in self.plans]), np.maximum(loads - 1 - nth, -1)

    def _priorities(self, positions: np.ndarray) -> Priorities:
        given = self.source.priorities(positions)
        return given if self.keeps_states else given._replace(states=None)

    def _other_totals(self) -> Totals:
        """What `added` and a reservoir's offers lack after the appends, spread over the shards."""
        totals, shards = self.source.totals, self.new.shards

        def spread(total: np.ndarray) -> np.ndarray:
            return (total[:, None] + np.arange(shards)) // shards

        appended = self.start.held.reshape(len(self.plans), shards, -1).sum(2)
        added = spread(totals.added.sum(1, dtype=np.int64)).clip(max=2**31 - 1) - appended
        offers = (totals.offers.astype(np.int64) @ [2**32, 1]).sum(1) - appended.sum(1)
        words = np.stack(np.divmod(spread(offers.clip(0)), 2**32), -1)
        return Totals(added.astype(np.int32), None, words.astype(np.uint32))

    def _write(self, change: Change) -> None:
        axes = self.sink.members.vmapped_axes
        self.sink.write(jax.tree.map(lambda x: x.reshape(axes + x.shape[1:]), change))


def _by_time(tree: PyTree) -> PyTree:
    """From the axes `[member, lane, time]` to `[member, time, lane]`."""
    return jax.tree.map(lambda x: x.swapaxes(1, 2), tree)


def rounded_up(n: int) -> int:
    """To a power of two, so that few shapes are compiled."""
    return 1 << (n - 1).bit_length()


def matched(old: Spec, new: Spec) -> list[int]:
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
