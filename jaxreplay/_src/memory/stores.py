"""Where a memory keeps its rows, and how a buffer moves in and out of there."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import psutil

from jaxreplay._src.buffers import rows as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Table, placement
from jaxreplay._src.checkpoints.checkpoint import Notes, Outside, PathLike, load_split, save_split
from jaxreplay._src.constructors import item_buffer, sequence_buffer, transition_buffer
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.memory.folder import Folder
from jaxreplay._src.memory.host_table import Columns, HostTable
from jaxreplay._src.memory.owner import Owner
from jaxreplay._src.records import PyTree

_CHUNK_BYTES = 2**24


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
    """Keeps everything on the device. The methods that take an owner are tasks for it."""

    def __repr__(self) -> str:
        return "'device'"

    def close(self) -> None:
        """Give up what another memory may want."""

    def build(self, make: functools.partial[Buffer]) -> Owner:
        if make.func in (item_buffer, transition_buffer, sequence_buffer):
            _check_room(jax.eval_shape(make))
        # The arrays that existed before are the caller's, such as the pools of a mixture.
        theirs = {id(x): x for on in jax.extend.backend.backends() for x in jax.live_arrays(on)}
        try:
            buffer = jax.block_until_ready(_checked(make()))
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise _too_large(str(error).splitlines()[0]) from error
            raise
        with _beside(buffer):
            own = jax.tree.map(
                lambda x: jnp.array(x) if id(x) in theirs or isinstance(x, np.ndarray) else x,
                buffer,
            )
        return Owner(_pinned(own), None)

    def snapshot(self, owner: Owner) -> Buffer:
        return owner.finished(_copy(owner.buffer))

    def replace_pool(self, owner: Owner, name: str, pool: Buffer) -> None:
        owner.hold(_with_pool(owner, name, _copy(pool)), None)

    def save(self, owner: Owner, path: PathLike, notes: Notes) -> None:
        save_split(path, owner.buffer, Outside.nothing(owner.buffer), notes, quietly=True)

    def load(self, owner: Owner, path: PathLike) -> Notes:
        with _tables_freed_if_empty(owner):
            buffer, notes = load_split(path, owner.like, Outside.nothing(owner.like))
            owner.hold(buffer, None)
        return notes


class HostStore(Store):
    """Keeps the large leaves in NumPy arrays, which may be mapped from a folder's files."""

    def __init__(self, folder: Folder | None) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return repr("host" if self._folder is None else self._folder.path)

    def close(self) -> None:
        if self._folder is not None:
            self._folder.close()

    def build(self, make: functools.partial[Buffer]) -> Owner:
        if (buffer := self._empty(make)) is not None:
            columns = self._allocate(buffer)
        else:
            with _beside(filled := _checked(make())):
                buffer, columns = self._move_in(filled, 0)
        with _beside(buffer):
            return Owner(_pinned(_bound(buffer, columns)), columns)

    def _empty(self, make: Callable[[], Buffer]) -> Buffer | None:
        """What `make` gives, without allocating its large leaves, if that is new and empty."""

        def without_large_leaves() -> Buffer | None:
            buffer = _checked(make())
            is_new = all(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(buffer))
            return _with_host_tables(buffer, 0) if is_new else None

        with contextlib.suppress(jax.errors.JAXTypeError):  # `make` looks at values, as in loading
            if (buffer := jax.jit(without_large_leaves)()) is not None and int(buffer.added) == 0:
                return buffer
        return None

    def _allocate(self, buffer: Buffer) -> Columns:
        tables = engine.tables(buffer)
        return Columns(
            {to: self._zeros(x.rows, leaf) for x in tables for to, leaf in x.large.items()}
        )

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

    def _move_in(self, buffer: Buffer, first_pool: int) -> tuple[Buffer, Columns]:
        """A copy of a pure buffer, with its large leaves in new columns."""
        new = _copy(_with_host_tables(buffer, first_pool))
        columns = self._allocate(new)

        def moved(source: Table, table: HostTable) -> HostTable:
            for rows in _chunks(source):
                small, large = table.split(_read(source, rows))
                table = table.replace(small=_write(table.small, rows, small))
                for column, data in large.items():
                    columns.arrays[column][rows] = data
            return table

        tables = list(map(moved, engine.tables(buffer), engine.tables(new)))
        return engine.with_tables(new, tables), columns

    def snapshot(self, owner: Owner) -> Buffer:
        def moved(source: HostTable) -> Table:
            table = Table.zeros(source.spec, source.rows)
            for rows in _chunks(source):
                table = jax.block_until_ready(_write(table, rows, _read(source, rows)))
            return table

        tables = engine.tables(owner.buffer)
        _check_room(_whole(owner))
        rest = _copy(engine.with_tables(owner.buffer, [None] * len(tables)))
        return engine.with_tables(rest, list(map(moved, tables)))

    def replace_pool(self, owner: Owner, name: str, pool: Buffer) -> None:
        assert owner.columns is not None
        pool, new = self._move_in(pool, engine.position(owner.like, name))
        columns = Columns(owner.columns.arrays | new.arrays)
        owner.hold(_bound(_with_pool(owner, name, pool), columns), columns)

    def save(self, owner: Owner, path: PathLike, notes: Notes) -> None:
        outside = _outside(owner, owner.columns)
        save_split(path, _small_part(owner.buffer), outside, notes, quietly=True)

    def load(self, owner: Owner, path: PathLike) -> Notes:
        columns = self._allocate(owner.like) if owner.added else owner.columns
        assert columns is not None
        with _tables_freed_if_empty(owner):
            buffer, notes = load_split(path, _small_part(owner.like), _outside(owner, columns))
            pairs = zip(engine.tables(owner.like), engine.tables(buffer), strict=True)
            tables = [table.replace(small=small) for table, small in pairs]
            owner.hold(_bound(engine.with_tables(buffer, tables), columns), columns)
        return notes


