"""A folder of memory-mapped files, which one memory owns for as long as it lives."""

import contextlib
import errno
import math
import mmap
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock
import numpy as np

from jaxreplay._src.inputs.arguments import local_folder
from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape

_PREFIX, _SUFFIX, _LOCK = "jaxreplay-store-", ".rows", "jaxreplay-store.lock"
_ROWS = re.compile(rf"{_PREFIX}\w+\{_SUFFIX}")


class Folder:
    """The files mean nothing without the memory's bookkeeping, so they go when it does."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self.path = local_folder(path)
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"store must be a folder, but {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        names = sorted(x.name for x in self.path.iterdir() if x.name != _LOCK)
        if foreign := [name for name in names if not _ROWS.fullmatch(name)]:
            raise FileExistsError(
                f"{self.path} holds something else, such as {foreign[0]!r}. Give store a new or "
                f"empty folder. To open a checkpoint, call memory.load."
            )
        lock = filelock.FileLock(self.path / _LOCK, thread_local=False)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise FileExistsError(
                f"{self.path} is the store of another ReplayMemory. Use another folder, or first "
                f"delete that memory and any environment that records into it."
            ) from None
        self.close = weakref.finalize(self, _release, self.path, lock, os.getpid())
        _sweep(self.path)  # A run that was killed may have left files.

    def zeros(self, shape: Shape, dtype: DType) -> np.ndarray:
        """An array in a new file, which is removed with it."""
        size, free = math.prod(shape) * dtype.itemsize, shutil.disk_usage(self.path).free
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
                mapping = mmap.mmap(descriptor, size)
        except OSError as error:
            os.unlink(name)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise full from error
            raise
        array = np.ndarray(shape, dtype, mapping)
        # At exit a thread may still be using the array, so its mapping must stay open then.
        weakref.finalize(array, _remove, mapping, Path(name), os.getpid()).atexit = False
        return array


def _sweep(path: Path) -> None:
    for file in path.glob(f"{_PREFIX}*{_SUFFIX}"):
        with contextlib.suppress(PermissionError):  # Windows keeps a file while it is mapped
            file.unlink(missing_ok=True)


def _remove(mapping: mmap.mmap, file: Path, owner: int) -> None:
    mapping.close()
    if os.getpid() == owner:  # and not an environment's forked worker
        file.unlink(missing_ok=True)


def _release(path: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:
        _sweep(path)
        lock.release()
