"""Decides in which lane of a target, and in what order, the rows of a source go.

Lanes go on as they are if the number of environments stays. Otherwise, whole episodes are dealt
out. An episode is *headless* if its first steps were overwritten: what is left of it must not pass
for a beginning, or stacks would be padded where there were frames.
"""

import heapq
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.io.history import Held, History
from jaxreplay._src.sampling.base import NOT_GIVEN
from jaxreplay._src.storage.episodes import OBS_ONLY, TERMINAL


class Arrangement(NamedTuple):
    """`held` is in the target's order, and its `lane` is the target's. The rest is by lane."""

    held: Held
    depth: np.ndarray  # how many rows of its episode came before the lane's first
    phase: np.ndarray  # where that row lies in its period
    resetting: np.ndarray  # the next step is a dummy


def of_items(source: History, shards: int) -> Arrangement:
    """Shards have no common clock, so items of the same age take turns."""
    held = source.held[np.lexsort((source.held.lane, -source.held.age))]
    held.lane = np.arange(-len(held), 0) % shards
    nothing = np.zeros(shards, np.int32)
    return Arrangement(held[np.argsort(held.lane, kind="stable")], nothing, nothing, nothing != 0)


def of_steps(source: History, old: Core, new: Core, used: np.ndarray) -> Arrangement:
    """`used` counts the rows that each of the target's lanes already holds."""
    held, state, lanes = source.held, source.state, len(used)
    before, reach = old.layout.view.reach, new.layout.view.reach
    transitions = new.signature.STORAGE == "transitions"
    tracked = transitions or new.layout.episodes.depth is not None
    direct = lanes == len(state["held"]) or not tracked
    if not tracked and (lanes < len(state["held"]) or used.any()):
        raise ValueError(
            "the target would have to join steps that do not belong together in one environment, "
            "and could not keep its windows apart. Build it with episode_end=..., or make it "
            f"empty and with num_envs of at least {len(state['held'])}."
        )

    held.priority = _covering(held, before.span)
    depth = _first_depths(source, old)
    resetting = state.get("resetting", np.zeros(len(depth), bool))
    goes_on = direct & (~resetting | (getattr(new.signature, "autoreset", None) == "next_step"))
    if transitions:
        held = _transitions(source, old, new, goes_on)
    elif old.layout.episodes.depth is not None:
        held.ends |= ~_continued(source)
    cut = _newest(held.lane) & ~goes_on[held.lane] & ~held.ends
    held.ends, held.kind = held.ends | cut, np.where(cut, np.uint8(OBS_ONLY), held.kind)
    if not transitions and reach.cut:
        # Only a source with the same periods knows where in one a headless episode stands.
        period = new.layout.episodes.period
        if not before.cut or old.layout.episodes.period % period:
            depth = np.where(depth > 0, period, 0)

    oldest = _oldest(held.lane)
    starts = np.flatnonzero(oldest | np.roll(held.ends, 1))
    lengths = np.diff(starts, append=len(held))
    missing = np.where(oldest[starts], depth[held.lane[starts]], 0)  # before each episode's first
    lane, order = held.lane[starts], np.arange(len(starts))
    room = new.layout.ring.length
    if not direct:
        order = np.argsort(-held.age[starts + lengths - 1], kind="stable")
        lane = _dealt(lengths, order, used, room)
        order = order[np.argsort(lane[order], kind="stable")]
    _check_room(lengths, lane, lanes, room, direct)

    # An empty lane can be told what its first episode lacks. Elsewhere the rows must show it.
    told = order[_oldest(lane[order]) & (used[lane[order]] == 0)]
    first_depth, phase = np.zeros(lanes, np.int32), np.zeros(lanes, np.int32)
    first_depth[lane[told]], missing[told] = missing[told], 0
    episode = np.repeat(np.arange(len(starts)), lengths)
    nth, kept = np.arange(len(held)) - starts[episode], np.ones(len(held), bool)
    if transitions:
        headless = (missing > 0) | (held.kind[starts] == OBS_ONLY)
        held.kind[headless[episode] & (nth < reach.past)] = OBS_ONLY  # frames, and no more
    elif reach.cut:
        kept = nth >= -missing[episode] % new.layout.episodes.period

    held.lane, next_is_dummy = lane[episode], np.zeros(lanes, bool)
    if direct:
        own = slice(len(depth))
        next_is_dummy[own] = resetting & goes_on
        first_depth[own] = np.where(goes_on | (state["held"] > 0), depth, 0)
        phase[own] = state["tail"] % reach.stride if before.stride == reach.stride else 0
    rank = np.argsort(order)[episode]
    held = held[np.flatnonzero(kept)[np.argsort(rank[kept], kind="stable")]]
    return Arrangement(held, first_depth, phase, next_is_dummy)


