"""A checkpoint's folder: its manifest, and how one save replaces another.

A save writes its arrays to a fresh subfolder. Replacing the manifest then commits it in one step,
and only after that is the previous subfolder removed. Readers take no lock and write nothing, so
they may find their subfolder gone, and must then start again.

Processes take turns to save, under a lease. The saves of one process share the lease and run side
by side, because a signal handler could never wait for the save that it has interrupted.
"""

import contextlib
import hashlib
import json
import re
import uuid
from collections.abc import Collection, Iterator
from typing import Any

import filelock

from jaxreplay._src.checkpoints.locations import Location

FORMAT = 2
MANIFEST = "jaxreplay.json"
HEADER = "zarr.json"  # of each array
LEASE_SECONDS = 30.0  # how long the lease of a save that was killed on another host outlives it
_LEASE = "jaxreplay.lease"
_SUBFOLDER = re.compile(r"jaxreplay-[0-9a-f]+")
_FRESH_SUBFOLDER = re.compile(r"jaxreplay-[0-9a-f]{32}")

Manifest = dict[str, Any]

_unfinished: set[str] = set()  # the subfolders that this process is writing


@contextlib.contextmanager
def replacing(root: Location) -> Iterator[str]:
    """Name a fresh subfolder. Afterwards only the subfolder that the manifest names remains."""
    with _lease(root):
        fresh, previous = f"jaxreplay-{uuid.uuid4().hex}", _sweep(root, None)
        try:
            _unfinished.add(fresh)
            yield fresh
        finally:
            _unfinished.discard(fresh)
            with contextlib.suppress(OSError):  # The next save tries again.
                _sweep(root, previous)


def _lease(root: Location) -> contextlib.AbstractContextManager[Any]:
    """Unlike `flock`, a lease works on every file system. An object store has neither."""
    if root.local is None:
        return contextlib.nullcontext()
    root.local.mkdir(parents=True, exist_ok=True)
    return filelock.SoftFileLease(
        root.local / _LEASE, lease_duration=LEASE_SECONDS, is_singleton=True, thread_local=False
    )


def _sweep(root: Location, previous: str | None) -> str | None:
    """Remove what killed saves left, and `previous` once replaced. Returns what is committed."""
    files = root.files("jaxreplay-")
    names = {file.partition("/")[0] for file in files if "/" in file}
    ours = {x for x in names if x == previous or _FRESH_SUBFOLDER.fullmatch(x)}
    # A subfolder with a manifest of its own is another checkpoint, and must stay.
    finished = {x for x in ours if f"{x}/{MANIFEST}" not in files} - _unfinished
    try:  # The manifest is read last, since an unfinished save may commit at any moment.
        committed = read_manifest(root)["folder"]
    except FileNotFoundError:
        committed = None
    except ValueError:  # A damaged or newer manifest may need any of them.
        return None
    for name in finished - {committed}:
        (root / name).remove()
    return committed


def commit(root: Location, name: str, arrays: Collection[str], content: Manifest) -> None:
    """Make the `arrays` in the subfolder `name` the checkpoint."""
    folder = root / name
    # Chunks carry their own checksums, but the arrays' headers do not.
    headers = {file: folder.read(file) for file in (f"{x}/{HEADER}" for x in sorted(arrays))}
    if None in headers.values():
        raise OSError(
            f"another process began to save to {root}, and removed the files of this save. Let "
            f"one process save there at a time, or give each a path of its own."
        )
    manifest = {
        "format": FORMAT,
        **content,
        "folder": name,
        "files": {file: folder.size(file) for file in folder.files()},
        "headers": {file: _digest(text or b"") for file, text in headers.items()},
    }
    manifest["checksum"] = _checksum(manifest)
    root.write(MANIFEST, json.dumps(manifest, indent=1))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(manifest: Manifest) -> str:
    content = {key: x for key, x in manifest.items() if key != "checksum"}
    return _digest(json.dumps(content, sort_keys=True).encode())


def read_manifest(root: Location) -> Manifest:
    file, text = root / MANIFEST, root.read(MANIFEST)
    if text is None:
        raise FileNotFoundError(f"there is no checkpoint at {root}: {file} is missing.")
    try:
        manifest = json.loads(text)
        checked = "checksum" in manifest or manifest["format"] == FORMAT
        if checked and manifest["checksum"] != _checksum(manifest):
            raise ValueError("its checksum does not match")
        if manifest["format"] <= FORMAT:
            if not _SUBFOLDER.fullmatch(manifest["folder"]):
                raise ValueError(f"it names the folder {manifest['folder']!r}")
            return manifest | {key: dict(manifest[key]) for key in ("settings", "files")}
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is truncated or damaged: {error!r}") from error
    raise ValueError(
        f"{root} has format {manifest['format']}, but this jaxreplay reads formats up to "
        f"{FORMAT}. Upgrade jaxreplay."
    )


def check_files(folder: Location, manifest: Manifest) -> None:
    """Refuse a subfolder unless it has its files, of the right sizes and with intact headers."""
    present, headers = set(folder.files()), manifest.get("headers", {})
    for name, size in manifest["files"].items():
        file = f"{folder}/{name}"
        if name not in present:
            raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing.")
        if size is not None and (found := folder.size(name)) not in (size, None):
            raise ValueError(f"{file} is truncated or damaged: {found:,} bytes, not {size:,}.")
        if name in headers and _digest(folder.read(name) or b"") != headers[name]:
            raise ValueError(f"{file} is damaged: its checksum does not match.")
