"""Decides in which lane of a target, and in what order, the rows of a source go.

Lanes go on as they are if the number of environments stays. Otherwise, whole episodes are dealt
out. An episode is *headless* if its first steps were overwritten: what is left of it must not pass
for a beginning, or stacks would be padded where there were frames.
"""

import heapq
from typing import NamedTuple

import numpy as np

from jaxreplay._src.buffers.rows import OBS_ONLY, TERMINAL, Cursors, Settings, is_last
from jaxreplay._src.inputs.arguments import warn


class Held(NamedTuple):
    """The bookkeeping of a source's rows: lane after lane, and in each from the oldest.

    A row's *position* is its place in these arrays, whose meanings are those of `rows.Marks`.
    Items are one lane.
    """

    cursors: Cursors
    kind: np.ndarray
    flagged: np.ndarray
    continues: np.ndarray


class Runs(NamedTuple):
    """Stretches of the source's positions, in the order in which the target's lanes take them."""

    first: np.ndarray
    length: np.ndarray
    stride: int = 1


class Arrangement:
    """`cursors` says how many rows each of the target's lanes gets, and where the first stands.

    `kind` and `ends` are by position: each row's kind in the target, and if it ends an episode.
    """

    def __init__(self, runs: Runs, cursors: Cursors, kind: np.ndarray, ends: np.ndarray) -> None:
        self.cursors, self.kind, self.ends = cursors, kind, ends
        self._runs, self._stops = runs, np.cumsum(runs.length)

    def positions(self, nth: np.ndarray) -> np.ndarray:
        """`[lane, nth]`: the position of each lane's `nth` rows, or -1 if it gets fewer."""
        loads, (first, length, stride) = self.cursors.held[:, None], self._runs
        wanted = nth < loads
        number = (np.cumsum(loads)[:, None] - loads + nth)[wanted]  # counted through all lanes
        run = np.searchsorted(self._stops, number, "right")
        positions = np.full(wanted.shape, -1)
        positions[wanted] = first[run] + (number - self._stops[run] + length[run]) * stride
        return positions


