"""Works out which of a state's steps a vault lacks, from a bookmark that the last write left."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.flashbax.rings import cursors, get_tree_shape_prefix
from jaxreplay._src.flashbax.states import held_steps, holds_buffer
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec, named_leaves
from jaxreplay._src.records import PyTree

# A bookmark has checksums of so many steps, so that a write's cost does not grow with the ring.
_MOST_STEPS, _LEAST_STEPS, _MOST_BYTES = 2048, 16, 2**23


class Bookmark(NamedTuple):
    """A state as it was when it was written."""

    taken: int | None  # the steps that each environment had ever added, if the state counts them
    position: int  # its `current_index`
    held: int
    ages: list[int]  # the steps that have checksums; the newest has age 0
    checksums: list[str]


class VaultSource:
    """A state that is being written, whose experience has the abstract `shapes`."""

    def __init__(self, state: Any, shapes: PyTree) -> None:
        self.state, self.shapes = state, shapes
        self.time = get_tree_shape_prefix(shapes, 2)[1]
        self.index, self.held = int(state.current_index), int(held_steps(state))
        self.taken = _steps_taken(state)
        self.step_bytes = max(Spec.of(shapes).nbytes // max(self.time, 1), 1)
        self._probes = min(max(_MOST_BYTES // self.step_bytes, _LEAST_STEPS), _MOST_STEPS)

    def read(self, positions: np.ndarray) -> PyTree:
        """The steps at these positions of the time axis, in NumPy arrays."""
        if not holds_buffer(self.state):
            return jax.device_get(_take(self.state, positions))
        # Under `jit`, only these rows are read. Padding makes few shapes to compile.
        padded = np.resize(positions, 1 << max(len(positions) - 1, 63).bit_length())
        steps = jax.device_get(_take_jitted(self.state, padded))
        return jax.tree.map(lambda x: x[:, : len(positions)], steps)

    def bookmark(self) -> Bookmark:
        ages = self._ages(self.held)
        return Bookmark(self.taken, self.index, self.held, ages.tolist(), self._checksums(ages))

    def bookmark_at_end(self, length: int, read: Callable[[np.ndarray], PyTree]) -> Bookmark:
        """The bookmark of a state like this one that had written a whole vault of `length`."""
        ages = self._ages(held := min(length, self.time))
        checksums = _checksums(read(length - 1 - ages)) if held else []
        return Bookmark(length, length % self.time, held, ages.tolist(), checksums)

    def count_new(self, bookmarks: Iterable[Bookmark]) -> int:
        """How many steps came after the first bookmark that the state continues; or else all."""
        if not self.held:
            return 0
        positions = [0]
        for bookmark in bookmarks:
            positions.append(bookmark.position)
            if (gained := self._gained_since(bookmark)) is not None:
                break
        if gained is None and self.taken is None:  # It is new, or it has made whole turns.
            has_gap = self.index not in positions[:2]
        else:
            has_gap = ((self.taken or 0) if gained is None else gained) > self.time
        if has_gap and self.held == self.time:
            arguments.warn(
                f"the state has overwritten steps that the vault never got, so there is a gap "
                f"before these. Write at least once in {self.time:,} steps."
            )
        return self.held if gained is None else min(gained, self.held)

    def _gained_since(self, bookmark: Bookmark) -> int | None:
        """How many steps were added after `bookmark`, or None if that is of another state."""
        if self.taken is None or bookmark.taken is None:
            gained = (self.index - bookmark.position) % self.time
        else:
            gained = self.taken - bookmark.taken
        if gained < 0 or self.held - gained > bookmark.held:
            return None
        ages = np.array(bookmark.ages, np.int64) + gained
        ages = ages[ages < self.held]
        return gained if self._checksums(ages) == bookmark.checksums[: len(ages)] else None

    def _ages(self, held: int) -> np.ndarray:
        """All `held` steps if they are few; else the newest, and others spread to the oldest."""
        if held <= self._probes:
            return np.arange(held)
        half = self._probes // 2
        return np.concatenate([np.arange(half), np.linspace(half, held - 1, half).astype(int)])

    def _checksums(self, ages: np.ndarray) -> list[str]:
        return _checksums(self.read((self.index - 1 - ages) % self.time)) if len(ages) else []


def _steps_taken(state: Any) -> int | None:
    if holds_buffer(state):
        ring = jax.device_get(cursors(state.buffer))
        return int(ring.laps[0]) * ring.length + int(ring.head[0])
    # Of flashbax's own states, only the prioritised ones count.
    return int(state.running_index) if hasattr(state, "running_index") else None


def _take(state: Any, positions: Any) -> PyTree:
    return jax.tree.map(lambda x: x[:, positions], state.experience)


_take_jitted = jax.jit(_take)


def _checksums(steps: PyTree) -> list[str]:
    """One for each position on the time axis. The containers and their order do not count."""
    leaves = [np.asarray(x) for _, x in sorted(named_leaves(steps), key=lambda named: named[0])]
    each = (b"".join(x[:, at].tobytes() for x in leaves) for at in range(leaves[0].shape[1]))
    return [hashlib.blake2b(step, digest_size=6).hexdigest() for step in each]
