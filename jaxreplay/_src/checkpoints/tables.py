"""Moves a table's rows to and from their files, a chunk at a time, so that none is held twice."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.buffers.rows import Members, Table
from jaxreplay._src.checkpoints import arrays
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.inputs.spec import Leaf, Shape, Spec
from jaxreplay._src.progress import progress
from jaxreplay._src.xla.arrays import ceil_div, from_key_bits, iota, key_bits, only

CHUNK_BYTES = 2**24

Columns = Mapping[int, np.ndarray]  # leaves that live on the host, by their position in the table
Chunk = dict[int, Any]
Positions = tuple[int | None, ...]


class TableFiles:
    """The leaves of a table as files hold them, each `[*members, rows, ...]`, by position."""

    def __init__(self, members: Members, table: Table) -> None:
        self.members, self.rows, self.leaves = members, table.rows, len(table.spec.leaves)
        each = {i: _row(leaf) for i, leaf in enumerate(table.spec.leaves)}
        self.each = {i: row for i, row in each.items() if row.size}
        self.row_bytes = math.prod(members.axes) * sum(
            row.size * row.dtype.itemsize for row in self.each.values()
        )
        # The rows are divided evenly, since a short last chunk would be padded to full length.
        chunks = max(1, ceil_div(self.rows * self.row_bytes, CHUNK_BYTES))
        self.chunk = ceil_div(self.rows, chunks)

    def array(self, i: int, rows: int) -> jax.ShapeDtypeStruct:
        row = self.each[i]
        return jax.ShapeDtypeStruct((*self.members.axes, rows, *row.shape), row.dtype)

    def _chunks(self, doing: str | None) -> Iterator[tuple[np.int32, tuple[slice, ...]]]:
        starts, everyone = range(0, self.rows, self.chunk), [slice(None)] * len(self.members.axes)
        for start in progress(starts, doing, self.chunk, "rows") if doing else starts:
            yield np.int32(start), (*everyone, slice(start, start + self.chunk))

    def _inside(self, columns: Columns) -> Positions:
        """For each leaf of a table that lacks `columns`, its position; None if it has no bytes."""
        return tuple(i if i in self.each else None for i in range(self.leaves) if i not in columns)

    def save(self, table: Table, columns: Columns, paths: Sequence[Path], quietly: bool) -> None:
        def create(i: int) -> ArrayFile:
            whole, chunk = self.array(i, self.rows), self.array(i, self.chunk).shape
            if self.members.sharding is not None:  # so that no two processes share a file
                chunk = self.members.sharding.shard_shape(chunk)
            return ArrayFile.create(paths[i], whole.shape, whole.dtype, chunk)

        files, inside = {i: create(i) for i in self.each}, self._inside(columns)
        with arrays.Writes() as writes:
            for start, at in self._chunks(None if quietly else "Saving"):
                chunk = {i: columns[i][at] for i in files if i in columns}
                chunk |= _read(self.members, inside, self.chunk, table, start)
                writes.start([(files[i], x, at) for i, x in chunk.items()])

    def verify(self, files: Mapping[int, ArrayFile]) -> None:
        for _, at in self._chunks("Verifying"):
            for file in files.values():
                file.read(at)

    def load(self, like: Table, columns: Columns, files: Mapping[int, ArrayFile]) -> Table:
        """Overwrite `columns`, and return a new table of the other leaves, placed as `like` is."""
        placed, inside = self.members.placements(like), self._inside(columns)
        zeros = jax.jit(_zeros, static_argnums=(0, 1, 2), out_shardings=placed)
        write = jax.jit(_write, static_argnums=(0, 1, 2), donate_argnums=3, out_shardings=placed)
        table = zeros(self.members.axes, like.spec, like.rows)
        for start, at in self._chunks("Loading"):
            chunk = {}
            for i, file in files.items():
                if i in columns:
                    columns[i][at] = file.read(at).view(columns[i].dtype)
                else:
                    chunk[i] = file.onto(self.members.sharding, self.array(i, self.chunk), at)
            jax.block_until_ready(table)  # or chunks could pile up
            table = write(self.members, inside, self.chunk, table, chunk, start)
        return table


def _row(leaf: Leaf) -> jax.ShapeDtypeStruct:
    return jax.eval_shape(key_bits, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))


def _zeros(axes: Shape, spec: Spec, rows: int) -> Table:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, axes + x.shape), Table.zeros(spec, rows))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _read(members: Members, inside: Positions, n: int, table: Table, start: Array) -> Chunk:
    def read(table: Table, start: Array) -> Chunk:
        leaves = jax.tree.leaves(table.read(jnp.minimum(start + iota(n), table.rows - 1)))
        return {i: key_bits(x) for i, x in zip(inside, leaves, strict=True) if i is not None}

    return members.each(read, table, start) if set(inside) - {None} else {}


def _write(
    members: Members, inside: Positions, n: int, table: Table, chunk: Chunk, start: Array
) -> Table:
    def write(own: tuple[Table, Chunk], start: Array) -> Table:
        (table, chunk), rows = own, start + iota(n)
        data = table.spec.unflatten(
            None if i is None else from_key_bits(chunk[i], leaf.dtype)
            for i, leaf in zip(inside, table.spec.leaves, strict=True)
        )
        return table.write(only(rows < table.rows, rows), data)

    return members.each(write, (table, chunk), start) if chunk else table
