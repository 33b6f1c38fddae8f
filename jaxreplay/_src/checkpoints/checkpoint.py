"""Saving and loading. docs/reference.md describes the format."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import jax

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Members
from jaxreplay._src.checkpoints import containers, content, folders, formats
from jaxreplay._src.checkpoints.folders import Manifest
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.rebuild import rebuild
from jaxreplay._src.checkpoints.tables import Columns
from jaxreplay._src.inputs.arguments import local_folder

B = TypeVar("B", bound=Buffer)
PathLike = str | os.PathLike[str]
Notes = dict[str, Any]  # JSON that is saved beside a buffer


class Outside(NamedTuple):
    """The leaves that a buffer keeps on the host. Its own tables lack them."""

    like: Buffer  # the ordinary buffer that it stands for; may be abstract
    columns: Sequence[Columns]  # for each pool; keys are kept as their bits

    @classmethod
    def nothing(cls, like: Buffer) -> "Outside":
        return cls(like, [{}] * len(rows.tables(like)))


def save(path: PathLike, buffer: Buffer) -> None:
    """Write a buffer's content to the folder `path`, in a format that later releases can read.

    An earlier checkpoint at `path` stays loadable until this one is whole, and saves to one path
    take turns. Call it outside `jit`, and in every process that holds a part of the buffer.

    Example:
        >>> import tempfile
        >>> buffer = jaxreplay.item_buffer(0, 4).add(7)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreplay.save(folder, buffer)
        ...     int(jaxreplay.load(folder, like=buffer).size)
        1
    """
    _check_buffer(buffer, "buffer")
    save_split(path, buffer, Outside.nothing(buffer), {})


@overload
def load(path: PathLike, like: B) -> B: ...
@overload
def load(path: PathLike, like: None = None) -> Buffer: ...
def load(path: PathLike, like: Buffer | None = None) -> Buffer:
    """Read a checkpoint that `save` wrote. The run goes on bit for bit, and old indices work.

    Args:
        path: The folder, which may be read-only.
        like: A buffer made with the same arguments; what may be traced, such as alpha, gamma
            and shares, comes from the file.
            To spare its memory, pass `jax.eval_shape(make_buffer)`. Without it, the buffer is
            rebuilt from the file, with dicts for any containers but dicts, lists and tuples. A
            `Custom` sampler needs it, since no code is saved.

    Raises:
        FileNotFoundError: There is no checkpoint, or one of its files is missing.
        ValueError: A file is damaged, the format is newer, or a setting differs from `like`'s.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreplay.save(folder, jaxreplay.item_buffer({"x": 0}, 8).add({"x": 7}))
        ...     buffer = jaxreplay.load(folder)
        >>> buffer.peek(1).data["x"].tolist()
        [7]
    """
    if like is None:
        return _load(_root(path, reading=True), None, None)[0]
    _check_buffer(like, "like")
    return load_split(path, like, Outside.nothing(like))[0]


def save_split(
    path: PathLike, buffer: Buffer, outside: Outside, notes: Notes, quietly: bool = False
) -> None:
    """`save`, for a buffer that may keep some leaves on the host.

    If `quietly`, it shows no progress. A signal handler that saves may have interrupted the
    user's own progress bar, and would wait for its lock forever.
    """
    root, like = _root(path, reading=False), outside.like
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(buffer)):
        raise TypeError("save needs a buffer with real contents. Call it outside jit and vmap.")
    pools = rows.settings(like)
    described = {
        "settings": formats.settings(like),
        "containers": [containers.describe(pool.example) for pool in pools],
        "notes": notes,
    } | ({} if pools[0].axis_name is None else {"axis": pools[0].axis_name})

    team = Team.of(Members.of(buffer))
    with contextlib.ExitStack() as turn:
        with team.together():
            name = turn.enter_context(folders.replacing(root)) if team.leads else ""
        folder = root / team.gather(name)[0]
        with team.together():
            content.write(folder, buffer, like, outside.columns, quietly)
        with team.together(), turn:
            if team.leads:
                folders.commit(folder, described)


def load_split(path: PathLike, buffer: B, outside: Outside) -> tuple[B, Notes]:
    """`load`, which overwrites the host's columns once the whole checkpoint has been verified."""
    return _load(_root(path, reading=True), buffer, outside)


def _load(root: Path, like: Any, given: Outside | None) -> tuple[Any, Notes]:
    while True:
        manifest = folders.read_manifest(root)
        buffer = rebuild(root, manifest) if like is None else like
        outside, team = given or Outside.nothing(buffer), Team.of(Members.of(buffer))
        if like is not None:
            _check_settings(root, manifest, outside.like)
        try:
            with team.together():
                read = content.read(root, manifest, buffer, outside.like, outside.columns)
        except (OSError, ValueError):
            overtaken = folders.read_manifest(root)["folder"] != manifest["folder"]
            if "True" in team.gather(str(overtaken)):  # A newer save has removed these files.
                continue
            raise
        if len(set(team.gather(manifest["folder"]))) == 1:
            return content.restore(buffer, read), manifest.get("notes", {})


def _check_settings(root: Path, manifest: Manifest, like: Buffer) -> None:
    saved, wanted = manifest["settings"], formats.settings(like)
    if differences := formats.differences(saved, wanted):
        raise ValueError(
            f"{root} holds another kind of buffer: {'; '.join(differences[:4])}. Make `like` "
            f"with the arguments that made the saved buffer. To change them, use "
            f"jaxreplay.transfer(jaxreplay.load(path), like)."
        )


def _check_buffer(buffer: Any, name: str) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{name}, after the path, must be a buffer, got {type(buffer).__name__}.")


def _root(path: PathLike, *, reading: bool) -> Path:
    root = local_folder(path, reading=reading)
    if "\\" in root.as_posix():  # TensorStore takes it for a separator on every system
        raise ValueError(
            f"{root} has a backslash in a name, which a checkpoint's path cannot have. Separate "
            f"folders with a slash, or join them with pathlib."
        )
    return root
