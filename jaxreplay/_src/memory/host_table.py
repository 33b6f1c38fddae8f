"""A table whose large leaves lie on the host, in NumPy arrays.

A compiled program reads them through a callback. It never sees them on the way in: each row of a
large leaf is replaced by a *ticket*, the program says to which row of the table each ticket goes,
and the host then copies the data there.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.buffers import rows as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Change, Table
from jaxreplay._src.inputs.spec import Leaf, Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import NOWHERE, is_key

LARGE = 64  # bytes in a row; a smaller leaf takes little more room than the row's bookkeeping


class Column(NamedTuple):
    """Names a large leaf."""

    pool: int
    position: int  # among the leaves of that pool's table


class Write(struct.PyTreeNode):
    rows: Array  # int32[n]: each a row of the table, or NOWHERE
    tickets: Array  # int32[n]
    column: Column = struct.field(pytree_node=False)
    sums: bool = struct.field(pytree_node=False)  # whether to add to what the rows hold


def is_large(shape: tuple[int, ...], dtype: Any) -> bool:
    return not is_key(dtype) and math.prod(shape) * dtype.itemsize >= LARGE


class Columns:
    """The large leaves of one memory, each `[rows, *leaf.shape]`.

    Programs find them by their `number`. So memories can share compiled programs, and no cache of
    programs keeps the arrays alive.
    """

    def __init__(self, arrays: dict[Column, np.ndarray]) -> None:
        self.arrays, self.number = arrays, next(_numbers)
        _by_number[self.number] = self

    def write(self, writes: list[Write], sources: list[np.ndarray]) -> None:
        """Tickets number the rows of all `sources`, which may hold the leaves as their bits."""
        for write in writes:
            rows, tickets, start = np.asarray(write.rows), np.asarray(write.tickets), 0
            for source in sources:
                own = (rows != NOWHERE) & (tickets >= start) & (tickets < start + len(source))
                if own.any():
                    array = self.arrays[write.column]
                    is_all = len(own) == len(source) and own.all() and (np.diff(tickets) == 1).all()
                    data = (source if is_all else source[tickets[own] - start]).view(array.dtype)
                    if write.sums:
                        np.add.at(array, rows[own], data)
                    else:
                        array[rows[own]] = data
                start += len(source)


_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, Columns] = weakref.WeakValueDictionary()


def with_tickets(change: Change, sources: list[np.ndarray]) -> Change:
    """`change`, with its large leaves moved to `sources`. A ticket numbers a row among those."""

    def ticketed(x: Any) -> Any:
        batch, shape = x.shape[: change.data_axes], x.shape[change.data_axes :]
        if not is_large(shape, x.dtype):
            return x
        start = sum(map(len, sources))
        sources.append(np.asarray(x).reshape(-1, *shape))
        tickets = np.arange(start, start + math.prod(batch), dtype=np.int32)
        return tickets.reshape(batch + (1,) * len(shape))

    if change.data_axes is None:
        return change
    return change.replace(args=(jax.tree.map(ticketed, change.args[0]), *change.args[1:]))


class HostTable(struct.PyTreeNode):
    """Stands in a buffer for a `Table`."""

    small: Table  # of a list of the other leaves
    number: Array  # int32[]: of the `Columns`
    writes: list[Write]  # that the host has yet to make, in order
    spec: Spec = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)
    pool: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, spec: Spec, rows: int, pool: int) -> Self:
        leaves = tuple(x for x in spec.leaves if not is_large(x.shape, x.dtype))
        small = Spec(jax.tree.structure([0] * len(leaves)), leaves)
        return cls(Table.zeros(small, rows), jnp.zeros((), jnp.int32), [], spec, rows, pool)

    @property
    def large(self) -> dict[Column, Leaf]:
        leaves = enumerate(self.spec.leaves)
        return {Column(self.pool, i): x for i, x in leaves if is_large(x.shape, x.dtype)}

    def split(self, data: PyTree) -> tuple[list[Any], dict[Column, Any]]:
        """The small leaves of `data`, and the large ones."""
        values, large = self.spec.structure.flatten_up_to(data), self.large
        small = [x for i, x in enumerate(values) if Column(self.pool, i) not in large]
        return small, {column: values[column.position] for column in large}

    def read(self, rows: Array) -> PyTree:
        """JAX drops the callbacks for the leaves that the caller does not use."""
        leaves = self.small.read(rows)
        request = jnp.append(rows, self.number)  # Each argument of a callback has a cost.
        for column, leaf in self.large.items():
            # A callback's thread may have x64 off, so wide numbers come back as several words.
            parts = (leaf.dtype.itemsize // 4,) if leaf.dtype.itemsize > 4 else ()
            word = np.dtype(np.uint32) if parts else leaf.dtype
            words = jax.pure_callback(
                functools.partial(_fetch, column),
                jax.ShapeDtypeStruct((rows.size, *leaf.shape, *parts), word),
                request,
                vmap_method="expand_dims",
            )
            leaves.insert(column.position, words.view(leaf.dtype).reshape(rows.shape + leaf.shape))
        return self.spec.unflatten(leaves)

    def write(self, rows: Array, data: PyTree) -> Self:
        """As `Table.write`, with tickets in place of the large leaves."""
        return self._changed(Table.write, rows, data)

    def accumulate(self, rows: Array, data: PyTree) -> Self:
        return self._changed(Table.accumulate, rows, data)

    def _changed(self, how: Callable[..., Table], rows: Array, data: PyTree) -> Self:
        (small, tickets), sums = self.split(data), how is Table.accumulate
        writes = [
            Write(rows.ravel(), x.ravel(), to, sums) for to, x in tickets.items() if x is not None
        ]
        return self.replace(small=how(self.small, rows, small), writes=self.writes + writes)


def _fetch(column: Column, request: Array) -> np.ndarray:
    """Runs inside a compiled program, so it must call no JAX.

    The last axis of `request` holds the rows, and then the number of the `Columns`.
    """
    numbers = np.asarray(request)
    array, wanted = _by_number[numbers.item(-1)].arrays[column], numbers[..., :-1]
    data = array.take(wanted.ravel(), 0, mode="clip")
    data[wanted.ravel() == NOWHERE] = 0
    data = data.reshape(wanted.shape + array.shape[1:])
    return data[..., None].view(np.uint32) if data.itemsize > 4 else data


def take_writes(buffer: Buffer) -> tuple[Buffer, list[Write]]:
    """The buffer in its usual structure, and the writes that its tables had listed."""
    tables = engine.tables(buffer)
    if not isinstance(tables[0], HostTable):
        return buffer, []
    writes = [write for table in tables for write in table.writes]
    return engine.with_tables(buffer, [table.replace(writes=[]) for table in tables]), writes