def _checked(buffer: Any) -> Buffer:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"make must return a buffer, got {type(buffer).__name__}.")
    engine.require_unstacked(buffer)
    return buffer


def _beside(buffer: Buffer) -> contextlib.AbstractContextManager[Any]:
    """A context in which new arrays are made on the buffer's device."""
    leaf = jax.tree.leaves(buffer)[0]
    if not isinstance(leaf, jax.Array):
        return contextlib.nullcontext()
    return jax.default_device(leaf.addressable_shards[0].device)


def _pinned(buffer: Buffer) -> Buffer:
    """`buffer`, bound to its device unless that is the first, to which JAX moves unbound arrays."""
    leaves = jax.tree.leaves(buffer)
    device, *others = next((x for x in leaves if placement(x)), leaves[0]).devices()
    is_free = device == jax.local_devices()[0] and not any(map(placement, leaves))
    return buffer if others or is_free else jax.device_put(buffer, device)


def _with_pool(owner: Owner, name: str, pool: Buffer) -> Buffer:
    """The owner's mixture with another pool, which is placed as the old one was."""
    new = jax.block_until_ready(owner.buffer.with_pool(name, pool))  # type: ignore[attr-defined]
    return jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), new, owner.like)


@contextlib.contextmanager
def _tables_freed_if_empty(owner: Owner) -> Iterator[None]:
    """Make room for a load, so that a buffer that fitted once can be resumed."""

    def renewed(x: Any, like: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype, device=like.sharding) if x.is_deleted() else x

    try:
        if owner.added == 0:
            for table in engine.tables(owner.buffer):
                for array in jax.tree.leaves(getattr(table, "small", table)):
                    array.delete()
        yield
    finally:
        owner.hold(jax.tree.map(renewed, owner.buffer, owner.like), owner.columns)


def _with_host_tables(buffer: Buffer, first_pool: int) -> Buffer:
    """The same bookkeeping, over blank host tables."""
    if engine.settings(buffer)[0].axis_name is not None:
        raise ValueError(
            "a sharded buffer lives on its devices, so it needs store='device'. To hold more than "
            "they can, leave out jaxreplay.sharded."
        )
    tables = enumerate(engine.tables(buffer), first_pool)
    return engine.with_tables(buffer, [HostTable.zeros(x.spec, x.rows, i) for i, x in tables])


def _bound(buffer: Buffer, columns: Columns) -> Buffer:
    """`buffer`, with host tables that read from `columns`."""
    number, where = np.int32(columns.number), placement(jax.tree.leaves(buffer)[-1])
    tables = [x.replace(number=jax.device_put(number, where)) for x in engine.tables(buffer)]
    return engine.with_tables(buffer, tables)


def _small_part(buffer: Buffer) -> Buffer:
    """`buffer`, with plain tables of what lies on the device."""
    return engine.with_tables(buffer, [table.small for table in engine.tables(buffer)])


def _whole(owner: Owner) -> list[Table]:
    """The abstract tables that would hold all of a host store's leaves."""
    return jax.eval_shape(lambda: [Table.zeros(x.spec, x.rows) for x in engine.tables(owner.like)])


def _outside(owner: Owner, columns: Any) -> Outside:
    tables = engine.tables(owner.like)
    by_pool = [{x.position: columns.arrays[x] for x in table.large} for table in tables]
    return Outside(engine.with_tables(owner.like, _whole(owner)), by_pool)


def _check_room(like: PyTree) -> None:
    """A CPU would grant more than it has, and have the process killed for using it."""
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(like))
    stats = jax.device_put(np.int32(0)).devices().pop().memory_stats() or {}
    if size > (limit := stats.get("bytes_limit") or psutil.virtual_memory().total):
        raise _too_large(f"it takes {size / 1e9:,.1f} GB of {limit / 1e9:,.1f}")


def _too_large(detail: str) -> MemoryError:
    return MemoryError(
        f"the buffer is too large for the device: {detail}. A ReplayMemory keeps its large leaves "
        f"in the host's memory with store='host', and on disk with store=pathlib.Path(folder); "
        f"memory.save then writes it out without a snapshot."
    )


def _chunks(table: Table | HostTable) -> Iterator[np.ndarray]:
    """All rows, in pieces of one size. The last piece may overlap the one before."""
    size = min(table.rows, max(1, _CHUNK_BYTES // max(1, table.spec.nbytes)))
    for start in range(0, table.rows, size):
        yield np.arange(size, dtype=np.int32) + min(start, table.rows - size)


_copy: Callable[[Buffer], Buffer] = jax.jit(lambda buffer: jax.tree.map(jnp.copy, buffer))
_read = jax.jit(lambda table, rows: table.read(rows))
_write = jax.jit(lambda table, rows, data: table.write(rows, data), donate_argnums=0)
