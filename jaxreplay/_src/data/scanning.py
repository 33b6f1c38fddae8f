"""Finds the episodes in the lanes of a buffer, a memory or a checkpoint, a chunk at a time.

A row's *time* counts the rows that its lane took before it, so it stays as the ring turns.
"""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src import state
from jaxreplay._src.checkpoints.reader import Checkpoint
from jaxreplay._src.config import Config
from jaxreplay._src.data.transfer import real_buffer
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.moving.held import FIRST_LAPS
from jaxreplay._src.moving.moves import arrays_of, chunk_rows
from jaxreplay._src.state import OBS_ONLY, ORDINARY, TERMINAL, Members, is_last

_CURSORS = ("storage-head", "storage-held", "storage-laps", "storage-elapsed")
_LOOKAHEAD = 2  # Whether a row ends its episode can depend on so many later rows.


class Span(NamedTuple):
    """The rows that are held of one episode."""

    leaves: list[np.ndarray]  # those that were asked for, with keys as their bits
    kind: np.ndarray
    has_start: bool
    has_end: bool
    age: int  # of its last row


class _Contents(NamedTuple):
    """Reads one pool, which does not change meanwhile."""

    cursors: Mapping[str, np.ndarray]  # each with an element for each lane of each shard
    # From a shard, rows of its table and the positions of leaves, to those leaves, and to those
    # of the arrays "kind" and "depth" that the pool has
    rows: Callable[[int, np.ndarray, tuple[int, ...]], tuple[list[Any], Mapping[str, Any]]]


class Scanner:
    """One pool of `source`, which is a buffer, a memory or a checkpoint's path."""

    def __init__(self, source: Any, pool: str | None) -> None:
        is_path = isinstance(source, str | os.PathLike)
        self._source: Any = Checkpoint.open(source) if is_path else source
        like = self._source.rebuilt(inert=True) if is_path else real_buffer(source, "source")
        self._members, self._pool = Members.of(like), state.config_of(like).position(pool)
        self.config: Config = state.config_of(like).pools[self._pool]
        if self._members.vmapped_axes:
            raise ValueError(
                f"source is a stack of buffers, with the axes {self._members.vmapped_axes}. Pick "
                f"one with jax.tree.map(lambda x: x[i], buffers)."
            )
        if not self.config.tracks_episodes:
            raise TypeError(
                f"episodes needs a transition_buffer, or a sequence_buffer with episode_end. This "
                f"one's {self.config.storage} know of no episodes: read them with contents()."
            )
        self._refills = self._count_refills()

    def spans(self, leaves: tuple[int, ...]) -> Iterator[Span]:
        """Lane by lane, the episodes that had begun when the lane's turn came."""
        for lane in range(self.config.lanes):
            time, stop = -1, None
            while stop is None or time < stop:
                scan = functools.partial(_scan, self.config, lane, time, stop, leaves)
                spans, time, stop = self._at_once(scan)
                yield from spans()

    def _count_refills(self) -> int:
        is_memory = isinstance(self._source, ReplayMemory)
        return access.refills(self._source, self._pool) if is_memory else 0

    def _at_once(self, scan: Callable[[_Contents], Any]) -> Any:
        """A memory is read in a single call, so that no write falls in the middle of an episode."""

        def of_buffer(buffer: Any) -> Any:
            if self._count_refills() != self._refills:
                raise RuntimeError(
                    "a load, a transfer or with_pool has changed the memory under this iterator. "
                    "Call episodes again."
                )
            cursors = arrays_of(lambda read: read(buffer), self._members, self._pool, _CURSORS)
            return scan(_Contents(cursors, functools.partial(self._buffer_rows, buffer)))

        if isinstance(self._source, Checkpoint):
            return scan(self._saved)
        if isinstance(self._source, ReplayMemory):
            return access.read(self._source, of_buffer)
        return of_buffer(self._source)

    def _buffer_rows(self, buffer: Any, shard: int, rows: np.ndarray, leaves: Any) -> Any:
        shards = self.config.shards
        found, marks = state.read_steps(buffer, self._pool, leaves, np.tile(rows, shards))

        def own(x: Any) -> np.ndarray:
            return np.asarray(x)[shard * len(rows) :][: len(rows)]

        return list(map(own, found)), {name: own(x) for name, x in marks.items()}

    @functools.cached_property
    def _saved(self) -> _Contents:
        saved, pool = self._source, self._pool

        def rows(shard: int, rows: np.ndarray, leaves: tuple[int, ...]) -> Any:
            member = (shard,) * len(self._members.axes)
            return saved.rows(pool, rows, member, leaves), saved.marks(pool, rows, member)

        return _Contents({name: saved.array(name, pool) for name in _CURSORS}, rows)


