"""Decides in which lane of a target, and in what order, the rows of a source go.

Lanes go on as they are if the number of environments stays. Otherwise, whole episodes are dealt
out. An episode is *headless* if its first steps were overwritten: what is left of it must not pass
for a beginning, or stacks would be padded where there were frames.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.moving.held import Extents, Held
from jaxreplay._src.state import OBS_ONLY, TERMINAL, is_last
from jaxreplay._src.xla.sums import ceil_div


class Runs(NamedTuple):
    """Stretches of the source's positions, in the order in which the target's lanes take them."""

    first: np.ndarray
    length: np.ndarray
    stride: int = 1


class Arrangement:
    """`lanes` says how many rows each of the target's lanes gets, and where the first stands.

    `kind` and `ends` are by position: each row's kind in the target, and if it ends an episode.
    """

    def __init__(self, runs: Runs, lanes: Extents, kind: np.ndarray, ends: np.ndarray) -> None:
        self._runs, self.lanes, self.kind, self.ends = runs, lanes, kind, ends
        self._stops, self._firsts = np.cumsum(runs.length), np.cumsum(lanes.held) - lanes.held

    def positions(self, lanes: np.ndarray, nth: np.ndarray) -> np.ndarray:
        """`[lanes, nth]`: the position of each lane's `nth` rows, or -1 if it gets fewer."""
        first, length, stride = self._runs
        wanted = nth < self.lanes.held[lanes, None]
        number = (self._firsts[lanes, None] + nth)[wanted]  # counted through all lanes
        run = np.searchsorted(self._stops, number, "right")
        positions = np.full(wanted.shape, -1)
        positions[wanted] = first[run] + (number - self._stops[run] + length[run]) * stride
        return positions


def of_items(held: Held, shards: int, turn: int) -> Arrangement:
    """The target's shards take turns, beginning with `turn`."""
    first = (np.arange(shards) - turn) % shards
    length = ceil_div(len(held.kind) - first, shards)
    return Arrangement(Runs(first, length, shards), Extents.of(length), held.kind, held.flagged)


def of_steps(
    held: Held, old: Config, new: Config, used: np.ndarray, earlier: np.ndarray
) -> Arrangement:
    """`used` counts the rows in each of the target's lanes, and `earlier` those that must stay."""
    (counts, depth, phase, resetting), lanes = held.lanes, len(used)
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
    is_dealt = np.full(len(first), not lanes_stay)
    is_free = np.ones(lanes, bool)  # whether a lane may be dealt episodes
    if lanes_stay and new.tracks_episodes and _leaves_a_shard_empty(lane, used, new.shards):
        is_running = depth > 0
        is_running[counts > 0] = ~ends[stops[counts > 0] - 1]
        is_free = ~(is_running | resetting)
        is_dealt = is_free[lane]
    if is_dealt.any():
        order = np.argsort(first + length - stops[lane], kind="stable")  # from the oldest
        if is_transitions:  # A lone observation is no example, and would only take a lane's turn.
            order = order[~(is_dealt & (length == 1) & (kind[first] == OBS_ONLY))[order]]
        dealt, free = order[is_dealt[order]], _in_turn(used, new.shards, is_free)
        room = new.capacity // new.num_envs
        chosen = _dealt(length[dealt], earlier[free], room)
        if not lanes_stay or _fits(length[dealt], chosen, earlier[free], room):
            lane[dealt] = free[chosen]
        order = order[np.argsort(lane[order], kind="stable")]
        first, length, lane, missing = (x[order] for x in (first, length, lane, missing))

    # For an empty lane, the target stores how many rows of its first episode are missing.
    # Elsewhere, the rows themselves must show it.
    start = Extents.of(np.zeros(lanes))
    if lanes_stay:
        own = slice(len(counts))
        start.resetting[own] = resetting & goes_on
        start.missing[own] = np.where(goes_on & (counts == 0), depth, 0)
        start.phase[own] = phase if old.reach.stride == new.reach.stride else 0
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
    return Arrangement(Runs(first, length), start, kind, ends)


