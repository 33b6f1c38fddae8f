"""A folder of memory-mapped files, which one memory owns for as long as it lives."""

import contextlib
import errno
import mmap
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock

from jaxreplay._src.inputs.arguments import local_folder
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.memory.columns import Mapped, row_bytes

LEASE_SECONDS = 10.0  # how long the lease of a run that was killed on another host outlives it
_PREFIX, _SUFFIX, _LEASE = "jaxreplay-store-", ".rows", "jaxreplay-store.lease"
_OURS = re.compile(rf"{_PREFIX}\w+\{_SUFFIX}|jaxreplay-store\.(lock|lease.*)")
_taken: set[Path] = set()  # by this process


class Folder:
    """The files mean nothing without the memory's bookkeeping, so they go when it does."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self.path = local_folder(path)
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"store must be a folder, but {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        names = sorted(x.name for x in self.path.iterdir())
        if foreign := [name for name in names if not _OURS.fullmatch(name)]:
            raise FileExistsError(
                f"{self.path} holds something else, such as {foreign[0]!r}. Give store a new or "
                f"empty folder. To open a checkpoint, call memory.load."
            )
        # Unlike `flock`, a lease works on every file system. It takes time to see one expire.
        lock = filelock.SoftFileLease(
            self.path / _LEASE, lease_duration=LEASE_SECONDS, thread_local=False
        )
        try:
            lock.acquire(timeout=0 if self.path in _taken else LEASE_SECONDS + 1)
        except filelock.Timeout:
            raise FileExistsError(
                f"{self.path} is the store of another ReplayMemory. Use another folder, or first "
                f"delete that memory and any environment that records into it."
            ) from None
        _taken.add(self.path)
        self.close = weakref.finalize(self, _release, self.path, lock, os.getpid())
        _sweep(self.path)  # A run that was killed may have left files.

    def column(self, rows: int, leaf: Leaf) -> Mapped:
        """A column in a new file, which is removed with it."""
        size, free = rows * row_bytes(leaf), shutil.disk_usage(self.path).free
        full = OSError(
            errno.ENOSPC,
            f"the disk is too full for the store {self.path}: a leaf needs {size:,} bytes, and "
            f"{free:,} are free. Make room, use another disk, or lower the capacity",
        )
        if size > free:
            raise full
        descriptor, name = tempfile.mkstemp(_SUFFIX, _PREFIX, self.path)
        try:
            with open(descriptor, "r+b") as file:
                # Without reserved blocks, a disk that fills up later would kill us with SIGBUS.
                if hasattr(os, "posix_fallocate"):  # on Linux
                    os.posix_fallocate(descriptor, 0, size)
                file.truncate(size)
                column = Mapped(descriptor, rows, leaf)
        except OSError as error:
            os.unlink(name)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise full from error
            raise
        # At exit a thread may still be using the column, so its mappings must stay open then.
        weakref.finalize(column, _remove, column.mappings, Path(name), os.getpid()).atexit = False
        return column


def _sweep(path: Path) -> None:
    for file in path.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(PermissionError):  # Windows keeps a file while it is mapped
            file.unlink(missing_ok=True)


def _remove(mappings: list[mmap.mmap], file: Path, owner: int) -> None:
    for mapping in mappings:
        mapping.close()
    if os.getpid() == owner:  # and not an environment's forked worker
        file.unlink(missing_ok=True)


def _release(path: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:
        _sweep(path)
        _taken.discard(path)
        lock.release()
