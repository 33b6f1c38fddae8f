"""Saves and loads a memory in the ordinary format, whatever its store."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.host.owner import Owner
from jaxreplay._src.host.stores import Columns
from jaxreplay._src.host.tables import tables_of, with_tables
from jaxreplay._src.io.checkpoint import Notes, Outside, PathLike, load_split, save_split
from jaxreplay._src.io.members import placement
from jaxreplay._src.storage.table import Table


def save(path: PathLike, owner: Owner, notes: Notes) -> None:
    owner.flush()
    save_split(path, _inside(owner), _outside(owner, owner.columns), notes)


def load(path: PathLike, owner: Owner) -> Notes:
    """A memory that holds nothing makes room first, so that a buffer that ran can be resumed."""
    empty = owner.added == 0
    columns = owner.columns if empty else owner.store.allocate(owner.like)
    with _tables_freed(owner) if empty else contextlib.nullcontext():
        buffer, notes = load_split(path, _inside(owner), _outside(owner, columns))
        owner.hold(_joined(owner, buffer), columns)
    return notes


def _inside(owner: Owner) -> Buffer:
    """The buffer, with plain tables of what lies on the device."""
    buffer = owner.buffer
    if not owner.store.on_host:
        return buffer
    return with_tables(buffer, [table.small for table in tables_of(buffer)])


def _joined(owner: Owner, inside: Buffer) -> Buffer:
    if not owner.store.on_host:
        return inside
    pairs = zip(tables_of(owner.like), tables_of(inside), strict=True)
    return with_tables(inside, [table.replace(small=small) for table, small in pairs])


def _outside(owner: Owner, columns: Columns) -> Outside:
    if not owner.store.on_host:
        return Outside.nothing(owner.buffer)
    tables = tables_of(owner.like)
    whole = jax.eval_shape(lambda: [Table.zeros(x.spec, x.rows) for x in tables])
    by_core = [{x.position: columns[x] for x in table.large} for table in tables]
    return Outside(with_tables(owner.like, whole), by_core)


@contextlib.contextmanager
def _tables_freed(owner: Owner) -> Iterator[None]:
    """Delete the arrays of tables that hold nothing, and make any anew that is not replaced."""

    def renewed(x: Any) -> Any:
        return jnp.zeros(x.shape, x.dtype, device=placement(x)) if x.is_deleted() else x

    try:
        for array in jax.tree.leaves(tables_of(owner.buffer)):
            array.delete()
        yield
    finally:
        owner.hold(jax.tree.map(renewed, owner.buffer), {})