def _oldest(lane: np.ndarray) -> np.ndarray:
    return np.diff(lane, prepend=-1) != 0


def _newest(lane: np.ndarray) -> np.ndarray:
    return np.diff(lane, append=-1) != 0


def _covering(held: Held, span: int) -> np.ndarray:
    """For each row, the priority of the latest drawable example that owns it."""
    at = np.arange(len(held))
    start = np.maximum.accumulate(np.where(held.priority != NOT_GIVEN, at, 0))
    return np.where(at - start < span, held.priority[start], np.float32(NOT_GIVEN))


def _first_depths(source: History, core: Core) -> np.ndarray:
    """For each lane, how many rows of its oldest episode are gone; 1 if that is unknown."""
    held, state = source.held, source.state
    depth, oldest = state["elapsed"].copy(), _oldest(held.lane)
    lanes = held.lane[oldest]
    if core.layout.episodes.depth is None:
        depth[lanes] = (state["written"] > state["held"])[lanes]
    else:
        depth[lanes] = held.depth[oldest]
    return depth


def _continued(source: History) -> np.ndarray:
    """Whether, by the depths, each row's episode has or will have a later row."""
    held, running = source.held, source.state["elapsed"] > 0
    return np.where(_newest(held.lane), running[held.lane], np.roll(held.depth, -1) > 0)


def _transitions(source: History, old: Any, new: Any, goes_on: np.ndarray) -> Held:
    """The rows, with their episodes' ends where the target's `keep_final_obs` puts them."""
    held, newest = source.held, _newest(source.held.lane)
    lone, terminal = held.kind == OBS_ONLY, held.kind == TERMINAL
    held.ends = np.asarray(new.layout.view.ends(held.kind)) & ~(lone & _continued(source))
    had_finals = old.signature.keep_final_obs or old.signature.autoreset == "next_step"
    final = had_finals & lone & np.roll(terminal & ~newest, 1)
    if new.signature.keep_final_obs and not old.signature.keep_final_obs:
        awaited = had_finals & newest & (source.state["resetting"] & goes_on)[held.lane]
        if lacking := np.count_nonzero(terminal & ~np.roll(final, -1) & ~awaited):
            raise ValueError(
                f"the target has keep_final_obs=True, but the source did not keep the observation "
                f"after {lacking:,} of its terminations. Build the target without that option."
            )
    wants_finals = new.signature.keep_final_obs or new.signature.autoreset == "next_step"
    return held if wants_finals else held[~final]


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


def _check_room(lengths: np.ndarray, lane: np.ndarray, lanes: int, room: int, direct: bool) -> None:
    """A smaller target keeps the newest. One that is large enough should not lose any silently."""
    loads = np.bincount(lane, lengths, lanes).astype(int)
    if loads.max() <= room or loads.sum() > room * lanes:
        return
    repair = f"A capacity of {loads.max() * lanes} holds everything."
    if lengths.max() > room and not direct:
        raise ValueError(
            f"an episode of {lengths.max():,} rows does not fit the {room:,} rows that each of the "
            f"target's {lanes} environments has. {repair}"
        )
    warn(
        f"the rows do not divide evenly among the target's {lanes} environments, so the "
        f"{np.maximum(loads - room, 0).sum():,} oldest are left behind. {repair}"
    )
