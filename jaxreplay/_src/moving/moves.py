"""The one loop that takes rows from a source to a buffer or a memory, a chunk at a time.

Arrays on the host start with an axis of *members*: the buffers of a vmapped stack, or just one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.config import Config
from jaxreplay._src.inputs.spec import Spec, label
from jaxreplay._src.moving import arrangement
from jaxreplay._src.moving.held import Arrays, Extents, Held, from_words, to_words
from jaxreplay._src.progress import progress
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import Change, Members
from jaxreplay._src.xla.dtypes import key_bits
from jaxreplay._src.xla.indexing import NOWHERE
from jaxreplay._src.xla.sums import ceil_div

CHUNK_BYTES = 2**22
CHUNK_ROWS = 2**15  # Beyond it, small rows gain no speed, and their bookkeeping takes memory.
_LONG_READS = 16  # So many shards can each take a whole chunk of a sequential source at once.
# What a move needs of its target's logical state. None of these grows with the capacity.
_COUNTS = (
    *(f"storage-{x}" for x in ("head", "held", "laps", "elapsed", "resetting", "offers", "births")),
    "sampler-seen",
)

Read = Callable[[Callable[[Buffer], Any]], Any]  # `read(op)` is `op(buffer)`


class Priorities(NamedTuple):
    """What a sampler knows of some rows. NaN stands for no priority."""

    own: np.ndarray  # that of the drawable example which the row belongs to
    pending: np.ndarray  # the one that the row was added with
    states: PyTree  # that example's state under `Custom`, or None unless the target `shares_states`


class Source(Protocol):
    """Rows for one pool of a target. `positions` is `[member, lane, time]`, and -1 for no row.

    If it `has_priorities`, it also has a method `priorities(positions)`.
    """

    config: Config  # that its rows were stored under
    has_priorities: bool
    held: list[Held]  # for each member
    # Whether it is read fastest in order, as files are. Each shard then fills one lane at a time.
    is_sequential: bool

    def data(self, positions: np.ndarray) -> PyTree:
        """The rows, in the structure and the dtypes of the target's table."""