def of_items(held: Held, shards: int) -> Arrangement:
    """The target's shards take turns, and the last gets the newest item."""
    first = (len(held.kind) + np.arange(shards)) % shards
    length, zeros = -((first - len(held.kind)) // shards), np.zeros(shards, np.int32)
    cursors = Cursors(length.astype(np.int32), zeros, zeros, zeros != 0)
    return Arrangement(Runs(first, length, shards), cursors, held.kind, held.flagged)


def of_steps(held: Held, old: Settings, new: Settings, used: np.ndarray) -> Arrangement:
    """`used` counts the rows that each of the target's lanes already holds."""
    (counts, depth, phase, resetting), lanes = held.cursors, len(used)
    if not new.tracks_episodes and (lanes < len(counts) or used.any()):
        raise ValueError(
            "the target would have to join steps that do not belong together in one environment, "
            "and could not keep its windows apart. Build it with episode_end=..., or make it "
            f"empty and with num_envs of at least {len(counts)}."
        )
    is_transitions = new.storage == "transitions"
    lanes_stay = lanes == len(counts) or not new.tracks_episodes
    goes_on = lanes_stay & (~resetting | (new.autoreset == "next_step"))  # its running episode
    kind, ends, unwanted = _marks(held, old, new, goes_on)
    # Only a source with the same periods knows where in one a headless episode stands.
    if not is_transitions and new.reach.cut and (not old.reach.cut or old.period % new.period):
        depth = np.where(depth > 0, new.period, 0)

    # From here on, arrays have an element for each episode.
    stops = np.cumsum(counts)
    first = np.union1d((stops - counts)[counts > 0], np.flatnonzero(ends[:-1]) + 1)
    length = np.diff(first, append=len(kind))
    first, length = first[~unwanted[first]], length[~unwanted[first]]
    lane = np.searchsorted(stops, first, "right")
    missing = np.where(first == (stops - counts)[lane], depth[lane], 0)  # rows before the first
    room = new.capacity // new.num_envs
    if not lanes_stay:
        by_age = np.argsort(first + length - stops[lane], kind="stable")
        lane = _dealt(length, by_age, used, room)
        order = by_age[np.argsort(lane[by_age], kind="stable")]
        first, length, lane, missing = (x[order] for x in (first, length, lane, missing))
    _check_room(length, lane, lanes, room, lanes_stay)

    # An empty lane can be told what its first episode lacks. Elsewhere the rows must show it.
    start = Cursors(*(np.zeros(lanes, x) for x in (np.int32, np.int32, np.int32, bool)))
    told = (np.diff(lane, prepend=-1) != 0) & (used[lane] == 0)
    start.missing[lane[told]], missing[told] = missing[told], 0
    if is_transitions:  # The first rows of a headless episode only lend their frames to stacks.
        headless = (missing > 0) | (kind[first] == OBS_ONLY)
        for nth in range(new.reach.past):
            kind[first[headless & (nth < length)] + nth] = OBS_ONLY
    elif new.reach.cut:  # A headless episode begins where one of its windows does.
        skipped = np.minimum(-missing % new.period, length)
        first, length = first + skipped, length - skipped

    start.held[:] = np.bincount(lane, length, lanes)
    if lanes_stay:
        own = slice(len(counts))
        start.resetting[own] = resetting & goes_on
        start.missing[own] = np.where(goes_on | (counts > 0), depth, 0)
        start.phase[own] = phase if old.reach.stride == new.reach.stride else 0
    return Arrangement(Runs(first, length), start, kind, ends)


def _marks(
    held: Held, old: Settings, new: Settings, goes_on: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: its kind in the target, whether it ends an episode, and whether it is left out.

    What is left out is the observation after a termination, if the target keeps none.
    """
    kind, filled = held.kind.copy(), held.cursors.held > 0
    newest = np.cumsum(held.cursors.held)[filled] - 1
    is_final = np.zeros(len(kind), bool)
    if new.storage == "transitions":
        ends = is_last(kind, new.keep_final_obs) & ~((kind == OBS_ONLY) & held.continues)
        if had_finals := _has_finals(old):
            is_final[1:] = (kind[1:] == OBS_ONLY) & (kind[:-1] == TERMINAL)
            is_final[newest[:-1] + 1] = False
        if new.keep_final_obs and not old.keep_final_obs:
            lacks_final = (kind == TERMINAL) & ~np.roll(is_final, -1)
            lacks_final[newest[(had_finals & held.cursors.resetting & goes_on)[filled]]] = False
            if lacking := np.count_nonzero(lacks_final):
                raise ValueError(
                    f"the target has keep_final_obs=True, but the source did not keep the "
                    f"observation after {lacking:,} of its terminations. Build the target without "
                    f"that option."
                )
    else:
        ends = held.flagged | (old.tracks_episodes & ~held.continues)
    cut_short = newest[~goes_on[filled] & ~ends[newest]]
    ends[cut_short], kind[cut_short] = True, OBS_ONLY
    return kind, ends, is_final & (not _has_finals(new))


def _has_finals(settings: Settings) -> bool:
    """Whether the observation after a termination gets a row."""
    return settings.keep_final_obs or settings.autoreset == "next_step"


def _dealt(lengths: np.ndarray, by_age: np.ndarray, used: np.ndarray, room: int) -> np.ndarray:
    """A lane for each episode. The newest go first, so that only the oldest can overflow."""

    def deal(episodes: np.ndarray) -> np.ndarray:
        lane, heap = np.zeros(len(lengths), int), [(0, n, i) for i, n in enumerate(used.tolist())]
        heapq.heapify(heap)
        for episode, length in zip(episodes.tolist(), lengths[episodes].tolist(), strict=True):
            load, earlier, lane[episode] = heap[0]
            heapq.heapreplace(heap, (load + length, earlier, heap[0][2]))
        return lane

    def fits(lane: np.ndarray) -> bool:
        return bool((np.bincount(lane, lengths) <= room).all())

    lane = deal(by_age[::-1])
    if fits(lane) or lengths.sum() > room * len(used):
        return lane
    tighter = deal(np.argsort(-lengths))
    return tighter if fits(tighter) else lane


def _check_room(
    lengths: np.ndarray, lane: np.ndarray, lanes: int, room: int, lanes_stay: bool
) -> None:
    """A smaller target keeps the newest. One that is large enough should not lose any silently."""
    loads = np.bincount(lane, lengths, lanes).astype(int)
    if loads.max() <= room or loads.sum() > room * lanes:
        return
    repair = f"A capacity of {loads.max() * lanes} holds everything."
    if lengths.max() > room and not lanes_stay:
        raise ValueError(
            f"an episode of {lengths.max():,} rows does not fit the {room:,} rows that each of the "
            f"target's {lanes} environments has. {repair}"
        )
    warn(
        f"the rows do not divide evenly among the target's {lanes} environments, so the "
        f"{np.maximum(loads - room, 0).sum():,} oldest are left behind. {repair}"
    )
