"""A checkpoint's folder: its manifest, and how one save replaces another.

A save writes its arrays to a fresh subfolder. Replacing the manifest then commits it in one step,
and only after that is the previous subfolder removed. Saves take turns under a lock. Readers take
none and write nothing, so they may find their subfolder gone, and must then start again.
"""

import contextlib
import hashlib
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from jaxreplay._src.checkpoints import arrays

FORMAT = 2
MANIFEST = "jaxreplay.json"
_LOCK = "jaxreplay.lock"
_JOURNAL = "jaxreplay.journal"  # the subfolders that a save may leave behind if it is killed
_SUBFOLDER = re.compile(r"jaxreplay-[0-9a-f]+")

Manifest = dict[str, Any]


@contextlib.contextmanager
def replacing(root: Path) -> Iterator[str]:
    """Name a fresh subfolder. Afterwards only the subfolder that the manifest names remains."""
    if root.exists() and not root.is_dir():
        raise NotADirectoryError(f"{root} is a file, but a checkpoint is a folder.")
    root.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(root / _LOCK):
        _sweep(root)
        fresh = f"jaxreplay-{uuid.uuid4().hex}"
        try:
            arrays.write_file(root / _JOURNAL, f"{fresh} {_committed(root)}")
            yield fresh
        finally:
            _sweep(root)


def _committed(root: Path) -> str:
    try:
        return read_manifest(root)["folder"]
    except (FileNotFoundError, ValueError):
        return ""


def _sweep(root: Path) -> None:
    journal = root / _JOURNAL
    if not journal.exists():
        return
    for name in set(journal.read_text(errors="replace").split()) - {_committed(root)}:
        # A subfolder with a manifest of its own is another checkpoint, and must stay.
        if _SUBFOLDER.fullmatch(name) and not (root / name / MANIFEST).exists():
            shutil.rmtree(root / name, ignore_errors=True)
    journal.unlink()


def commit(folder: Path, content: Manifest) -> None:
    """Make the arrays in `folder` its parent's checkpoint."""
    paths = sorted(file for file in folder.rglob("*") if file.is_file())
    files = {file.relative_to(folder).as_posix(): file for file in paths}
    manifest = {
        "format": FORMAT,
        **content,
        "folder": folder.name,
        "files": {name: file.stat().st_size for name, file in files.items()},
        # Chunks carry their own checksums, but the arrays' headers do not.
        "headers": {
            name: _digest(file.read_bytes()) for name, file in files.items() if ".json" in name
        },
    }
    manifest["checksum"] = _checksum(manifest)
    arrays.write_file(folder.parent / MANIFEST, json.dumps(manifest, indent=1))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(manifest: Manifest) -> str:
    content = {key: x for key, x in manifest.items() if key != "checksum"}
    return _digest(json.dumps(content, sort_keys=True).encode())


def read_manifest(root: Path) -> Manifest:
    file = root / MANIFEST
    if not file.is_file():
        raise FileNotFoundError(f"there is no checkpoint at {root}: {file} is missing.")
    try:
        manifest = json.loads(file.read_bytes())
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


def check_files(root: Path, manifest: Manifest) -> None:
    """Refuse a checkpoint unless its files have the right sizes, and its headers are intact."""
    headers = manifest.get("headers", {})
    for name, size in manifest["files"].items():
        file = root / manifest["folder"] / name
        if not file.is_file():
            raise FileNotFoundError(f"the checkpoint is incomplete: {file} is missing.")
        if (found := file.stat().st_size) != size:
            raise ValueError(f"{file} is truncated or damaged: {found:,} bytes, not {size:,}.")
        if name in headers and _digest(file.read_bytes()) != headers[name]:
            raise ValueError(f"{file} is damaged: its checksum does not match.")
