"""Where a memory keeps its large leaves, and how a whole buffer moves in and out of there.

The functions that take an owner are tasks for it.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import resharding
from jaxreplay._src.checkpoints.locations import PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.reader import Checkpoint, reading
from jaxreplay._src.checkpoints.writer import Notes
from jaxreplay._src.constructors import item_buffer, sequence_buffer, transition_buffer
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.memory import room
from jaxreplay._src.memory.columns import WORTH_COMPRESSING, Column, Compressed, Plain, row_bytes
from jaxreplay._src.memory.folder import Folder
from jaxreplay._src.memory.host_table import HostLeaves, HostTable, Name, take_writes, with_tickets
from jaxreplay._src.memory.owner import Owner
from jaxreplay._src.memory.programs import copied
from jaxreplay._src.moving.moves import BufferSink
from jaxreplay._src.state import Change, Table, placement
from jaxreplay._src.xla.dtypes import from_key_bits
from jaxreplay._src.xla.indexing import NOWHERE

StoreName = Literal["device", "host", "compressed"]
Store = StoreName | Folder
Columns = dict[Name, Column]
Rows = Iterable[tuple[int, list[Any]]]  # chunks of a table: the first row, and the leaves as bits


def open_store(store: Any) -> Store:
    if isinstance(store, os.PathLike):
        return Folder(store)
    if isinstance(store, str) and store in ("device", "host", "compressed"):
        return store  # type: ignore[return-value]
    raise ValueError(
        f"store must be 'device', 'host', 'compressed', or a pathlib.Path to a folder for "
        f"memory-mapped files, got {store!r}."
    )


def close(store: Store) -> None:
    """Give up a folder now. A notebook keeps a traceback alive, and with it a failed memory."""
    if isinstance(store, Folder):
        store.close()


# Building


def build(store: Store, make: functools.partial[Buffer]) -> Owner:
    if store == "device":
        return Owner(_pinned(_on_device(make)), None)
    if (buffer := _empty(store, make)) is not None:
        columns = _allocate(store, buffer)
    else:
        with _beside(filled := _checked(make())):
            buffer, columns = _move_in(store, filled, 0)
    with _beside(buffer):
        return Owner(_pinned(_bound(buffer, host := HostLeaves(columns))), host)


def blank(like: Buffer) -> Buffer:
    """A buffer of zeros, which is good only for being replaced by a checkpoint's."""
    return resharding.zeros(like, state.Members.of(like))


def _on_device(make: functools.partial[Buffer]) -> Buffer:
    if make.func in (item_buffer, transition_buffer, sequence_buffer, blank):
        like = jax.eval_shape(make)
        if state.config_of(like).pools[0].axis_name is None:
            room.require_fit(like)
    # The arrays that existed before are the caller's, such as the pools of a mixture.
    theirs = {id(x): x for on in jax.extend.backend.backends() for x in jax.live_arrays(on)}
    try:
        buffer = jax.block_until_ready(_checked(make()))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise room.too_large_for_device(str(error).splitlines()[0]) from error
        raise
    with _beside(buffer):
        return jax.tree.map(
            lambda x: jnp.array(x) if id(x) in theirs or isinstance(x, np.ndarray) else x, buffer
        )


def _empty(store: Store, make: Callable[[], Buffer]) -> Buffer | None:
    """What `make` gives, without allocating its large leaves, if that is new and empty."""

    @jax.jit
    def without_large_leaves() -> Buffer | None:
        buffer = _checked(make())
        is_new = all(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(buffer))
        return _with_host_tables(buffer, 0) if is_new else None

    with contextlib.suppress(jax.errors.JAXTypeError):  # `make` looks at values, as in loading
        if (like := without_large_leaves.eval_shape()) is not None:
            _require_fit(store, like)
            if int((buffer := without_large_leaves()).added) == 0:
                return buffer
    return None


def _checked(buffer: Any) -> Buffer:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"make must return a buffer, got {type(buffer).__name__}.")
    state.require_unstacked(buffer)
    return buffer


