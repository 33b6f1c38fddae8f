"""Where a checkpoint lies: in a local folder, or in one of TensorStore's key-value stores."""

import contextlib
import dataclasses
import functools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tensorstore as ts

from jaxreplay._src.inputs.arguments import local_folder

PathLike = str | os.PathLike[str] | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Location:
    """A folder. A failure of its store is an `OSError`."""

    store: Any  # a KvStore whose path ends with a slash
    name: str  # for messages
    local: Path | None  # None in an object store

    @classmethod
    def of(cls, path: PathLike, *, reading: bool) -> Self:
        """`path` is a folder, a URL, or the JSON that TensorStore takes for a key-value store."""
        given = dict(path) if isinstance(path, Mapping) else os.fspath(path)
        if isinstance(given, str) and "://" not in given:
            return cls._local(given, reading)
        try:
            spec = ts.KvStore.Spec(given)
        except ValueError as error:
            raise ValueError(f"TensorStore cannot open that URL: {brief(error)}") from error
        if spec.to_json()["driver"] == "file":
            return cls._local(spec.path, reading)
        with failing("open the key-value store"):
            store = ts.KvStore.open(spec, context=context()).result()
        store = store + "/" if store.path and not store.path.endswith("/") else store
        return cls(store, given.rstrip("/") if isinstance(given, str) else spec.path, None)

    @classmethod
    def _local(cls, path: str, reading: bool) -> Self:
        try:
            folder = local_folder(path, reading=reading)
        except ValueError:
            raise ValueError(
                f"{path} is a URL that has lost a slash, as in a pathlib.Path. Pass it as a string."
            ) from None
        if "\\" in folder.as_posix():  # TensorStore takes it for a separator on every system.
            raise ValueError(
                f"{folder} has a backslash in a name, which a checkpoint's path cannot have. "
                f"Separate folders with a slash, or join them with pathlib."
            )
        if folder.is_file():
            raise NotADirectoryError(f"{folder} is a file, but a checkpoint is a folder.")
        # Some file systems have no locks. TensorStore's are not needed: each chunk has one writer,
        # and a file is still replaced in one step.
        unlocked = {"file_io_locking": {"mode": "none"}}
        spec = {"driver": "file", "path": f"{folder.as_posix().rstrip('/')}/", **unlocked}
        return cls(ts.KvStore.open(spec).result(), str(folder), folder)

    def __str__(self) -> str:
        return self.name

    def __truediv__(self, name: str) -> Self:
        local = self.local and self.local / name
        return type(self)(self.store + f"{name}/", f"{self.name}/{name}", local)

    def read(self, name: str) -> bytes | None:
        """A file's content, or None if it is missing."""
        with failing(f"read {self}/{name}"):
            found = self.store.read(name).result()
        return None if found.state == "missing" else found.value

    def write(self, name: str, text: str) -> None:
        """Replace a file in one step, and durably."""
        with failing(f"write to {self}/{name}"):
            self.store.write(name, text).result()

    def files(self, prefix: str = "") -> list[str]:
        """The paths of the files that start with `prefix`, at any depth."""
        with failing(f"list {self}"):
            keys = (self.store + prefix).list().result()
        return sorted(prefix + key.decode() for key in keys)

    def size(self, name: str) -> int | None:
        """A local file's bytes. An object store would have to send the file to tell them."""
        return None if self.local is None else (self.local / name).stat().st_size

    def remove(self) -> None:
        if self.local is not None:
            return shutil.rmtree(self.local, ignore_errors=True)
        with failing(f"remove {self}"):
            self.store.delete_range(ts.KvStore.KeyRange()).result()


@functools.cache
def context() -> Any:
    """One for the process, so that credentials are found once and `memory://` keeps its files."""
    return ts.Context()


@contextlib.contextmanager
def failing(to: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # which TensorStore raises for a full disk too
        raise OSError(f"cannot {to}: {brief(error)}") from error


def brief(error: Exception) -> str:
    return str(error).partition(" [")[0]  # The rest locates it in TensorStore's source.
