"""Saving and loading. The format is described in docs/architecture.md.

Orbax writes the arrays to a fresh folder. Replacing the manifest then commits the save in one
step, and only after that is the previous folder removed.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental import multihost_utils

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.io import formats

_MANIFEST = "jaxreplay.json"
_FOLDER = re.compile(r"jaxreplay-(\d+)(\.orbax-checkpoint-tmp.*)?")
# Orbax buffers whole chunks, so one chunk an array would double the memory. But glibc keeps freed
# blocks of under 32 MB, so many small chunks would too.
_CHUNK_BYTES = 2**26

B = TypeVar("B", bound=Buffer)


def save(path: str | os.PathLike[str], buffer: Buffer) -> None:
    """Write a buffer's content to the folder `path`, in a format that later releases can read.

    An earlier checkpoint at `path` stays loadable until this one is whole. Call it outside `jit`,
    and in every process of a distributed run.
    """
    import orbax.checkpoint as ocp  # slow to import

    root = _root(path, buffer, "buffer")
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(buffer)):
        raise TypeError("save needs a buffer with real contents. Call it outside jit and vmap.")
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file, but a checkpoint is a folder.")
    state = formats.export(buffer._router)
    root.mkdir(parents=True, exist_ok=True)
    earlier = [match for entry in root.iterdir() if (match := _FOLDER.fullmatch(entry.name))]
    folder = root / f"jaxreplay-{max((int(match[1]) for match in earlier), default=0) + 1}"
    _barrier("named")

    chunked = {name: ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES) for name in state}
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
        checkpointer.save(
            folder,
            args=ocp.args.PyTreeSave(state, chunked, ocdbt_target_data_file_size=2 * _CHUNK_BYTES),
        )
    if jax.process_index() == 0:
        _commit(root, folder, formats.settings(buffer._router))
        for match in earlier:
            shutil.rmtree(root / match[0], ignore_errors=True)
    _barrier("committed")


def load(path: str | os.PathLike[str], like: B) -> B:
    """Read a checkpoint that `save` wrote. The run goes on bit for bit, and old indices work.

    Args:
        path: The folder.
        like: A buffer made with the same arguments; alpha, gamma and shares come from the file.
            To spare its memory, pass `jax.eval_shape(make_buffer)`.

    Raises:
        FileNotFoundError: There is no checkpoint, or one of its files is missing.
        ValueError: A file is damaged, the format is newer, or a setting differs from `like`'s.
    """
    import orbax.checkpoint as ocp

    root = _root(path, like, "like")
    manifest = _read_manifest(root)
    _check_settings(root, manifest["settings"], formats.settings(like._router))
    folder = root / manifest["folder"]
    _check_files(folder, manifest["files"])

    placement = formats.placement(like._router) or jax.numpy.zeros(()).sharding  # the default
    wanted = jax.eval_shape(formats.export, like._router)
    onto = {name: ocp.ArrayRestoreArgs(sharding=placement) for name in wanted}
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            flat = checkpointer.restore(folder, args=ocp.args.PyTreeRestore(restore_args=onto))
    except Exception as error:  # Orbax raises bare Exceptions
        raise ValueError(f"the arrays in {folder} cannot be read: {error}") from error
    return like.replace(_router=formats.restore(like._router, flat))


def _root(path: str | os.PathLike[str], buffer: Any, name: str) -> Path:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{name}, after the path, must be a buffer, got {type(buffer).__name__}.")
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Use a local or mounted folder.")
    return Path(path).expanduser().resolve()


def _barrier(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(f"jaxreplay save: {name}")


def _commit(root: Path, folder: Path, settings: dict[str, Any]) -> None:
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}
    manifest = {
        "format": formats.FORMAT,
        "settings": settings,
        "folder": folder.name,
        "files": sizes,
    }
    draft = root / f"{_MANIFEST}.tmp"
    with draft.open("w") as out:
        json.dump(manifest, out, indent=1)
        out.flush()
        os.fsync(out.fileno())
    draft.replace(root / _MANIFEST)


def _read_manifest(root: Path) -> dict[str, Any]:
    file = root / _MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {root}: {file} is missing.")
    try:
        manifest = json.loads(file.read_text())
        if manifest["format"] <= formats.FORMAT:
            return {key: manifest[key] for key in ("settings", "folder", "files")}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error!r}") from error
    raise ValueError(
        f"{root} has format {manifest['format']}, but this jaxreplay reads formats up to "
        f"{formats.FORMAT}. Upgrade jaxreplay."
    )


def _check_settings(root: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    differences = [
        f"{key} is {saved.get(key)!r} in the checkpoint but {wanted.get(key)!r} in `like`"
        for key in saved | wanted
        if saved.get(key) != wanted.get(key)
    ]
    if differences:
        raise ValueError(
            f"{root} holds another kind of buffer: {'; '.join(differences[:4])}. Make `like` "
            f"with the arguments that made the saved buffer."
        )


def _check_files(folder: Path, sizes: dict[str, int]) -> None:
    for name, size in sizes.items():
        file = folder / name
        if not file.is_file():
            raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing.")
        if (found := file.stat().st_size) != size:
            raise ValueError(f"{file} is truncated or damaged: {found:,} bytes, not {size:,}.")