def _kind_of_column(store: Store, leaf: Leaf) -> Callable[[int, Leaf], Column]:
    if isinstance(store, Folder):
        return store.column
    return Compressed if store == "compressed" and row_bytes(leaf) >= WORTH_COMPRESSING else Plain


def _require_fit(store: Store, like: Buffer) -> None:
    """Plain columns take their memory only as they fill, which would get the run killed then."""
    leaves = [(table.rows, x) for table in state.tables(like) for x in table.large.values()]
    plain = [rows * row_bytes(x) for rows, x in leaves if _kind_of_column(store, x) is Plain]
    room.require_fit(like, sum(plain))


def _allocate(store: Store, buffer: Buffer) -> Columns:
    return {
        name: _kind_of_column(store, leaf)(table.rows, leaf)
        for table in state.tables(buffer)
        for name, leaf in table.large.items()
    }


def _with_host_tables(buffer: Buffer, first_pool: int) -> Buffer:
    """The same bookkeeping, over blank host tables."""
    if state.config_of(buffer).pools[0].axis_name is not None:
        raise ValueError(
            "a sharded buffer lives on its devices, so it needs store='device'. To hold more than "
            "they can, leave out jaxreplay.sharded."
        )
    tables = enumerate(state.tables(buffer), first_pool)
    return state.with_tables(buffer, [HostTable.zeros(x.spec, x.rows, i) for i, x in tables])


def _bound(buffer: Buffer, host: HostLeaves) -> Buffer:
    """`buffer`, with host tables that read from `host`."""
    number, where = np.int32(host.number), placement(jax.tree.leaves(buffer)[-1])
    tables = [x.replace(number=jax.device_put(number, where)) for x in state.tables(buffer)]
    return state.with_tables(buffer, tables)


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


# Whole buffers, in and out


def snapshot(owner: Owner) -> Buffer:
    if owner.host is None:
        return owner.finished(copied(owner.buffer))

    def blank_tables() -> list[Table]:
        return [Table.zeros(x.spec, x.rows) for x in state.tables(owner.like)]

    room.require_fit(jax.eval_shape(blank_tables))
    tables = blank_tables()
    for pool in range(len(tables)):
        for start, leaves in _rows_of(owner.buffer, pool):
            tables[pool] = jax.block_until_ready(_write(tables[pool], start, leaves))
    return state.with_tables(copied(state.with_tables(owner.buffer, None)), tables)


def replace_pool(owner: Owner, store: Store, name: str, pool: Buffer) -> None:
    def mixture_with(pool: Buffer) -> Buffer:
        new = jax.block_until_ready(owner.buffer.with_pool(name, pool))  # type: ignore[attr-defined]
        return _placed(new, owner.like)

    if owner.host is None:
        return owner.hold(mixture_with(copied(pool)), None)
    pool, columns = _move_in(store, pool, owner.config.position(name))
    host = HostLeaves(owner.host.columns | columns)
    return owner.hold(_bound(mixture_with(pool), host), host)


def load(owner: Owner, store: Store, path: PathLike, checks_gamma: bool) -> Notes:
    """The old contents stay until all of the new ones have been read."""

    def read(checkpoint: Checkpoint) -> tuple[Buffer, HostLeaves | None, Notes]:
        checkpoint.check(owner.buffer if checks_gamma else owner.like)
        if owner.host is None:
            _free_tables_if_empty(owner)
            return resharding.load_onto(checkpoint, owner.like), None, checkpoint.notes
        # Files take their room on the disk at once, so those that hold nothing are used again.
        reuses = isinstance(store, Folder) and _is_new(owner)
        columns = owner.host.columns if reuses else _allocate(store, owner.like)
        if resharding.has_other_shards(checkpoint, owner.like):
            empty = resharding.emptied(checkpoint, owner.like)
            empty = _with_host_tables(state.with_tables(empty, state.tables(owner.like)), 0)
            sink = _HostSink(_placed(empty, owner.like), HostLeaves(columns))
            resharding.deal(checkpoint, sink, Team())
            return sink.buffer, sink.host, checkpoint.notes
        buffer, tables = checkpoint.bookkeeping(owner.like), state.tables(owner.like)
        for i, like in enumerate(tables):
            table = HostTable.zeros(like.spec, like.rows, i)
            tables[i] = _filled(store, table, columns, checkpoint.chunks(owner.like, i))
        buffer, host = _placed(state.with_tables(buffer, tables), owner.like), HostLeaves(columns)
        return _bound(buffer, host), host, checkpoint.notes

    def renewed(x: Any, like: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype, device=like.sharding) if x.is_deleted() else x

    try:
        buffer, host, notes = reading(path, read, Team.of(owner.like))
    except BaseException:
        owner.hold(jax.tree.map(renewed, owner.buffer, owner.like), owner.host)
        raise
    owner.hold(buffer, host)
    return notes