def _marks(
    held: Held, old: Config, new: Config, goes_on: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each row: its kind in the target, whether it ends an episode, and whether it is left out.

    What is left out is the observation after a termination, if the target keeps none.
    """
    kind, filled = held.kind.copy(), held.lanes.held > 0
    newest = np.cumsum(held.lanes.held)[filled] - 1
    is_final = np.zeros(len(kind), bool)
    if new.storage == "transitions":
        ends = is_last(kind, new.keep_final_obs) & ~((kind == OBS_ONLY) & held.continues)
        if had_finals := _has_finals(old):
            is_final[1:] = (kind[1:] == OBS_ONLY) & (kind[:-1] == TERMINAL)
            is_final[newest[:-1] + 1] = False
        if new.keep_final_obs and not old.keep_final_obs:
            lacks_final = (kind == TERMINAL) & ~np.roll(is_final, -1)
            lacks_final[newest[(had_finals & held.lanes.resetting & goes_on)[filled]]] = False
            if lacking := np.count_nonzero(lacks_final):
                raise ValueError(
                    f"the target has keep_final_obs=True, but the source did not keep the "
                    f"observation after {lacking:,} of its terminations. Build the target without "
                    f"that option."
                )
        is_final &= not _has_finals(new)
    else:
        ends = held.flagged | (old.tracks_episodes & ~held.continues)
    cut_short = newest[~goes_on[filled] & ~ends[newest]]
    ends[cut_short], kind[cut_short] = True, OBS_ONLY
    return kind, ends, is_final


def _has_finals(config: Config) -> bool:
    """Whether the observation after a termination gets a row."""
    return config.keep_final_obs or config.autoreset == "next_step"


def _leaves_a_shard_empty(lane: np.ndarray, used: np.ndarray, shards: int) -> bool:
    """Whether episodes in these lanes leave one shard without rows, while another gets several."""
    episodes = np.bincount(lane // (len(used) // shards), minlength=shards)
    return episodes.max() > 1 and not (episodes + used.reshape(shards, -1).sum(1)).all()


def _in_turn(used: np.ndarray, shards: int, is_free: np.ndarray) -> np.ndarray:
    """The free lanes, the emptiest first. Among equals, the shards take turns."""
    by_shard = np.where(is_free, used, np.inf).reshape(shards, -1)
    place = by_shard.argsort(1, kind="stable").argsort(1).ravel()  # among the lanes of its shard
    in_shard = used.reshape(shards, -1).sum(1).repeat(by_shard.shape[1])
    order = np.lexsort((in_shard, place, used))
    return order[is_free[order]]


def _dealt(lengths: np.ndarray, loads: np.ndarray, room: int) -> np.ndarray:
    """For each episode, from the oldest, one of the lanes that have these `loads`.

    The newest choose first, so that only the oldest can overflow.
    """

    def deal(episodes: np.ndarray) -> np.ndarray:
        lane, heap = np.zeros(len(lengths), int), sorted(zip(loads.tolist(), itertools.count()))
        for episode, length in zip(episodes.tolist(), lengths[episodes].tolist(), strict=True):
            load, lane[episode] = heap[0]
            heapq.heapreplace(heap, (load + length, heap[0][1]))
        return lane

    lane = deal(np.arange(len(lengths))[::-1])
    if _fits(lengths, lane, loads, room) or lengths.sum() + loads.sum() > room * len(loads):
        return lane
    tighter = deal(np.argsort(-lengths))
    return tighter if _fits(lengths, tighter, loads, room) else lane


def _fits(lengths: np.ndarray, lane: np.ndarray, loads: np.ndarray, room: int) -> bool:
    return bool((loads + np.bincount(lane, lengths, len(loads)) <= room).all())


def check_room(loads: np.ndarray, new: Config, may_shrink: bool) -> None:
    """Refuse to lose rows, unless the target `may_shrink` and its whole capacity is too small."""
    room = new.capacity // new.num_envs
    exceeds = loads.sum() > room * new.lanes
    if loads.max() <= room or (exceeds and may_shrink):
        return
    if exceeds:
        cause = f"{loads.sum():,} rows exceed the target's capacity of {room * new.lanes:,}"
    else:
        cause = (
            f"each of the target's {new.lanes} environments holds {room:,} rows, but whole "
            f"episodes give one of them {loads.max():,}"
        )
    raise ValueError(
        f"{cause}, so {(loads - room).clip(0).sum():,} rows would be lost. A capacity of "
        f"{loads.max() * new.lanes} holds everything. To leave the oldest rows behind, pass "
        f"keep_newest=True."
    )
