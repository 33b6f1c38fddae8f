"""Where a memory keeps its rows, and how a pure buffer moves in and out of there."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.constructors import item_buffer, sequence_buffer, transition_buffer
from jaxreplay._src.host.folder import Folder
from jaxreplay._src.host.tables import (
    Column,
    HostTable,
    Writes,
    tables_of,
    with_tables,
)
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import NOWHERE

Columns = dict[Column, np.ndarray]  # each [rows, *leaf.shape]
_CHUNK_BYTES, _ALIGNMENT = 2**24, 64


def open_store(store: Any) -> "Store":
    if isinstance(store, os.PathLike):
        return HostStore(Folder(store))
    if isinstance(store, str) and store in ("device", "host"):
        return Store() if store == "device" else HostStore(None)
    raise ValueError(
        f"store must be 'device', 'host', or a pathlib.Path to a folder for memory-mapped files, "
        f"got {store!r}."
    )


class Store:
    """Keeps everything on the device. Each method returns a buffer that nobody else holds."""

    on_host = False

    def __repr__(self) -> str:
        return "'device'"

    def close(self) -> None:
        """Give up what another memory may want."""

    def build(self, make: functools.partial[Buffer]) -> tuple[Buffer, Columns]:
        if make.func in (item_buffer, transition_buffer, sequence_buffer):
            _check_room(jax.eval_shape(make))
        # The arrays that existed before are the caller's, such as the pools of a mixture.
        theirs = {id(x): x for x in jax.live_arrays()}
        try:
            buffer = jax.block_until_ready(_checked(make()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise _too_large(str(error).splitlines()[0]) from error
            raise
        return jax.tree.map(lambda x: jnp.copy(x) if id(x) in theirs else x, buffer), {}

    def allocate(self, buffer: Buffer) -> Columns:
        """Blank arrays for the leaves that lie on the host."""
        return {}

    def move_in(self, buffer: Buffer, pool: int = 0) -> tuple[Buffer, Columns]:
        """A copy of a pure buffer, whose first core is to be at the position `pool`."""
        return _copy(buffer), {}

    def move_out(self, buffer: Buffer, columns: Columns) -> Buffer:
        return _copy(buffer)


class HostStore(Store):
    """Keeps the large leaves in NumPy arrays, which may be mapped from a folder's files."""

    on_host = True

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return repr("host" if self._folder is None else self._folder.path)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()

    def build(self, make: functools.partial[Buffer]) -> tuple[Buffer, Columns]:
        # Under jit, the tables that we replace are never allocated.
        build = jax.jit(lambda: _emptied(_checked(make()), 0))
        try:
            like = jax.eval_shape(build)
        except jax.errors.JAXTypeError:  # `make` looks at values, as in loading data
            return self.move_in(_checked(make()))
        columns = self.allocate(like)
        buffer = build()
        return (buffer, columns) if int(buffer.added) == 0 else self.move_in(make())

    def allocate(self, buffer: Buffer) -> Columns:
        return {
            column: self._zeros(table.rows, leaf)
            for table in tables_of(buffer)
            for column, leaf in table.large.items()
        }

    def _zeros(self, rows: int, leaf: Leaf) -> np.ndarray:
        if self._folder is not None:
            return self._folder.zeros((rows, *leaf.shape), leaf.dtype)
        try:
            return np.zeros((rows, *leaf.shape), leaf.dtype)
        except MemoryError as error:
            raise MemoryError(
                f"the buffer is too large for the host's memory. {error}. Keep it on disk, with "
                f"store=pathlib.Path(folder), or lower the capacity."
            ) from error

    def move_in(self, buffer: Buffer, pool: int = 0) -> tuple[Buffer, Columns]:
        new = _copy(_emptied(buffer, pool))
        columns = self.allocate(new)

        def moved(source: Table, table: HostTable) -> HostTable:
            for rows in _chunks(source):
                table, writes = _write(table, rows, _read(source, rows))
                scatter(columns, writes)
            return table

        return with_tables(new, list(map(moved, tables_of(buffer), tables_of(new)))), columns

    def move_out(self, buffer: Buffer, columns: Columns) -> Buffer:
        def moved(source: HostTable) -> Table:
            table = Table.zeros(source.spec, source.rows)
            for rows in _chunks(source):
                data = _read(source.small, rows)
                for column in source.large:
                    data.insert(column.position, gather(columns, column, rows))
                table, _ = jax.block_until_ready(_write(table, rows, source.spec.unflatten(data)))
            return table

        tables = tables_of(buffer)
        _check_room(jax.eval_shape(lambda: [Table.zeros(x.spec, x.rows) for x in tables]))
        rest = _copy(with_tables(buffer, [None] * len(tables)))
        return with_tables(rest, list(map(moved, tables)))


def gather(columns: Columns, column: Column, rows: np.ndarray) -> np.ndarray:
    """The data in `rows`, aligned so that JAX on a CPU takes it without another copy."""
    array = columns[column]
    size = rows.size * array[0].nbytes
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    out = room[start : start + size].view(array.dtype).reshape(rows.shape + array.shape[1:])
    return array.take(rows, axis=0, out=out, mode="clip")


def scatter(columns: Columns, writes: Writes) -> None:
    """Of several writes to one row, NumPy keeps the last."""
    for write in writes:
        for column, arrays in write.items():
            rows, data = map(np.asarray, arrays)
            kept = rows != NOWHERE
            columns[column][rows[kept]] = data[kept]


def _checked(buffer: Any) -> Buffer:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"make must return a buffer, got {type(buffer).__name__}.")
    buffer._require("ReplayMemory")
    return buffer


def _emptied(buffer: Buffer, pool: int) -> Buffer:
    """The same bookkeeping, over blank host tables."""
    if buffer._router.cores[0].axis_name is not None:
        raise ValueError(
            "a sharded buffer lives on its devices, so it needs store='device'. To hold more than "
            "they can, leave out jaxreplay.sharded."
        )
    tables = enumerate(tables_of(buffer), pool)
    return with_tables(buffer, [HostTable.zeros(x.spec, x.rows, i) for i, x in tables])


def _bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _check_room(like: PyTree) -> None:
    """A CPU would grant more than it has, and have the process killed for using it."""
    limit = (jnp.zeros(()).devices().pop().memory_stats() or {}).get("bytes_limit")
    limit = limit or psutil.virtual_memory().total
    if _bytes(like) > limit:
        raise _too_large(f"it takes {_bytes(like) / 1e9:,.1f} GB of {limit / 1e9:,.1f}")


def _too_large(detail: str) -> MemoryError:
    return MemoryError(
        f"the buffer is too large for the device: {detail}. A ReplayMemory keeps its large leaves "
        f"in the host's memory with store='host', and on disk with store=pathlib.Path(folder); "
        f"memory.save then writes it out without a snapshot."
    )


def _chunks(table: Table | HostTable) -> Any:
    """All rows, in pieces of one size. The last piece may overlap the one before."""
    size = min(table.rows, max(1, _CHUNK_BYTES // max(1, _bytes(table.spec.abstract()))))
    for start in range(0, table.rows, size):
        yield np.arange(size, dtype=np.int32) + min(start, table.rows - size)


_copy: Callable[[Buffer], Buffer] = jax.jit(lambda buffer: jax.tree.map(jnp.copy, buffer))
_read = jax.jit(lambda table, rows: table.read(rows))


@functools.partial(jax.jit, donate_argnums=0)
def _write(table: Any, rows: Any, data: PyTree) -> tuple[Any, Writes]:
    table = table.write(rows, data)
    return (table.replace(writes=[]), table.writes) if isinstance(table, HostTable) else (table, [])
