"""One pool of a buffer, a memory or a checkpoint, as a source of rows."""

from collections.abc import Callable

import numpy as np

from jaxreplay._src import state
from jaxreplay._src.config import Config
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.inputs.spec import label
from jaxreplay._src.moving.held import Arrays, example_slots, held_rows
from jaxreplay._src.moving.moves import Priorities, matched, shares_states
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.dtypes import from_key_bits, is_key

# From `[member, n]` rows, numbered through all shards, to the table's leaves there, each
# `[member, n, ...]` with keys as their bits. Row -1 is not needed, and may give anything.
ReadRows = Callable[[np.ndarray], list[np.ndarray]]


class Stored:
    """A `Source` for a target with the config `new`.

    `arrays` is the pool's logical state, each with the first axes `[member, shard]`.
    """

    def __init__(
        self,
        config: Config,
        arrays: Arrays,
        read: ReadRows,
        new: Config,
        is_sequential: bool = False,
    ) -> None:
        if config.storage != new.storage:
            raise TypeError(
                f"the source holds {config.storage}, but the target holds {new.storage}. To keep "
                f"examples as items, add the batches that `epoch` and `get` give."
            )
        self.config, self.is_sequential = config, is_sequential
        self._arrays, self._read, self.has_priorities = arrays, read, config.has_priorities
        self._states = new.states if shares_states(config, new) else None
        self._spec, self._leaves = new.stored, matched(config.stored, new.stored)
        self.held, self._rows, self._slots = [], [], []  # for each member
        for member in range(len(arrays["storage-held"])):
            own = {name: x[member] for name, x in arrays.items()}
            held, rows = held_rows(config, own)
            self.held.append(held)
            self._rows.append(rows)
            if config.has_priorities and new.has_priorities:
                self._slots.append(example_slots(config, own, held, rows))
        if new.storage == "sequences":
            flags = {self._leaves[i] for i in new.end_leaves or ()} - {*(config.end_leaves or ())}
            if flags:
                self._read_flags(flags)

    def _read_flags(self, flags: set[int]) -> None:
        """Find the rows in which any of these leaves is true."""
        counts = np.array([[len(x)] for x in self._rows])
        chunks = state.Chunks(counts.max(), len(counts) * self.config.stored.nbytes)
        flagged = np.zeros((len(counts), counts.max() + chunks.size), bool)
        for first in chunks:
            at = first + np.arange(chunks.size)
            leaves = self._read(_looked_up(self._rows, np.where(at < counts, at, -1)))
            flagged[:, at] = np.any([leaves[i] for i in flags], 0)
        pairs = zip(self.held, flagged, strict=True)
        self.held = [held._replace(flagged=own[: len(held.kind)]) for held, own in pairs]

    def data(self, positions: np.ndarray) -> PyTree:
        found = self._read(_looked_up(self._rows, positions).reshape(len(positions), -1))
        leaves = []
        for i, new in zip(self._leaves, self._spec.leaves, strict=True):
            x, name = (
                found[i].reshape(positions.shape + found[i].shape[2:]),
                label("source", new.path),
            )
            if (dtype := self.config.stored.leaves[i].dtype) != new.dtype:
                if is_key(dtype) or is_key(new.dtype):
                    raise TypeError(f"{name} is {dtype}, but the target's {new.dtype}.")
                x[positions < 0] = 0
                x = typed(x, new.dtype, name)
            leaves.append(from_key_bits(x, new.dtype))
        return self._spec.unflatten(leaves)

    def priorities(self, positions: np.ndarray) -> Priorities:
        slots, spec = _looked_up(self._slots, positions), self._states
        own = np.where(slots >= 0, self._at("sampler-priority", slots), np.nan)
        pending = np.full_like(own, np.nan)
        if "sampler-pending" in self._arrays:
            pending = self._at("sampler-pending", _looked_up(self._rows, positions))
            pending[pending == (-1 if self.config.states is None else np.inf)] = np.nan
        states = spec and spec.unflatten(
            np.zeros(slots.shape + x.shape, x.dtype)
            if 0 in x.shape
            else from_key_bits(self._at(f"sampler-state-{i}", slots), x.dtype)
            for i, x in enumerate(spec.leaves)
        )
        return Priorities(own, pending, states)

    def _at(self, name: str, places: np.ndarray) -> np.ndarray:
        """An array's elements at `[member, lane, time]` rows or slots."""
        array = self._arrays[name]
        return array[np.arange(len(array))[:, None, None], *np.divmod(places, array.shape[2])]


def _looked_up(tables: list[np.ndarray], positions: np.ndarray) -> np.ndarray:
    """Each member's table at that member's positions, and -1 where there is none."""
    found = np.full(positions.shape, -1)
    for out, table, at in zip(found, tables, positions, strict=True):
        out[at >= 0] = table[at[at >= 0]]
    return found
