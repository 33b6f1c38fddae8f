"""flashbax's Vault: experience on disk, along a time axis that grows.

A vault is a folder. `metadata.json` has the tree of the leaves' shapes and dtypes. A tensorstore
OCDBT database beside it has a zarr array `[env, time, ...]` for each leaf, named by its path, and
the array `vault_index`, which counts the steps. Its key `bookmark.json`, which flashbax ignores,
says how far the last state was written. The count and the bookmark change together, after the
steps are written.
"""

import contextlib
import datetime
import itertools
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from jaxreplay._src import state as engine
from jaxreplay._src.flashbax.bookmarks import Bookmark, VaultSource
from jaxreplay._src.flashbax.rings import get_tree_shape_prefix
from jaxreplay._src.flashbax.states import TrajectoryBufferState
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.records import PyTree

_VERSION = 1.2
_TIME = 10**13  # the length that every array's time axis is declared to have
_BOOKMARK = "bookmark.json"
_GZIP = {"id": "gzip", "level": 5}


class Vault:
    """Opens the vault `rel_dir/vault_name/vault_uid`, or makes it, in flashbax's format.

    Args:
        vault_name: The name of a family of vaults.
        experience_structure: A state's `experience`. A new vault needs it. Without it, an existing
            one is read as nested dicts.
        rel_dir: Where the families lie, from the working directory. `~` is the home folder.
        vault_uid: The name of this one. By default, the date and time, and a number if taken.
        compression: For a new vault, a zarr compressor. By default, gzip at level 5.
        metadata: For a new vault, more to keep in its `metadata.json`.

    Attributes:
        vault_index: How many steps of each environment it holds.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 1, 2, add_sequences=True)
        >>> state = buffer.add(buffer.init({"x": 0}), {"x": jnp.array([7, 8, 9])})
        >>> fbx.vault.Vault("runs", state.experience, vault_uid="first").write(state)
        3
        >>> fbx.vault.Vault("runs", vault_uid="first").read(timesteps=2).experience["x"].tolist()
        [[8, 9]]
    """

    def __init__(
        self,
        vault_name: str,
        experience_structure: PyTree = None,
        rel_dir: str | os.PathLike[str] = "vaults",
        vault_uid: str | None = None,
        compression: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        uid = vault_uid or datetime.datetime.now().strftime("%Y%m%d%H%M%S")
        self._base_path = os.path.abspath(
            os.path.expanduser(os.path.join(rel_dir, vault_name, uid))
        )
        folder = pathlib.Path(self._base_path)
        if experience_structure is not None and not (vault_uid and folder.exists()):
            self._create(experience_structure, compression, metadata or {}, not vault_uid)
        elif not folder.exists():
            others = sorted(x.name for x in folder.parent.glob("*"))
            raise ValueError(
                f"there is no vault at {folder}; the vault_uids beside it are {others}. To make "
                f"one, pass experience_structure."
            )
        with self._reading():
            self._metadata = json.loads(pathlib.Path(self._base_path, "metadata.json").read_text())
            if (version := self._metadata["version"]) // 1 != _VERSION // 1:
                raise ValueError(f"its version is {version}, and this release reads {_VERSION}")
            saved = self._metadata["structure_shape"]
            self._arrays = {name: self._open(name) for name in _by_name(saved)}
            self._index = self._open("vault_index")
            self.vault_index = int(self._index.read().result()[0])
        self._structure = saved if experience_structure is None else experience_structure
        self._structure = jax.tree.map(lambda _: 0, self._structure)
        if experience_structure is not None:
            self._checked(experience_structure, "experience_structure")

    def write(
        self,
        fbx_state: Any,
        source_interval: tuple[int, int] = (0, 0),
        dest_start: int | None = None,
    ) -> int:
        """Store the steps that the state has gained since the last write, and return their number.

        A state continues the last one written, also by an earlier run, if it has taken no fewer
        steps and agrees with it on those that both hold. Otherwise all its steps are new. Up to
        2,048 steps are compared: the newest, and others spread to the oldest.

        A state that has gained its whole length or more is written whole, with a warning of any
        gap. A plain state has no count, so a turn that repeats the last bit for bit goes unnoticed.

        Args:
            fbx_state: A buffer's state, from this module or from flashbax.
            source_interval: Store these positions of the time axis instead. They may wrap around.
            dest_start: Where in the vault to begin. By default, at its end, and never past that.
                Overwriting leaves `vault_index` as it is.
        """
        shapes = jax.eval_shape(lambda state: state.experience, fbx_state)
        self._checked(shapes, "the state's experience")
        source = VaultSource(fbx_state, shapes)
        time = source.time
        with self._reading():  # Another Vault object may have written since.
            self.vault_index = int(self._index.read().result()[0])
        if tuple(source_interval) == (0, 0):
            count = source.count_new(self._bookmarks(source))
            first = source.index - count
        else:
            first, stop = (
                arguments.integer(x, "source_interval", 0, time) for x in source_interval
            )
            count = stop - first if stop >= first else stop - first + time
        start = self.vault_index
        if dest_start is not None:
            start = arguments.integer(dest_start, "dest_start", 0, self.vault_index)
        if count:
            chunks = engine.Chunks(count, source.step_bytes, "Writing")
            for done in chunks:
                nth = np.arange(done, min(done + chunks.size, count))
                at = np.s_[:, start + done : start + done + len(nth)]
                steps = _by_name(source.read((first + nth) % time))
                for write in [self._arrays[name][at].write(x) for name, x in steps.items()]:
                    write.result()
            self._commit(max(self.vault_index, start + count), source.bookmark())
        return count

    def read(
        self, timesteps: int | None = None, percentiles: tuple[float, float] | None = None
    ) -> Any:
        """A full state of plain arrays, which any uniform buffer can sample as it is.

        Args:
            timesteps: Read only so many of the newest steps.
            percentiles: Or read only this part of the time axis, such as `(0, 10)`.
        """
        start, stop = 0, self.vault_index
        if timesteps is not None:
            start = stop - arguments.integer(timesteps, "timesteps", 0, stop)
        elif percentiles is not None:
            if not 0 <= percentiles[0] < percentiles[1] <= 100:
                raise ValueError(f"percentiles must rise within 0 to 100, got {percentiles}.")
            start, stop = (int(self.vault_index * (x / 100)) for x in percentiles)

        def leaf(path: Any, _: Any) -> jax.Array:
            with self._reading():
                x = self._arrays[name := _name(path)][:, start:stop].read().result()
            return jnp.asarray(typed(x, jax.dtypes.canonicalize_dtype(x.dtype), name.rstrip(".")))

        experience = jax.tree.map_with_path(leaf, self._structure)
        return TrajectoryBufferState(
            experience=experience, current_index=jnp.array(0, int), is_full=jnp.array(True)
        )

    def _bookmarks(self, source: VaultSource) -> Iterator[Bookmark]:
        """The places from which `source` might continue, the likelier first."""
        with self._reading():
            text = self._files().read(_BOOKMARK).result().value
            stored = json.loads(text) if text else {}
            # flashbax appends steps and leaves the bookmark as it was.
            is_current = stored.pop("vault_index", None) == self.vault_index
            bookmark = Bookmark(**stored) if is_current else None
        if bookmark is not None:
            yield bookmark

        # The vault's own end serves if it has no bookmark, or if the state was read from it.
        def read(positions: np.ndarray) -> PyTree:
            with self._reading():
                return jax.tree.map_with_path(
                    lambda path, _: self._arrays[_name(path)][:, positions].read().result(),
                    source.shapes,
                )

        yield source.bookmark_at_end(self.vault_index, read)

    def _commit(self, total: int, bookmark: Bookmark) -> None:
        text = json.dumps({"vault_index": total, **bookmark._asdict()})
        with ts.Transaction(atomic=True) as together:
            self._index.with_transaction(together).write(total).result()
            self._files().with_transaction(together)[_BOOKMARK] = text
        self.vault_index = total

    def _files(self) -> ts.KvStore:
        """The whole database."""
        files = self._index.kvstore.copy()
        files.path = ""
        return files

    def _checked(self, experience: PyTree, what: str) -> None:
        def form(shape: Any, dtype: Any) -> str:
            return f"{jax.dtypes.canonicalize_dtype(dtype)}{[*shape[:1], *shape[2:]]}"

        own = {k[:-1]: form(x.shape, x.dtype.numpy_dtype) for k, x in self._arrays.items()}
        given = {k[:-1]: form(x.shape, x.dtype) for k, x in _by_name(experience).items()}
        if given != own:
            raise ValueError(
                f"without their time axes, the vault holds {own}, but {what} has {given}."
            )

    def _create(
        self, experience: PyTree, compression: Any, metadata: Mapping[str, Any], may_rename: bool
    ) -> None:
        experience = jax.eval_shape(lambda x: x, experience)
        get_tree_shape_prefix(experience, 2)
        own = {
            "version": _VERSION,
            "structure_shape": _nested(jax.tree.map(lambda x: str(x.shape), experience)),
            "structure_dtype": _nested(jax.tree.map(lambda x: x.dtype.name, experience)),
        }
        if clashes := own.keys() & metadata.keys():
            raise ValueError(f"metadata cannot set {sorted(clashes)}, which are the vault's own.")
        text, leaves = json.dumps(own | dict(metadata), default=str), _by_name(experience)
        codec = {"compressor": _GZIP if compression is None else compression}
        ts.CodecSpec({"driver": "zarr", **codec})  # A bad one is refused before there is a folder.
        self._base_path = _new_folder(self._base_path, may_rename)
        for name, x in leaves.items():
            shape = x.shape[0], _TIME, *x.shape[2:]
            self._open(name, {"metadata": codec}, shape=shape, dtype=x.dtype, create=True)
        self._open("vault_index", shape=(1,), dtype=np.int32, create=True).write(0).result()
        pathlib.Path(self._base_path, "metadata.json").write_text(text)

    def _open(self, name: str, more: Mapping[str, Any] | None = None, **options: Any) -> Any:
        files = {"driver": "file", "path": f"{self._base_path}/"}
        spec: dict[str, Any] = {
            "driver": "zarr",
            "kvstore": {"driver": "ocdbt", "base": files, "path": name},
        }
        # flashbax leaves the count of a vault without steps unwritten. Other holes are damage.
        spec |= {"fill_missing_data_reads": name == "vault_index", **(more or {})}
        return ts.open(spec, **options).result()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{type(error).__name__}: {str(error).partition(' [')[0]}"
            raise ValueError(
                f"cannot read the vault at {self._base_path}, which may be damaged or only partly "
                f"written. {cause}"
            ) from error


def _new_folder(path: str, may_rename: bool) -> str:
    """Make a folder that no other process has made: `path`, or else `path_1` and so on."""
    name, numbers = path, itertools.count(1)
    while True:
        try:
            os.makedirs(name)
            return name
        except FileExistsError:
            if not may_rename or not os.path.lexists(name):
                raise
            name = f"{path}_{next(numbers)}"


def _name(path: Any) -> str:
    """As in flashbax, a field's or a key's name counts, and a position in a sequence does not."""
    return "".join(f"{getattr(x, 'name', getattr(x, 'key', ''))}." for x in path)


def _by_name(tree: PyTree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {_name(path): x for path, x in leaves}
    if len(named) < len(leaves) or "" in named:
        raise ValueError(
            "a vault names its arrays by their keys, so the experience must be made of dicts, "
            "named tuples or dataclasses, and not of plain tuples, lists or one bare array."
        )
    return named


def _nested(tree: PyTree) -> Any:
    """`tree` as dicts and lists, without the parts that have no leaves."""
    children = jax.tree.leaves_with_path(tree, lambda x: x is not tree)
    if children and not children[0][0]:
        return tree
    parts = {_name(path)[:-1]: _nested(x) for path, x in children if jax.tree.leaves(x)}
    return list(parts.values()) if "" in parts else parts