def _scan(
    config: Config,
    lane: int,
    time: int,
    stop: int | None,
    leaves: tuple[int, ...],
    contents: _Contents,
) -> tuple[Callable[[], Iterable[Span]], int, int]:
    """At least one episode from `time` on, if the lane has any, and the `time` and `stop` after.

    An episode starts at `time`, unless that row is gone. None starts at or after `stop`. The
    episodes come from a function, which needs `contents` no more.
    """
    head, held, laps, elapsed = (int(contents.cursors[x].flat[lane]) for x in _CURSORS)
    length, (shard, env) = config.capacity // config.num_envs, divmod(lane, config.num_envs)
    newest = laps * length + head - 1
    first, stop = max(time, newest + 1 - held), newest + 1 if stop is None else stop
    if first >= stop:
        return list, stop, stop

    size = min(max(chunk_rows(config), 2 * _LOOKAHEAD), length)
    chunks, marks, ends = [], [], np.zeros(0, bool)
    for start in range(first, newest + 1, size):
        # Every chunk has one size, so that it compiles once. The newest row serves as padding.
        rows = env * length + np.minimum(start + np.arange(size), newest) % length
        found, own = contents.rows(shard, rows.astype(np.int32), leaves)
        count = min(size, newest + 1 - start)
        chunks.append([x[:count] for x in found])
        marks.append({name: x[:count] for name, x in own.items()})
        joined = {name: np.concatenate([x[name] for x in marks]) for name in own}
        kind = joined.get("kind", np.full(start + count - first, ORDINARY, np.uint8))
        ends = _ends(config, kind, joined.get("depth"), elapsed > 0)
        if start + count <= newest and (ends := ends[:-_LOOKAHEAD]).any():
            break

    stops = np.flatnonzero(ends) + 1
    if first + len(ends) > newest:  # The last episode comes as far as it is held.
        stops = np.union1d(stops, len(ends))
    if "depth" in joined:
        begins = joined["depth"][0] == 0
    else:  # Once rows are gone, the oldest cannot be known to begin an episode.
        begins = first == time or first % (FIRST_LAPS * length) == 0

    def spans() -> Iterator[Span]:
        columns = [np.concatenate(x) for x in zip(*chunks, strict=True)]
        chunks.clear()
        for a, b in zip([0, *stops.tolist()], stops.tolist(), strict=False):
            if first + a < stop:
                has_start = bool((a > 0 or begins) and kind[a] != OBS_ONLY)
                own, age = [x[a:b] for x in columns], newest + 1 - first - b
                yield Span(own, kind[a:b], has_start, bool(ends[b - 1]), age)

    return spans, first + int(stops[-1]), stop


def _ends(config: Config, kind: np.ndarray, depth: np.ndarray | None, runs: bool) -> np.ndarray:
    """For consecutive rows, whether each is its episode's last. `runs` is about the newest row."""
    continues = np.append(np.zeros(len(kind) - 1, bool) if depth is None else depth[1:] > 0, runs)
    if config.storage == "sequences":
        return ~continues
    # An observation that does not end its episode only lends its frame to the stacks after it.
    is_final = (kind == OBS_ONLY) & ~continues
    ends = is_last(kind, config.keep_final_obs) & ((kind != OBS_ONLY) | is_final)
    if config.autoreset == "next_step":  # The dummy step has the observation after a termination.
        ends[:-1] &= ~((kind[:-1] == TERMINAL) & is_final[1:])
    return ends
