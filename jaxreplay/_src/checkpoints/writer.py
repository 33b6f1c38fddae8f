"""Writes a checkpoint: a buffer's rows, its other logical arrays, and then the manifest."""

import contextlib
import functools
from typing import Any

from jax import Array

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import arrays, folders, formats
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.locations import Location, PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.tables import RowReader, TableFiles
from jaxreplay._src.xla.dtypes import key_bits

Notes = dict[str, Any]  # JSON that is saved beside a buffer
_LONGEST_CHUNK = 2**22  # along each axis of an array that holds no rows


def save_rows(path: PathLike, buffer: Buffer, read: RowReader, notes: Notes, quietly: bool) -> None:
    """Save the bookkeeping of `buffer`, with the rows that `read` gives.

    `read` is called in order of pool and row, and only for the chunks with a held row. What it
    returns must not change before the save ends. If `quietly`, no progress is shown: a signal
    handler that saves may have interrupted the user's own bar, and would wait for its lock forever.
    """
    root, team = Location.of(path, reading=False), Team.of(buffer)
    config, members = state.config_of(buffer), state.Members.of(buffer)
    described = formats.manifest_of(buffer) | {"notes": notes}
    named = {name: key_bits(x) for name, x in state.to_arrays(buffer).items()}
    tables, names = [], []
    for i, pool in enumerate(config.pools):
        cursors = (team.fetch(named[f"{config.prefix(i)}storage-{x}"]) for x in ("head", "held"))
        tables.append(TableFiles(members, pool, *cursors))
        names.append(formats.row_names(pool.stored, described["settings"], i))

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


def _write_whole(folder: Location, named: state.Arrays) -> None:
    def create(name: str, x: Array) -> ArrayFile:
        chunk = tuple(min(n, _LONGEST_CHUNK) for n in x.sharding.shard_shape(x.shape))
        return ArrayFile.create(folder / name, x.shape, x.dtype, chunk)

    with arrays.Writes() as writes:
        writes.start([(create(name, x), x, ()) for name, x in named.items()])
