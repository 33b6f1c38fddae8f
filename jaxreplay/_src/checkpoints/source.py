"""A checkpoint as a source of rows, for a buffer of other settings or of other shards."""

import contextlib
import math
import tempfile
from collections.abc import Callable

import numpy as np

from jaxreplay._src import state
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.reader import Checkpoint, stored_types
from jaxreplay._src.config import Config
from jaxreplay._src.moving.held import Arrays
from jaxreplay._src.moving.stored import Stored
from jaxreplay._src.state import Members

_CACHED_BYTES = 2**26  # So large a table stays in the reader's cache, in whatever order it is read.

# From a member's number, counted through the vmapped axes and the shards, and some of its rows, to
# the table's leaves there.
_ReadMember = Callable[[int, np.ndarray], list[np.ndarray]]


def saved_arrays(checkpoint: Checkpoint, pool: int) -> Arrays:
    """A pool's logical arrays but the rows, each `[member, shard, ...]`."""
    like = checkpoint.rebuilt(inert=True)
    members, config = Members.of(like), state.config_of(like)
    axes, prefix = (math.prod(members.vmapped_axes), config.pools[pool].shards), config.prefix(pool)
    names = (x.removeprefix(prefix) for x in stored_types(like) if x.startswith(prefix))
    arrays = {x: checkpoint.array(x, pool) for x in names if checkpoint.has(x, pool)}
    return {name: x.reshape(axes + x.shape[len(members.axes) :]) for name, x in arrays.items()}


def saved_source(checkpoint: Checkpoint, pool: int, new: Config, team: Team) -> Stored:
    """One pool, for a target with the config `new`. If a read fails, the whole `team` raises."""
    like = checkpoint.rebuilt(inert=True)
    config, axes = state.config_of(like).pools[pool], Members.of(like).axes

    def read_member(member: int, rows: np.ndarray) -> list[np.ndarray]:
        return checkpoint.rows(pool, rows, tuple(map(int, np.unravel_index(member, axes))))

    with team.together():
        arrays = saved_arrays(checkpoint, pool)
        is_large = arrays["storage-held"].sum(dtype=np.int64) * config.stored.nbytes > _CACHED_BYTES
        is_shuffled = config.evict != "oldest" and is_large
        blank = read_member(0, np.zeros(0, int))
        read = _unpacked(checkpoint, pool, blank) if is_shuffled else read_member

    def read_rows(wanted: np.ndarray) -> list[np.ndarray]:
        leaves = [np.zeros(wanted.shape + x.shape[1:], x.dtype) for x in blank]
        shard, row = np.divmod(wanted, config.capacity)
        owner = np.where(wanted < 0, -1, config.shards * np.arange(len(wanted))[:, None] + shard)
        with team.together():
            for member in np.unique(owner[owner >= 0]).tolist():
                at = np.nonzero(owner == member)
                for leaf, found in zip(leaves, read(member, row[at]), strict=True):
                    leaf[at] = found
        return leaves

    return Stored(config, arrays, read_rows, new, is_sequential=True)


def _unpacked(checkpoint: Checkpoint, pool: int, blank: list[np.ndarray]) -> _ReadMember:
    """Reads from a copy of the rows in temporary files, where each can be read alone.

    Under an eviction other than the oldest's, items of consecutive ages lie all over the table. In
    the checkpoint, reading each would decode a whole chunk. `blank` has the leaves without rows.
    """
    like = checkpoint.rebuilt(inert=True)
    axes = Members.of(like).axes
    with contextlib.ExitStack() as closing:  # A mapping outlives its file's handle.
        files = [closing.enter_context(tempfile.TemporaryFile()) for _ in blank]
        for start, leaves in checkpoint.chunks(like, pool):
            for file, x in zip(files, leaves, strict=True):
                by_row = np.moveaxis(x, len(axes), 0)
                file.seek(start * by_row[0].nbytes)
                file.write(by_row.tobytes())
        columns = [
            np.memmap(file, x.dtype, "r").reshape(-1, math.prod(axes), *x.shape[1:])
            if file.tell()
            else None
            for file, x in zip(files, blank, strict=True)
        ]
    return lambda member, rows: [
        np.zeros((len(rows), *x.shape[1:]), x.dtype) if column is None else column[rows, member]
        for column, x in zip(columns, blank, strict=True)
    ]
