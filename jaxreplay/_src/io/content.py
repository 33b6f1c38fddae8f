"""A buffer's logical content as named arrays: its tables' rows, and what its cores export.

`router` has the tables that are really read or written. `whole` is the ordinary buffer, whose
tables also have the leaves in `columns`.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.pools import Pools
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.io import folders, format1, formats, stores
from jaxreplay._src.io.folders import Manifest
from jaxreplay._src.io.members import Members
from jaxreplay._src.io.rows import Columns, Rows
from jaxreplay._src.io.stores import Store
from jaxreplay._src.storage.table import Table

Arrays = dict[str, Array]
_LONGEST_CHUNK = 2**22


class Content(NamedTuple):
    tables: list[Table]
    states: list[Arrays]
    shares: Arrays  # empty, except in a mixture


def write(
    folder: Path, router: Router, whole: Router, columns: Sequence[Columns], quietly: bool
) -> None:
    members, arrays = Members.of(router), _shares(router)
    for i, (prefix, settings) in enumerate(formats.by_core(formats.settings(whole)).items()):
        paths = [folder / (prefix + x) for x in formats.row_names(whole.cores[i], settings)]
        Rows(members, whole.cores[i].table).save(router.cores[i].table, columns[i], paths, quietly)
        arrays |= {prefix + name: x for name, x in _export(members, router.cores[i]).items()}

    def create(name: str, x: Array) -> Store:
        chunk = tuple(min(n, _LONGEST_CHUNK) for n in x.sharding.shard_shape(x.shape))
        return Store.create(folder / name, x.shape, x.dtype, chunk)

    with stores.Writes() as writes:
        writes.follow([(create(name, x), x, ()) for name, x in arrays.items()])


def read(
    root: Path, manifest: Manifest, router: Router, whole: Router, columns: Sequence[Columns]
) -> Content:
    """All that comes from the files. No memory is taken until they bear out every shape."""
    members, files = Members.of(router), _open(root, manifest)
    settings = formats.by_core(manifest["settings"])

    def file(name: str, like: Any) -> Store:
        if name not in files:
            raise ValueError(f"{root} is damaged: it lacks the array {name!r}.")
        return files[name].expect(like)

    def present(prefix: str, wanted: dict[str, Any]) -> Arrays:
        """An array that came with a later release may be absent, and then has a default."""
        found = {name: x for name, x in wanted.items() if prefix + name in files}
        return {k: file(prefix + k, x).onto(members.sharding, x) for k, x in found.items()}

    tables = []
    for (prefix, own), core in zip(settings.items(), whole.cores, strict=True):
        rows, names = Rows(members, core.table), formats.row_names(core, own)
        found = {i: file(prefix + names[i], rows.array(i, rows.rows)) for i in rows.each}
        tables.append((rows, found))
    states = [
        present(prefix, _export.eval_shape(members, core))
        for prefix, core in zip(settings, router.cores, strict=True)
    ]
    shares = present("", _shares(router))
    if any(columns):
        for rows, found in tables:
            rows.verify(found)
    loaded = [
        rows.load(router.cores[i].table, columns[i], found)
        for i, (rows, found) in enumerate(tables)
    ]
    return Content(loaded, states, shares)


def restore(like: Router, content: Content) -> Router:
    members = Members.of(like)

    def restored(core: Core, state: Arrays) -> Core:
        types = formats.flattened(jax.eval_shape(lambda x: members.each(Core.export, x), core))
        state = {name: stores.wrapped(x, types[name].dtype) for name, x in state.items()}
        try:
            return members.each(lambda own: core.restore(formats.nested(own)), state)
        except KeyError as error:
            raise ValueError(f"the checkpoint is damaged: it lacks the array {error}.") from error

    cores = []
    for core, table, state in zip(like.cores, content.tables, content.states, strict=True):
        placed = members.placements(core.replace(table=None))
        new = jax.jit(functools.partial(restored, core), out_shardings=placed)(state)
        cores.append(new.replace(table=table))
    return like.replace(cores=tuple(cores), **content.shares)


def _shares(router: Router) -> Arrays:
    return {"shares": router.shares} if isinstance(router, Pools) else {}


@functools.partial(jax.jit, static_argnums=0)
def _export(members: Members, core: Core) -> Arrays:
    return jax.tree.map(stores.unwrapped, formats.flattened(members.each(Core.export, core)))


def _open(root: Path, manifest: Manifest) -> dict[str, Store]:
    folders.check_files(root, manifest)
    folder = root / manifest["folder"]
    if manifest["format"] == 1:
        return format1.open_arrays(folder, manifest["settings"])
    return stores.open_all(folder, [name.partition("/")[0] for name in manifest["headers"]])
