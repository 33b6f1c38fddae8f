"""A buffer's logical content as named arrays: its tables' rows, and what it exports.

`buffer` has the tables that are really read or written. `whole` is the ordinary buffer, whose
tables also have the leaves in `columns`.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Members, State, Table
from jaxreplay._src.checkpoints import arrays, folders, format1, formats
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.folders import Manifest
from jaxreplay._src.checkpoints.tables import Columns, TableFiles
from jaxreplay._src.xla.arrays import from_key_bits, key_bits

B = TypeVar("B", bound=Buffer)
_LONGEST_CHUNK = 2**22


class Content(NamedTuple):
    tables: list[Table]
    states: list[State]  # of each pool, with keys as their bits
    shared: State


def write(
    folder: Path, buffer: Buffer, whole: Buffer, columns: Sequence[Columns], quietly: bool
) -> None:
    members, settings = Members.of(buffer), formats.by_pool(formats.settings(whole))
    states, named = _export(members, buffer)
    for i, (prefix, own) in enumerate(settings.items()):
        table = rows.tables(whole)[i]
        paths = [folder / (prefix + x) for x in formats.row_names(table.spec, own)]
        TableFiles(members, table).save(rows.tables(buffer)[i], columns[i], paths, quietly)
        named |= {prefix + name: x for name, x in states[i].items()}

    def create(name: str, x: Array) -> ArrayFile:
        chunk = tuple(min(n, _LONGEST_CHUNK) for n in x.sharding.shard_shape(x.shape))
        return ArrayFile.create(folder / name, x.shape, x.dtype, chunk)

    with arrays.Writes() as writes:
        writes.start([(create(name, x), x, ()) for name, x in named.items()])


def read(
    root: Path, manifest: Manifest, buffer: Buffer, whole: Buffer, columns: Sequence[Columns]
) -> Content:
    """Read everything from the files. Their shapes are checked before any memory is taken."""
    members, files = Members.of(buffer), _open(root, manifest)
    settings = formats.by_pool(manifest["settings"])

    def file(name: str, like: Any) -> ArrayFile:
        if name not in files:
            raise ValueError(f"{root} is damaged: it lacks the array {name!r}.")
        return files[name].expect(like)

    def present(prefix: str, wanted: dict[str, Any]) -> State:
        """An array that came with a later release may be absent, and then has a default."""
        found = {name: x for name, x in wanted.items() if prefix + name in files}
        return {k: file(prefix + k, x).onto(members.sharding, x) for k, x in found.items()}

    tables = []
    for (prefix, own), table in zip(settings.items(), rows.tables(whole), strict=True):
        form, names = TableFiles(members, table), formats.row_names(table.spec, own)
        tables.append(
            (form, {i: file(prefix + names[i], form.array(i, form.rows)) for i in form.each})
        )
    wanted, shared = _export.eval_shape(members, buffer)
    states, shared = list(map(present, settings, wanted)), present("", shared)
    if any(columns):  # They are overwritten in place, so nothing may fail after that has begun.
        for form, found in tables:
            form.verify(found)
    likes = rows.tables(buffer)
    loaded = [form.load(likes[i], columns[i], found) for i, (form, found) in enumerate(tables)]
    return Content(loaded, states, shared)


def restore(like: B, content: Content) -> B:
    members, bare = Members.of(like), rows.with_tables(like, [None] * len(content.tables))
    types, _ = jax.eval_shape(lambda x: rows.export(x, members), bare)

    def restored(states: list[State], shared: State) -> B:
        pairs = zip(states, types, strict=True)
        states = [{k: from_key_bits(x, of[k].dtype) for k, x in own.items()} for own, of in pairs]
        try:
            return rows.restore(bare, members, states, shared)
        except KeyError as error:
            raise ValueError(f"the checkpoint is damaged: it lacks the array {error}.") from error

    new = jax.jit(restored, out_shardings=members.placements(bare))(content.states, content.shared)
    return rows.with_tables(new, content.tables)


@functools.partial(jax.jit, static_argnums=0)
def _export(members: Members, buffer: Buffer) -> tuple[list[State], State]:
    return jax.tree.map(key_bits, rows.export(buffer, members))


def _open(root: Path, manifest: Manifest) -> dict[str, ArrayFile]:
    folders.check_files(root, manifest)
    folder = root / manifest["folder"]
    if manifest["format"] == 1:
        return format1.open_arrays(folder, manifest["settings"])
    return arrays.open_all(folder, [name.partition("/")[0] for name in manifest["headers"]])
