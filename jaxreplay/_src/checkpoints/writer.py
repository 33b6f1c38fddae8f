"""Writes a checkpoint: a buffer's rows, its other logical arrays, and then the manifest."""

import contextlib
import functools
from typing import Any

import jax
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Members, State
from jaxreplay._src.checkpoints import arrays, containers, folders, formats
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.locations import Location, PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.tables import RowReader, TableFiles
from jaxreplay._src.xla.arrays import key_bits

Notes = dict[str, Any]  # JSON that is saved beside a buffer
_LONGEST_CHUNK = 2**22  # along each axis of an array that holds no rows


def save_rows(path: PathLike, buffer: Buffer, read: RowReader, notes: Notes, quietly: bool) -> None:
    """Save the bookkeeping of `buffer`, with the rows that `read` gives.

    `read` is called in order of pool and row, and only for the chunks with a held row. What it
    returns must not change before the save ends. If `quietly`, no progress is shown: a signal
    handler that saves may have interrupted the user's own bar, and would wait for its lock forever.
    """
    root, team = Location.of(path, reading=False), Team.of(buffer)
    pools, settings = rows.settings(buffer), formats.settings(buffer)
    described = {
        "settings": settings,
        "containers": [containers.describe(pool.example) for pool in pools],
        "notes": notes,
    } | ({} if pools[0].axis_name is None else {"axis": pools[0].axis_name})
    members = Members.of(buffer)
    states, named = exported(members, rows.with_tables(buffer, [None] * len(pools)))
    tables, names = [], []
    for i, (prefix, own) in enumerate(formats.by_pool(settings).items()):
        cursors = (team.fetch(states[i][f"storage-{x}"]) for x in ("head", "held"))
        tables.append(TableFiles(members, pools[i].stored, pools[i].capacity, *cursors))
        names.append([prefix + x for x in formats.row_names(pools[i].stored, own)])
        named |= {prefix + name: x for name, x in states[i].items()}

    with contextlib.ExitStack() as turn:
        with team.together():
            fresh = turn.enter_context(folders.replacing(root)) if team.leads else ""
        folder = root / team.gather(fresh)[0]
        with team.together():
            _write_whole(folder, named)
            for i, table in enumerate(tables):
                table.save(functools.partial(read, i), [folder / x for x in names[i]], quietly)
        with team.together(), turn:
            if team.leads:
                of_rows = [own[i] for own, x in zip(names, tables, strict=True) for i in x.each]
                folders.commit(root, fresh, [*named, *of_rows], described)


@functools.partial(jax.jit, static_argnums=0)
def exported(members: Members, buffer: Buffer) -> tuple[list[State], State]:
    """The logical arrays but for the rows, with keys as their bits: each pool's, and the rest."""
    return jax.tree.map(key_bits, rows.export(buffer, members))


def _write_whole(folder: Location, named: State) -> None:
    def create(name: str, x: Array) -> ArrayFile:
        chunk = tuple(min(n, _LONGEST_CHUNK) for n in x.sharding.shard_shape(x.shape))
        return ArrayFile.create(folder / name, x.shape, x.dtype, chunk)

    with arrays.Writes() as writes:
        writes.start([(create(name, x), x, ()) for name, x in named.items()])
