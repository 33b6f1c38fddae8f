"""A table whose large leaves lie on the host, each in a `Column`.

A compiled program reads them through a callback. It never sees them on the way in: each row of a
large leaf is replaced by its number in the input, its *ticket*. The program says to which row of
the table each ticket goes, and the host then copies the data there.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Leaf, Spec
from jaxreplay._src.memory import room
from jaxreplay._src.memory.columns import Column, Compressed
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import Change, Table
from jaxreplay._src.xla.callbacks import call_host
from jaxreplay._src.xla.dtypes import is_key
from jaxreplay._src.xla.indexing import NOWHERE

LARGE = 64  # bytes in a row; a smaller leaf takes little more room than the row's bookkeeping
_ALLOWANCE = 2**25  # bytes that may be added before the system is asked again how much is free

Name = tuple[int, int]  # of a large leaf: its pool, and its position in that pool's table


class Write(struct.PyTreeNode):
    rows: Array  # int32[n]: each a row of the table, or NOWHERE
    tickets: Array  # int32[n]
    name: Name = struct.field(pytree_node=False)
    sums: bool = struct.field(pytree_node=False)  # whether to add to what the rows hold


def is_large(shape: tuple[int, ...], dtype: Any) -> bool:
    return not is_key(dtype) and math.prod(shape) * dtype.itemsize >= LARGE


class HostLeaves:
    """The large leaves of one memory.

    Programs find them by their `number`. So memories can share compiled programs, and no cache of
    programs keeps the columns alive.
    """

    def __init__(self, columns: dict[Name, Column]) -> None:
        self.columns, self.number = columns, next(_numbers)
        self._grows = any(isinstance(x, Compressed) for x in columns.values())
        self._allowance = 0
        self._unfinished: list[tuple[Write, list[np.ndarray]]] = []
        _by_number[self.number] = self

    def admit(self, size: int) -> None:
        """Refuse `size` more bytes of rows, if their columns grow and the host is nearly full."""
        if self._grows:
            if size > self._allowance:
                room.require_free(2 * size + _ALLOWANCE)  # They are held twice for a moment.
                self._allowance = size + _ALLOWANCE
            self._allowance -= size

    def write(self, writes: list[Write], sources: list[np.ndarray]) -> None:
        """Tickets number the rows of all `sources` in turn."""
        self._unfinished += [(write, sources) for write in writes]
        self.finish()

    def finish(self) -> None:
        """The device has made these writes. So one that fails is tried again before a read."""
        while self._unfinished:
            write, sources = self._unfinished[0]
            rows, tickets, start = np.asarray(write.rows), np.asarray(write.tickets), 0
            for source in sources:
                own = (rows != NOWHERE) & (tickets >= start) & (tickets < start + len(source))
                if own.any():
                    is_all = len(own) == len(source) and own.all() and (np.diff(tickets) == 1).all()
                    column = self.columns[write.name]
                    new = rows[own], source if is_all else source[tickets[own] - start]
                    column.write(*_summed(column, *new) if write.sums else new)
                start += len(source)
            del self._unfinished[0]


def _summed(column: Column, rows: np.ndarray, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `rows`, and what each holds once its `data` is added."""
    distinct, places = np.unique(rows, return_inverse=True)
    totals = column.read(distinct)
    np.add.at(totals, places, data)
    return distinct, totals


_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, HostLeaves] = weakref.WeakValueDictionary()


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
    number: Array  # int32[]: of the `HostLeaves`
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
    def large(self) -> dict[Name, Leaf]:
        leaves = enumerate(self.spec.leaves)
        return {(self.pool, i): x for i, x in leaves if is_large(x.shape, x.dtype)}

    def split(self, data: PyTree) -> tuple[list[Any], dict[Name, Any]]:
        """The small leaves of `data`, and the large ones."""
        values, large = self.spec.structure.flatten_up_to(data), self.large
        small = [x for i, x in enumerate(values) if (self.pool, i) not in large]
        return small, {name: values[name[1]] for name in large}

    def read(self, rows: Array) -> PyTree:
        """JAX drops the callbacks for the leaves that the caller does not use."""
        leaves = self.small.read(rows)
        request = jnp.append(rows, self.number)  # Each argument of a callback has a cost.
        for name, leaf in self.large.items():
            # A callback's thread may have x64 off, so wide numbers come back as several words.
            parts = (leaf.dtype.itemsize // 4,) if leaf.dtype.itemsize > 4 else ()
            word, shape = np.dtype(np.uint32) if parts else leaf.dtype, (*leaf.shape, *parts)
            words = call_host(
                functools.partial(_fetch, name, self.rows), request, (rows.size, *shape), word
            )
            leaves.insert(name[1], words.view(leaf.dtype).reshape(rows.shape + leaf.shape))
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


def _fetch(name: Name, length: int, request: np.ndarray) -> np.ndarray:
    """The last axis of `request` holds the rows, and then the number of the `HostLeaves`."""
    column, rows = _by_number[request.item(-1)].columns[name], request[..., :-1].ravel()
    data = column.read(np.where(absent := (rows < 0) | (rows >= length), 0, rows))
    data[absent] = 0
    data = data.reshape(request[..., :-1].shape + data.shape[1:])
    return data[..., None].view(np.uint32) if data.itemsize > 4 else data


def take_writes(buffer: Buffer) -> tuple[Buffer, list[Write]]:
    """The buffer in its usual structure, and the writes that its tables had listed."""
    tables = state.tables(buffer)
    if not isinstance(tables[0], HostTable):
        return buffer, []
    writes = [write for table in tables for write in table.writes]
    return state.with_tables(buffer, [table.replace(writes=[]) for table in tables]), writes
