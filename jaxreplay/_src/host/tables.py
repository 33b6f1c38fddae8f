"""A table whose large leaves lie on the host."""

import math
from typing import Any, NamedTuple, Self

import jax
from flax import struct
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.host.stages import fetch
from jaxreplay._src.inputs.spec import Leaf, Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import is_key

LARGE = 64  # bytes in a row; a smaller leaf takes little more room than the row's bookkeeping


class Column(NamedTuple):
    """Names a leaf of a core's table."""

    pool: int
    position: int


class Write(NamedTuple):
    rows: Array  # int32[...]: each a row or NOWHERE
    data: Array  # [..., *leaf.shape]


Writes = list[dict[Column, Write]]  # in order


def is_large(leaf: Leaf) -> bool:
    return not is_key(leaf.dtype) and math.prod(leaf.shape) * leaf.dtype.itemsize >= LARGE


class HostTable(struct.PyTreeNode):
    """Stands in a core for a `Table`. It is pure: it asks for rows, and lists what to write."""

    small: Table  # of a list of the other leaves
    writes: Writes  # that the host has yet to make
    spec: Spec = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)
    pool: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, spec: Spec, rows: int, pool: int) -> Self:
        leaves = tuple(leaf for leaf in spec.leaves if not is_large(leaf))
        small = Spec(jax.tree.structure([0] * len(leaves)), leaves)
        return cls(Table.zeros(small, rows), [], spec, rows, pool)

    @property
    def large(self) -> dict[Column, Leaf]:
        return {Column(self.pool, i): x for i, x in enumerate(self.spec.leaves) if is_large(x)}

    def read(self, rows: Array) -> PyTree:
        small = iter(self.small.read(rows))
        return self.spec.unflatten(
            fetch(rows, Column(self.pool, i), leaf) if is_large(leaf) else next(small)
            for i, leaf in enumerate(self.spec.leaves)
        )

    def write(self, rows: Array, data: PyTree) -> Self:
        values = self.spec.structure.flatten_up_to(data)
        large = {
            column: Write(rows.ravel(), values[column.position].reshape(rows.size, *leaf.shape))
            for column, leaf in self.large.items()
            if values[column.position] is not None
        }
        others = [x for x, leaf in zip(values, self.spec.leaves, strict=True) if not is_large(leaf)]
        return self.replace(small=self.small.write(rows, others), writes=[*self.writes, large])


def tables_of(buffer: Buffer) -> list[Any]:
    return [core.table for core in buffer._router.cores]


def with_tables(buffer: Buffer, tables: list[Any]) -> Buffer:
    cores = (x.replace(table=table) for x, table in zip(buffer._router.cores, tables, strict=True))
    return buffer._with(buffer._router.replace(cores=tuple(cores)))


def take_writes(buffer: Buffer) -> tuple[Buffer, Writes]:
    """The buffer in its usual structure, and the writes that its tables had listed."""
    tables = tables_of(buffer)
    if not isinstance(tables[0], HostTable):
        return buffer, []
    writes = [write for table in tables for write in table.writes]
    return with_tables(buffer, [table.replace(writes=[]) for table in tables]), writes
