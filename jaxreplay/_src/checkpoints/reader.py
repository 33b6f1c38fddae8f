"""Reads a checkpoint: all of it, or only its settings, some arrays or some rows."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import arrays, folders, format1, formats, gammas
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.folders import Manifest
from jaxreplay._src.checkpoints.formats import Settings
from jaxreplay._src.checkpoints.locations import Location, PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.rebuild import rebuild
from jaxreplay._src.checkpoints.tables import TableFiles
from jaxreplay._src.checkpoints.writer import Notes
from jaxreplay._src.progress import progress
from jaxreplay._src.state import Members
from jaxreplay._src.xla.dtypes import from_key_bits, key_bits

B = TypeVar("B", bound=Buffer)
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One save's files. Nothing but the manifest is read until a method needs it.

    A `like` is a buffer of the same settings, which may be abstract. A `pool` is a position, which
    is 0 in a buffer that is no mixture.
    """

    root: Location
    manifest: Manifest

    @classmethod
    def open(cls, path: PathLike) -> Self:
        root = Location.of(path, reading=True)
        return cls(root, folders.read_manifest(root))

    # What the manifest says

    @property
    def format(self) -> int:
        return self.manifest["format"]

    @property
    def settings(self) -> Settings:
        return self.manifest["settings"]

    @property
    def notes(self) -> Notes:
        return self.manifest.get("notes", {})

    @property
    def nbytes(self) -> int | None:
        """The size of its files, unless it was written to an object store."""
        sizes = self.manifest["files"].values()
        return None if None in sizes else sum(sizes)

    def rebuilt(self, inert: bool = False) -> Buffer:
        """The abstract buffer. A `Custom` sampler is refused, unless `inert`.

        It then has no functions, and its states are tuples of leaves, but its arrays can be read.
        """
        return rebuild(self.root, self.manifest, inert)

    def check(self, like: Buffer) -> None:
        """Refuse a buffer of other settings, or of another gamma."""
        differences = [
            f"{key} is {saved!r} in the checkpoint but {wanted!r} in `like`"
            for key, (saved, wanted) in formats.differences(self.settings, like).items()
        ]
        if differences:
            raise ValueError(
                f"{self.root} holds another kind of buffer: {'; '.join(differences[:4])}. Make "
                f"`like` with the arguments that made the saved buffer. To change them, pass "
                f"a new buffer to jaxreplay.transfer(path, buffer)."
            )
        gammas.check(like, lambda pool: self.array("storage-gamma", pool))

    # Reading onto the host

    def has(self, name: str, pool: int = 0) -> bool:
        """An array that came with a later release may be absent."""
        return self._prefixes[pool] + name in self._files

    def array(self, name: str, pool: int | None = 0) -> np.ndarray:
        """One of a pool's logical arrays or, for None, one of the mixture's own."""
        return self._file(name if pool is None else self._prefixes[pool] + name).read()

    def rows(
        self,
        pool: int,
        rows: np.ndarray,
        member: tuple[int, ...] = (),
        leaves: Sequence[int] | None = None,
    ) -> list[np.ndarray]:
        """Some held `rows` of one member's table: its leaves, or those at the positions `leaves`.

        The leaves come in the order of `rebuilt`'s table. A whole chunk is decoded to read any of
        its rows, and the latest are cached.
        """
        table, files = self._cached_tables[pool]
        return [
            table.typed(i, files[i].take(member, rows) if i in files else None, (len(rows),))
            for i in (range(len(table.spec.leaves)) if leaves is None else leaves)
        ]

    def marks(self, pool: int, rows: np.ndarray, member: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The "kind" and "depth" of some of a member's rows, as far as the pool has them."""
        files = {x: f"{self._prefixes[pool]}storage-{x}" for x in ("kind", "depth")}
        cached = self._cached_files
        return {x: cached[name].take(member, rows) for x, name in files.items() if name in cached}

    def chunks(self, like: Buffer, pool: int) -> Iterator[tuple[int, list[np.ndarray]]]:
        """For each chunk with a held row, its first row and the leaves of `like`'s table there."""
        table, files = self._table(like, pool, self._files)
        chunk = self._chunk(table, files)
        for start in table.starts(chunk, "Loading"):
            axes = *table.members.axes, min(chunk, table.rows - start)
            found = {i: file.read(table.region(start, chunk)) for i, file in files.items()}
            yield start, [table.typed(i, found.get(i), axes) for i in range(len(table.spec.leaves))]

    def verify(self) -> None:
        """Read every chunk of every array, and raise an error that names the first damaged one."""
        chunks = [
            (file, region)
            for name, file in self._files.items()
            for key, region in file.regions()
            if self.format == 1 or f"{name}/{key}" in self.manifest["files"]
        ]
        for file, region in progress(chunks, "Verifying", 1, "files"):
            file.read(region)

    # Reading onto the devices

    def load(self, like: B) -> B:
        """The saved buffer, placed as `like` is. Shapes are checked before any memory is taken."""
        likes = state.tables(like)
        tables = [self._table(like, pool, self._files) for pool in range(len(likes))]
        rest = self.bookkeeping(like)
        loaded = [
            table.load(own, files, self._chunk(table, files))
            for own, (table, files) in zip(likes, tables, strict=True)
        ]
        return state.with_tables(rest, loaded)

    def bookkeeping(self, like: B) -> B:
        """The saved buffer with None for its tables, placed as `like` is."""
        sharding = Members.of(like).sharding
        # An array that came with a later release may be absent, and then has a default.
        found = {
            name: self._files[name].expect(x).all_stored().onto(sharding, x)
            for name, x in stored_types(like).items()
            if name in self._files
        }
        return restored(like, found)

    @property
    def _prefixes(self) -> list[str]:
        return list(formats.by_pool(self.settings))

    @functools.cached_property
    def _files(self) -> dict[str, ArrayFile]:
        folder = self.root / self.manifest["folder"]
        folders.check_files(folder, self.manifest)
        if self.format == 1:
            return format1.open_arrays(folder, self.settings)
        names = [name.partition("/")[0] for name in self.manifest["headers"]]
        return arrays.open_all(folder, names, cached=False)

    @functools.cached_property
    def _cached_files(self) -> dict[str, ArrayFile]:
        if self.format == 1:  # whose files are always cached
            return self._files
        return arrays.open_all(self.root / self.manifest["folder"], list(self._files), cached=True)

    @functools.cached_property
    def _cached_tables(self) -> list[tuple[TableFiles, dict[int, ArrayFile]]]:
        files, like = self._cached_files, self.rebuilt(inert=True)
        return [self._table(like, pool, files) for pool in range(len(self._prefixes))]

    def _file(self, name: str) -> ArrayFile:
        if name not in self._files:
            raise ValueError(f"{self.root} is damaged: it lacks the array {name!r}.")
        return self._files[name]

    def _table(
        self, like: Buffer, pool: int, files: dict[str, ArrayFile]
    ) -> tuple[TableFiles, dict[int, ArrayFile]]:
        """A pool's table, and the file of each of its leaves that has any bytes."""
        config = state.config_of(like).pools[pool]
        cursors = (self.array(f"storage-{name}", pool) for name in ("head", "held"))
        table = TableFiles(Members.of(like), config, *cursors)
        names = formats.row_names(config.stored, self.settings, pool)
        for i in table.each:
            self._file(names[i]).expect(table.array(i, table.rows))
        return table, {i: files[names[i]] for i in table.each}

    def _chunk(self, table: TableFiles, files: dict[int, ArrayFile]) -> int:
        """How many rows to read at a time. Format 1 stored every row, in chunks of any size."""
        if self.format == 1 or not files:
            return table.best_chunk()
        return files[min(files)].chunk[len(table.members.axes)]


def stored_types(like: Buffer) -> dict[str, jax.ShapeDtypeStruct]:
    """The shapes and dtypes of a buffer's logical arrays but the rows, with keys as their bits."""
    return jax.eval_shape(lambda x: jax.tree.map(key_bits, x), _types(like))


def restored(like: B, arrays: state.Arrays) -> B:
    """A buffer without tables, placed as `like` is, from arrays of its `stored_types`."""
    bare, members, types = state.with_tables(like, None), Members.of(like), _types(like)

    def restore(arrays: state.Arrays) -> B:
        arrays = {name: from_key_bits(x, types[name].dtype) for name, x in arrays.items()}
        try:
            return state.from_arrays(bare, arrays, members)
        except KeyError as error:
            raise ValueError(f"the checkpoint is damaged: it lacks the array {error}.") from error

    return jax.jit(restore, out_shardings=members.placements(bare))(arrays)


def _types(like: Buffer) -> state.Arrays:
    members = Members.of(like)
    return jax.eval_shape(lambda x: state.to_arrays(x, members), state.with_tables(like, None))


def reading(path: PathLike, read: Callable[[Checkpoint], T], team: Team | None = None) -> T:
    """`read` of the checkpoint at `path`. It starts again if a save replaces the files meanwhile.

    All processes of a `team` get the same checkpoint, or all raise.
    """
    team = team or Team()
    while True:
        with team.together():
            checkpoint = Checkpoint.open(path)
        folder = checkpoint.manifest["folder"]
        try:
            with team.together():
                result = read(checkpoint)
        except (OSError, ValueError):
            overtaken = folders.read_manifest(checkpoint.root)["folder"] != folder
            if "True" in team.gather(str(overtaken)):
                continue
            raise
        if len(set(team.gather(folder))) == 1:
            return result