class Sink(Protocol):
    """A target that is changed in place."""

    members: Members
    pools: tuple[Config, ...]

    def read(self, op: Callable[[Buffer], Any]) -> Any: ...

    def write(self, change: Change) -> None: ...

    def filling(self, pool: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds all the writes to a pool, to leave it usable if they fail."""

    def counting(self, pool: int, added: int) -> contextlib.AbstractContextManager[None]:
        """Surrounds the writes of one source, by which `added` grows so much."""


class BufferSink:
    """Changes a pure buffer in place, so nobody else may hold its arrays."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer, self.members, self.pools = (
            buffer,
            Members.of(buffer),
            state.config_of(buffer).pools,
        )
        placements = self.members.placements(buffer)
        self._apply = jax.jit(state.apply, donate_argnums=0, out_shardings=placements)

    def read(self, op: Callable[[Buffer], Any]) -> Any:
        return op(self.buffer)

    def write(self, change: Change) -> None:
        # Waiting keeps chunks from piling up. The next one is still read during this one's write.
        change = self.members.spread(change)
        self.buffer = self._apply(jax.block_until_ready(self.buffer), change)

    def filling(self, pool: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def counting(self, pool: int, added: int) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def move(
    sources: Mapping[int, Source],
    sink: Sink,
    doing: str,
    *,
    keep_newest: bool = False,
    may_shrink: bool = False,
) -> None:
    """Append each source to the pool of that position. All are checked before any row moves.

    Rows that do not fit are an error, unless `keep_newest`. If `may_shrink`, a target whose whole
    capacity is too small evicts as it always does.
    """
    moves = [_Move(source, sink, pool) for pool, source in sources.items()]
    for pending in [] if keep_newest else moves:
        pending.check_room(may_shrink)
    for pending in moves:
        with sink.filling(pending.pool):
            pending.run(doing)


def move_in_parts(
    parts: Iterable[Source], pool: int, sink: Sink, doing: str, *, keep_newest: bool
) -> None:
    """`move`, for a source of ended episodes that comes in parts. Each is checked as it comes."""
    with contextlib.ExitStack() as contexts:
        earlier = None
        for part in parts:
            pending = _Move(part, sink, pool, earlier)
            if not keep_newest:
                pending.check_room(may_shrink=False)
            if earlier is None:
                contexts.enter_context(sink.filling(pool))
            pending.run(doing)
            earlier = pending.loads


def arrays_of(read: Read, members: Members, pool: int, names: tuple[str, ...] | None) -> Arrays:
    """Those of a pool's logical arrays that it has, on the host, each `[member, shard, ...]`."""

    def fetched(x: jax.Array) -> np.ndarray:
        whole = x if x.is_fully_addressable else multihost_utils.process_allgather(x, tiled=True)
        count = math.prod(members.vmapped_axes)
        return np.asarray(whole).reshape(count, -1, *x.shape[len(members.axes) :])

    return jax.tree.map(fetched, read(lambda x: _own_arrays(x, members, pool, names)))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _own_arrays(buffer: Buffer, members: Members, pool: int, names: tuple[str, ...] | None) -> Any:
    prefix, arrays = state.config_of(buffer).prefix(pool), state.to_arrays(buffer, members)
    own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
    return {name: key_bits(x) for name, x in own.items() if names is None or name in names}


def shares_states(old: Config, new: Config) -> bool:
    """Whether both samplers are a `Custom`, with states of the same paths, shapes and dtypes."""
    return new.states is not None and new.sampler.option("state") == old.sampler.option("state")


def chunk_rows(config: Config) -> int:
    return max(min(CHUNK_BYTES // max(config.stored.nbytes, 1), CHUNK_ROWS), 1)


class _Chunk(NamedTuple):
    """Some rows of some lanes of each shard."""

    envs: np.ndarray | None  # [member, lanes of a shard]; None for all
    positions: np.ndarray  # [member, lane, time]
    age: np.ndarray  # of each row once all have come, or -1


class _Move:
    """`earlier` is the `loads` of the last move, if this one continues it."""

    def __init__(
        self, source: Source, sink: Sink, pool: int, earlier: np.ndarray | None = None
    ) -> None:
        self.source, self.sink, self.pool, self.new = source, sink, pool, sink.pools[pool]
        counts = self._counts()
        used = counts["storage-held"].reshape(len(source.held), -1)
        has_dropped = any(held.offers > len(held.kind) for held in source.held)
        if self.new.evict == "reservoir" and has_dropped and used.any():
            raise ValueError(
                "the source is a reservoir that has let items go, and the target is one that holds "
                "some, so together they would be no uniform sample. Transfer into an empty "
                "reservoir, and offer it the other items afterwards."
            )
        earlier = np.zeros(used.shape, int) if earlier is None else earlier
        if self.new.storage == "items":
            storage = {name.removeprefix("storage-"): x for name, x in counts.items()}
            turns = state.turns_taken(storage, self.new.capacity, self.new.shards).sum(1)
            self.plans = [
                arrangement.of_items(held, self.new.shards, turn)
                for held, turn in zip(source.held, turns, strict=True)
            ]
        else:
            self.plans = [
                arrangement.of_steps(held, source.config, self.new, *own)
                for held, *own in zip(source.held, used, earlier, strict=True)
            ]
        self.lanes = Extents(*map(np.stack, zip(*(x.lanes for x in self.plans), strict=True)))
        self.loads = earlier + self.lanes.held  # [member, lane]
        self.keeps_priorities = source.has_priorities and self.new.has_priorities
        self.keeps_states = self.keeps_priorities and shares_states(source.config, self.new)
        # Such examples become drawable later than their first rows, with priorities of their own.
        self.is_delayed = self.new.storage != "items" and (
            self.new.reach.span > 1 or self.keeps_states
        )

    def check_room(self, may_shrink: bool) -> None:
        for loads in self.loads:
            arrangement.check_room(loads, self.new, may_shrink)

    def run(self, doing: str) -> None:
        with self.sink.counting(self.pool, self.source.held[0].added):
            self._begin()
            self._append(doing)
        if self.keeps_priorities and self.is_delayed:
            for envs, positions, age in self._chunks("Setting priorities"):
                own, _, states = self._priorities(positions)
                self._write(state.assign_priorities(self.pool, *_by_time((age, own, states)), envs))
        if self.new.evict == "reservoir":
            self._count_offers()

    def _begin(self) -> None:
        """End the target's own episodes, and let its empty lanes start where the source's stood."""
        counts, wanted = self._counts(), {}
        running = (counts.get(f"storage-{x}", 0) for x in ("elapsed", "resetting"))
        if self.new.tracks_episodes and any(map(np.any, running)):
            self._write(state.end_all_episodes(self.pool, np.ones(len(self.plans), bool)))
            counts = self._counts()
        if self.new.has_priorities:
            seen = [[held.seen] for held in self.source.held]
            wanted["sampler-seen"] = np.maximum(counts["sampler-seen"], seen)
        if self.new.storage != "items":
            head, stride = counts["storage-head"], self.new.reach.stride
            _, missing, phase, resetting = (x.reshape(head.shape) for x in self.lanes)
            empty = counts["storage-held"] == 0
            # Advancing the head shows a later transfer that earlier rows were overwritten.
            head = head + empty * ((phase - head) % stride + (missing > 0) * stride)
            turns, wanted["storage-head"] = np.divmod(head, self.new.capacity // self.new.num_envs)
            wanted["storage-laps"] = counts["storage-laps"] + turns
            wanted["storage-elapsed"] = empty * missing
            if "storage-resetting" in counts:
                wanted["storage-resetting"] = resetting
        self._amend(counts, wanted)

    def _append(self, doing: str) -> None:
        # `added` follows the rows as they come, and ends as much larger as the source says.
        loads = self._by_shard(self.lanes.held)
        due = self._spread([held.added for held in self.source.held]).clip(max=2**31 - 1)
        for envs, positions, _ in self._chunks(doing):
            kind, ends = np.zeros(positions.shape, np.uint8), np.zeros(positions.shape, bool)
            for i, (plan, at) in enumerate(zip(self.plans, positions, strict=True)):
                if len(plan.kind):
                    kind[i], ends[i] = plan.kind[at], plan.ends[at]
            priority = states = None
            if self.keeps_priorities:
                own, priority, states = self._priorities(positions)
                if self.is_delayed:
                    states = None
                elif states is None:
                    priority = np.where(np.isnan(own), priority, own)
            loads -= (arrived := self._by_shard(positions >= 0))
            due -= (added := np.where(loads > 0, np.minimum(arrived, due), due))
            data = self.source.data(self._of_this_process(positions))
            chunk = _by_time((data, positions >= 0, kind, ends, priority, states))
            self._write(state.append_rows(self.pool, *chunk, added[:, None].astype(np.int32), envs))

    def _count_offers(self) -> None:
        """Count the items that the source let go, or the reservoir would favour later ones."""
        counts, offers = self._counts(), [held.offers for held in self.source.held]
        gone = self._spread((offers - self.lanes.held.sum(1)).clip(0))
        self._amend(
            counts, {"storage-offers": to_words(from_words(counts["storage-offers"]) + gone)}
        )

    def _chunks(self, doing: str) -> Iterator[_Chunk]:
        """At least one chunk. All have one shape, so that they share a compiled program."""
        members, shards, each = len(self.plans), self.new.shards, self.new.num_envs
        loads = self.lanes.held.reshape(members, shards, each)
        most, longest = chunk_rows(self.new), rounded_up(int(loads.max()))
        if self.source.is_sequential:  # Short reads from many places would outrun a file's cache.
            most *= min(shards, _LONG_READS)
        most //= members * shards
        time = max(min(most if self.source.is_sequential else most // each, longest), 1)
        time = ceil_div(longest, ceil_div(longest, time))  # so that the last is not mostly padding
        width = min(max(most // time, 1), each) if self.source.is_sequential else each
        starts = [
            (env, first)
            for env in range(0, each, width)
            for first in range(0, loads[..., env : env + width].max(), time)
        ]
        for env, first in progress(
            starts or [(0, 0)], doing, members * shards * width * time, "rows"
        ):
            envs = env + np.arange(width, dtype=np.int32)
            lanes = (each * np.arange(shards)[:, None] + envs.clip(max=each - 1)).ravel()
            nth = first + np.arange(time, dtype=np.int32)
            age = np.maximum(self.lanes.held[:, lanes, None] - 1 - nth, -1)
            age[:, np.tile(envs >= each, shards)] = -1
            positions = np.where(age >= 0, [x.positions(lanes, nth) for x in self.plans], -1)
            envs = np.tile(np.where(envs < each, envs, NOWHERE), (members, 1))
            yield _Chunk(envs if width < each else None, positions, age)

    def _of_this_process(self, positions: np.ndarray) -> np.ndarray:
        """`positions`, without those of the shards whose rows other processes read."""
        members = self.sink.members
        if members.sharding is None or members.sharding.is_fully_addressable:
            return positions
        is_own = np.zeros(members.axes, bool)
        for part in members.sharding.addressable_devices_indices_map(members.axes).values():
            is_own[part] = True
        is_own = is_own.reshape(len(positions), -1).repeat(positions.shape[1] // self.new.shards, 1)
        return np.where(is_own[..., None], positions, -1)

    def _priorities(self, positions: np.ndarray) -> Priorities:
        return self.source.priorities(positions)  # type: ignore[attr-defined]

    def _by_shard(self, counts: np.ndarray) -> np.ndarray:
        """The `[member, shard]` sums of `[member, lane, ...]` counts."""
        return counts.reshape(len(counts), self.new.shards, -1).sum(2)

    def _spread(self, totals: Any) -> np.ndarray:
        """Each member's total, divided among its shards."""
        shards = self.new.shards
        return (np.asarray(totals)[:, None] + np.arange(shards)[::-1]) // shards

    def _counts(self) -> Arrays:
        return arrays_of(self.sink.read, self.sink.members, self.pool, _COUNTS)

    def _amend(self, counts: Arrays, wanted: Arrays) -> None:
        if any((x != counts[name]).any() for name, x in wanted.items()):
            typed = {name: x.astype(counts[name].dtype) for name, x in wanted.items()}
            self._write(state.amend_arrays(self.pool, typed))

    def _write(self, change: Change) -> None:
        axes = self.sink.members.vmapped_axes
        self.sink.write(jax.tree.map(lambda x: x.reshape(axes + x.shape[1:]), change))


def _by_time(tree: PyTree) -> PyTree:
    """From the axes `[member, lane, time]` to `[member, time, lane]`."""
    return jax.tree.map(lambda x: x.swapaxes(1, 2), tree)


def rounded_up(n: int) -> int:
    """To a power of two, so that few shapes are compiled."""
    return 1 << max(n - 1, 0).bit_length()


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
        raise ValueError(f"the target has no place for {', '.join(left)}. Add it to its template.")
    return positions
