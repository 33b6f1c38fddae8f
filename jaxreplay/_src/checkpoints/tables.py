"""Moves a table's rows to and from their files, a chunk at a time, so that none is held twice.

A chunk is a run of consecutive rows, in every member. Only the chunks with a held row have files.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import arrays
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.locations import Location
from jaxreplay._src.config import Config
from jaxreplay._src.inputs.spec import Leaf, Shape, Spec
from jaxreplay._src.progress import progress
from jaxreplay._src.state import Members, Table
from jaxreplay._src.xla.dtypes import from_key_bits, key_bits
from jaxreplay._src.xla.indexing import iota, only
from jaxreplay._src.xla.sums import ceil_div

_SMALL_CHUNK_BYTES = 2**18

# `(pool, start, n)` gives the table's leaves for `n` rows, each `[*members, n, ...]`. Past the end
# of the table they may be padded, or cut short.
RowReader = Callable[[int, int, int], Sequence[Any]]


class TableFiles:
    """The leaves of a table as files hold them, each `[*members, rows, ...]`, by position.

    `head` and `held` are the cursors of all its lanes, `[*members]` or `[*members, lanes]`.
    """

    def __init__(self, members: Members, pool: Config, head: np.ndarray, held: np.ndarray) -> None:
        self.members, self.spec, self.rows = members, pool.stored, pool.capacity
        self._each_row = list(map(_row, self.spec.leaves))
        self.each = {i: row for i, row in enumerate(self._each_row) if row.size}
        lanes = math.prod(head.shape[len(members.axes) :])
        self._head, self._held = (x.reshape(-1, lanes).astype(np.int64) for x in (head, held))

    def array(self, i: int, rows: int) -> jax.ShapeDtypeStruct:
        row = self.each[i]
        return jax.ShapeDtypeStruct((*self.members.axes, rows, *row.shape), row.dtype)

    def typed(self, i: int, bits: np.ndarray | None, axes: Shape) -> np.ndarray:
        """Rows of a leaf from what its file gave, or from None if it has no bytes and no file."""
        row = self._each_row[i]
        return np.zeros(axes + row.shape, row.dtype) if bits is None else bits.view(row.dtype)

    def region(self, start: int, chunk: int) -> tuple[slice, ...]:
        return (*[slice(None)] * len(self.members.axes), slice(start, start + chunk))

    def best_chunk(self) -> int:
        """How many rows a chunk should have."""
        row_bytes = sum(x.size * x.dtype.itemsize for x in (self.array(i, 1) for i in self.each))
        chunk = state.Chunks(self.rows, row_bytes).size
        # A lane that holds little should not cost a large chunk. Each size is a compilation.
        while chunk > max(1, 2 * self._held.max()) and chunk * row_bytes > _SMALL_CHUNK_BYTES:
            chunk = ceil_div(chunk, 4)
        return chunk

    def starts(self, chunk: int, doing: str | None) -> Iterable[int]:
        """The first rows of the chunks in which any member holds a row."""
        length = self.rows // self._head.shape[1]
        first, tail = np.arange(0, self.rows, length), self._head - self._held
        # A lane holds a run of rows before its head, and another at its end if it has wrapped.
        low = first + np.stack([np.maximum(tail, 0), tail + length])
        high = first + np.stack([self._head, np.full_like(tail, length)])
        edges = np.zeros(ceil_div(self.rows, chunk) + 1, np.int64)
        np.add.at(edges, low[low < high] // chunk, 1)
        np.add.at(edges, (high[low < high] - 1) // chunk + 1, -1)
        starts = (np.flatnonzero(edges.cumsum()) * chunk).tolist()
        return progress(starts, doing, chunk, "rows") if doing else starts

    def save(
        self, read: Callable[[int, int], Sequence[Any]], paths: Sequence[Location], quietly: bool
    ) -> None:
        def create(i: int) -> ArrayFile:
            whole, part = self.array(i, self.rows), self.array(i, chunk).shape
            if self.members.sharding is not None:  # so that no two processes share a file
                part = self.members.sharding.shard_shape(part)
            return ArrayFile.create(paths[i], whole.shape, whole.dtype, part)

        chunk = self.best_chunk()
        files = {i: create(i) for i in self.each}
        with arrays.Writes() as writes:
            for start in self.starts(chunk, None if quietly else "Saving") if files else ():
                leaves, at = read(start, chunk), self.region(start, chunk)
                writes.start([(file, key_bits(leaves[i]), at) for i, file in files.items()])

    def load(self, like: Table, files: Mapping[int, ArrayFile], chunk: int) -> Table:
        """A new table, which is placed as `like` is."""
        placed = self.members.placements(like)
        zeros = jax.jit(_zeros, static_argnums=(0, 1, 2), out_shardings=placed)
        write = jax.jit(_write, static_argnums=(0, 1), donate_argnums=2, out_shardings=placed)
        table = zeros(self.members.axes, like.spec, like.rows)
        for start in self.starts(chunk, "Loading") if files else ():
            at, sharding = self.region(start, chunk), self.members.sharding
            leaves = {i: file.onto(sharding, self.array(i, chunk), at) for i, file in files.items()}
            jax.block_until_ready(table)  # or chunks could pile up
            table = write(self.members, chunk, table, leaves, np.int32(start))
        return table


def table_reader(buffer: Buffer) -> RowReader:
    """Reads the rows of a buffer's own tables."""
    members, tables = Members.of(buffer), state.tables(buffer)
    return lambda pool, start, n: _read(members, n, tables[pool], np.int32(start))


def _row(leaf: Leaf) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(key_bits, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))


def _zeros(axes: Shape, spec: Spec, rows: int) -> Table:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, axes + x.shape), Table.zeros(spec, rows))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read(members: Members, n: int, table: Table, start: Array) -> list[Array | None]:
    def read(table: Table, start: Array) -> list[Array | None]:
        leaves = jax.tree.leaves(table.read(jnp.minimum(start + iota(n), table.rows - 1)))
        return [key_bits(x) if x.size else None for x in leaves]

    return members.each(read, table, start)


def _write(members: Members, n: int, table: Table, leaves: dict[int, Array], start: Array) -> Table:
    def write(own: tuple[Table, dict[int, Array]], start: Array) -> Table:
        (table, leaves), rows = own, start + iota(n)
        data = table.spec.unflatten(
            from_key_bits(leaves[i], leaf.dtype) if i in leaves else None
            for i, leaf in enumerate(table.spec.leaves)
        )
        return table.write(only(rows < table.rows, rows), data)

    return members.each(write, (table, leaves), start)