class _HostSink(BufferSink):
    """Fills a buffer of host tables that no memory holds yet."""

    def __init__(self, buffer: Buffer, host: HostLeaves) -> None:
        super().__init__(_bound(buffer, host))
        self.host = host
        self._apply = jax.jit(lambda *args: take_writes(state.apply(*args)), donate_argnums=0)

    def write(self, change: Change) -> None:
        sources: list[np.ndarray] = []
        change = with_tickets(change, sources)
        self.host.admit(sum(x.nbytes for x in sources))
        self.buffer, writes = self._apply(self.buffer, change)
        self.host.write(writes, sources)


def _is_new(owner: Owner) -> bool:
    return not any(owner.counts())


def _free_tables_if_empty(owner: Owner) -> None:
    """Make room for a load, so that a buffer that fitted once can be resumed."""
    if _is_new(owner):
        for array in jax.tree.leaves(state.tables(owner.buffer)):
            array.delete()


def _placed(buffer: Buffer, like: Buffer) -> Buffer:
    return jax.tree.map(lambda x, like: jax.device_put(x, like.sharding), buffer, like)


def _move_in(store: Store, buffer: Buffer, first_pool: int) -> tuple[Buffer, Columns]:
    """A copy of a pure buffer, with its large leaves in new columns."""
    new = copied(_with_host_tables(buffer, first_pool))
    _require_fit(store, new)
    columns, tables = _allocate(store, new), enumerate(state.tables(new))
    filled = [_filled(store, table, columns, _rows_of(buffer, i)) for i, table in tables]
    return state.with_tables(new, filled), columns


def _filled(store: Store, table: HostTable, columns: Columns, chunks: Rows) -> HostTable:
    """`table` with the small leaves of `chunks`. The large ones go to `columns`."""
    for start, leaves in chunks:
        small, large = table.split(table.spec.unflatten(leaves))
        table = table.replace(small=_write(jax.block_until_ready(table.small), start, small))
        for name, data in large.items():
            if not isinstance(store, Folder):
                room.require_free(data.nbytes)
            rows = np.arange(start, min(start + len(data), table.rows))
            columns[name].write(rows, np.asarray(data)[: len(rows)])
    return table


def _rows_of(buffer: Buffer, pool: int) -> Iterator[tuple[int, list[Any]]]:
    table = state.tables(buffer)[pool]
    for start in (chunks := state.Chunks(table.rows, table.spec.nbytes)):
        rows = np.arange(start, start + chunks.size, dtype=np.int32)
        yield start, state.read_rows(buffer, pool, np.where(rows < table.rows, rows, NOWHERE))


@functools.partial(jax.jit, donate_argnums=0)
def _write(table: Table, start: Any, leaves: list[Any]) -> Table:
    """Write consecutive rows, of which the last may lie past the table's end."""
    if not leaves:
        return table
    rows = start + jnp.arange(len(leaves[0]), dtype=jnp.int32)
    pairs = zip(leaves, table.spec.leaves, strict=True)
    data = table.spec.unflatten(from_key_bits(x, leaf.dtype) for x, leaf in pairs)
    return table.write(jnp.where(rows < table.rows, rows, NOWHERE), data)
