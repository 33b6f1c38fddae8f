"""flashbax's Vault: experience on disk, along a time axis that grows.

A vault is a folder. `metadata.json` has the tree of the leaves' shapes and dtypes. A tensorstore
OCDBT database beside it has a zarr array `[env, time, ...]` for each leaf, named by its path, and
the array `vault_index`, which counts the steps. The count is written after the steps.
"""

import contextlib
import datetime
import json
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorstore as ts

from jaxreplay._src.flashbax.arrays import ArrayState, get_tree_shape_prefix
from jaxreplay._src.flashbax.states import holds_buffer
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.records import PyTree

_VERSION = 1.2
_TIME = 10**13  # the length that every array's time axis is declared to have
_GZIP = {"id": "gzip", "level": 5}


class Vault:
    """Opens the vault `rel_dir/vault_name/vault_uid`, or makes it, in flashbax's format.

    Args:
        vault_name: The name of a family of vaults.
        experience_structure: A state's `experience`. A new vault needs it. Without it, an existing
            one is read as nested dicts.
        rel_dir: Where the families lie, from the working directory.
        vault_uid: The name of this one. By default, the date and time.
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
        self._base_path = os.path.abspath(os.path.join(rel_dir, vault_name, uid))
        folder = pathlib.Path(self._base_path)
        if not folder.exists():
            if experience_structure is None:
                others = sorted(x.name for x in folder.parent.glob("*"))
                raise ValueError(
                    f"there is no vault at {folder}; the vault_uids beside it are {others}. To "
                    f"make one, pass experience_structure."
                )
            self._create(experience_structure, compression, metadata or {})
        with self._reading():
            self._metadata = json.loads((folder / "metadata.json").read_text())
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
        # Where the last state that was written stood, and its newest step.
        self._last_index, self._last_step = 0, b""

    def write(
        self,
        fbx_state: Any,
        source_interval: tuple[int, int] = (0, 0),
        dest_start: int | None = None,
    ) -> int:
        """Store the steps that the state has gained since the last write, and return their number.

        Args:
            fbx_state: A buffer's state, from this module or from flashbax.
            source_interval: Store these positions of the time axis instead. They may wrap around.
            dest_start: Where in the vault to begin. By default, at its end.
        """
        shapes = jax.eval_shape(lambda state: state.experience, fbx_state)
        self._checked(shapes, "the state's experience")
        time, index = get_tree_shape_prefix(shapes, 2)[1], int(fbx_state.current_index)
        if tuple(source_interval) == (0, 0):
            first, count = self._news(fbx_state, index, time)
        else:
            first, stop = (
                arguments.integer(x, "source_interval", 0, time) for x in source_interval
            )
            count = stop - first if stop >= first else stop - first + time
        start = self.vault_index
        if dest_start is not None:
            start = arguments.integer(dest_start, "dest_start", 0, self.vault_index)
        if count:
            steps = _steps(fbx_state, (first + np.arange(count)) % time).items()
            for write in [self._arrays[k][:, start : start + count].write(x) for k, x in steps]:
                write.result()
            self._index.write(total := max(self.vault_index, start + count)).result()
            self.vault_index = total
            self._last_index, self._last_step = index, _step_before(fbx_state, index, time)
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
        return ArrayState(experience, jnp.array(0, int), jnp.array(True))

    def _news(self, state: Any, index: int, time: int) -> tuple[int, int]:
        """The position of the first step that the vault lacks, and how many there are."""
        last = self._last_index
        if not state.is_full:  # It starts again if it was emptied.
            return (last, index - last) if index >= last else (0, index)
        # flashbax's states do not count their steps. But a whole turn overwrites our newest.
        if self._last_step == _step_before(state, last, time):
            return last, (index - last) % time
        if index != last:
            arguments.warn(
                f"the state has overwritten steps that the vault never got, so there is a gap "
                f"before these. Write at least once in {time:,} steps."
            )
        return index, time

    def _checked(self, experience: PyTree, what: str) -> None:
        def forms(arrays: Mapping[str, Any], dtype_of: Any) -> dict[str, str]:
            return {
                name.rstrip(
                    "."
                ): f"{jax.dtypes.canonicalize_dtype(dtype_of(x))}{[*x.shape[:1], *x.shape[2:]]}"
                for name, x in arrays.items()
            }

        own = forms(self._arrays, lambda x: x.dtype.numpy_dtype)
        if (given := forms(_by_name(experience), lambda x: x.dtype)) != own:
            raise ValueError(
                f"without their time axes, the vault holds {own}, but {what} has {given}."
            )

    def _create(self, experience: PyTree, compression: Any, metadata: Mapping[str, Any]) -> None:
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
        os.makedirs(self._base_path)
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


def _steps(state: Any, positions: np.ndarray) -> dict[str, np.ndarray]:
    """By name. Under `jit`, a state that holds a buffer reads only those rows."""
    take = _take_jitted if holds_buffer(state) else _take
    return _by_name(jax.device_get(take(state, positions)))


def _take(state: Any, positions: Any) -> PyTree:
    return jax.tree.map(lambda x: x[:, positions], state.experience)


_take_jitted = jax.jit(_take)


def _step_before(state: Any, index: int, time: int) -> bytes:
    return b"".join(x.tobytes() for x in _steps(state, np.array([(index - 1) % time])).values())
