"""Lists the rows that a buffer holds, given its logical state as NumPy arrays.

The arrays have the names of the checkpoint format, and a first axis of shards.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.state import OBS_ONLY

Arrays = Mapping[str, np.ndarray]

# A buffer that is loaded onto other shards starts at a later multiple of this lap, so that no old
# index names one of its examples.
FIRST_LAPS = 2**20


class Extents(NamedTuple):
    """Where each lane's rows begin and end."""

    held: np.ndarray  # int32: how many rows it holds
    missing: np.ndarray  # int32: how many rows of its oldest episode are gone; 1 if that is unknown
    phase: np.ndarray  # int32: the oldest row's place between the starts of two windows
    resetting: np.ndarray  # bool: the next step is a dummy

    @classmethod
    def of(cls, held: np.ndarray) -> Self:
        """For lanes that hold whole episodes."""
        missing, phase, resetting = (np.zeros(len(held), x) for x in (np.int32, np.int32, bool))
        return cls(held.astype(np.int32), missing, phase, resetting)


class Held(NamedTuple):
    """The bookkeeping of a source's rows: lane after lane, and in each from the oldest.

    A row's *position* is its place in `kind`, `flagged` and `continues`. Items are one lane.
    """

    lanes: Extents
    kind: np.ndarray  # uint8: ORDINARY, unless it is a transition's
    flagged: np.ndarray  # bool: a leaf is true that ends an episode only in the target
    continues: np.ndarray  # bool: by the counts of depth, its episode has or will have a later row
    added: int  # how much the target's `added` grows
    seen: float = 0  # the default priority
    offers: int = 0  # how many items a reservoir was offered

    @classmethod
    def of_episodes(cls, kind: np.ndarray, steps: int) -> Self:
        """One lane of transitions' episodes, which have all ended."""
        never = np.broadcast_to(False, kind.shape)
        return cls(Extents.of(np.array([len(kind)])), kind, never, never, steps)


def held_rows(config: Config, arrays: Arrays) -> tuple[Held, np.ndarray]:
    """One buffer's bookkeeping, and each position's row, numbered through all shards' tables."""
    head, held, laps = (arrays[f"storage-{x}"].ravel() for x in ("head", "held", "laps"))
    length = config.capacity // config.num_envs
    oldest = laps.astype(np.int64) * length + head - held  # how many rows each lane wrote before it
    lane, nth = _numbered(held)
    rows = lane * length + (nth + ((head - held) % length)[lane]) % length
    totals = (
        int(arrays["storage-added"].sum(dtype=np.int64)),
        float(np.max(arrays.get("sampler-seen", 0))),
        int(from_words(arrays.get("storage-offers", np.zeros(2))).sum()),
    )
    kind = arrays["storage-kind"].ravel()[rows] if "storage-kind" in arrays else _zeros(rows, "u1")
    never = _zeros(rows, bool)

    if config.storage == "items":
        if "storage-birth" in arrays:
            rows = rows[
                np.argsort(from_words(arrays["storage-birth"]).ravel()[rows], kind="stable")
            ]
        elif config.shards > 1:  # Shards take turns, so their nth items came at about one time.
            rows = rows[np.argsort(oldest[lane] + nth, kind="stable")]
        return Held(Extents.of(held.sum(keepdims=True)), kind, never, never, *totals), rows

    elapsed, stops, filled = arrays["storage-elapsed"].ravel(), np.cumsum(held), held > 0
    missing, continues = elapsed.copy(), np.zeros(len(rows), bool)
    if "storage-depth" in arrays:
        depth = arrays["storage-depth"].ravel()[rows]
        missing[filled], continues[:-1] = depth[(stops - held)[filled]], depth[1:] > 0
    else:
        missing[filled] = (oldest % (FIRST_LAPS * length) > 0)[filled]
    continues[stops[filled] - 1] = elapsed[filled] > 0
    resetting = arrays.get("storage-resetting", _zeros(held, bool)).ravel()
    lanes = Extents(held, missing, (head - held) % config.reach.stride, resetting)
    return Held(lanes, kind, never, continues, *totals), rows


def example_slots(config: Config, arrays: Arrays, held: Held, rows: np.ndarray) -> np.ndarray:
    """For each position, the slot of the latest drawable example that has that row, or -1."""
    if config.storage == "items":
        return rows
    reach, (lane, nth) = config.reach, _numbered(held.lanes.held)
    depth = arrays["storage-depth"].ravel()[rows] if "storage-depth" in arrays else 0 * nth
    elapsed = arrays["storage-elapsed"].ravel()
    waiting = np.minimum(elapsed, reach.future) if reach.cut else reach.future
    starts = (nth < (held.lanes.held - waiting)[lane]) & (rows % reach.stride == 0)
    if config.storage == "transitions":
        starts &= (held.kind != OBS_ONLY) & (nth >= np.minimum(depth.astype(np.int32), reach.past))
    elif reach.cut:
        starts &= depth.astype(np.int32) % config.period == 0
    elif reach.gaps:  # Windows lie within one episode.
        starts &= np.roll(depth, -reach.future) >= reach.future
    at = np.arange(len(rows), dtype=np.int32)
    latest = np.maximum.accumulate(np.where(starts, at, -reach.span))
    return np.where(at - latest < reach.span, rows[latest.clip(0)] // reach.stride, -1)


def from_words(words: np.ndarray) -> np.ndarray:
    """The numbers whose high and low words lie along the last axis."""
    return words.astype(np.int64) @ np.array([2**32, 1])


def to_words(numbers: np.ndarray) -> np.ndarray:
    return np.stack(np.divmod(numbers, 2**32), -1).astype(np.uint32)


def _numbered(held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each position's lane, and its place among that lane's rows."""
    lane = np.arange(len(held), dtype=np.int32).repeat(held)
    firsts = np.cumsum(held, dtype=np.int32) - held
    return lane, np.arange(len(lane), dtype=np.int32) - firsts[lane]


def _zeros(like: np.ndarray, dtype: type | str) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), like.shape)
