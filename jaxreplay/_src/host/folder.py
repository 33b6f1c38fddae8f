"""A folder of memory-mapped files, which one memory owns for as long as it lives."""

import errno
import math
import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path

import filelock
import numpy as np

from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape

_PREFIX, _SUFFIX, _LOCK = "jaxreplay-store-", ".rows", "jaxreplay-store.lock"
_ROWS = re.compile(rf"{_PREFIX}\w+\{_SUFFIX}")


class Folder:
    """The files mean nothing without the memory's bookkeeping, so they go when it does."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()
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
        _sweep(self.path)  # what a killed run left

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
            # Without reserved blocks, a disk that fills up later would kill us with SIGBUS.
            if hasattr(os, "posix_fallocate"):  # on Linux
                os.posix_fallocate(descriptor, 0, size)
            mapped = np.memmap(name, dtype, "r+", shape=shape)
        except OSError as error:
            os.unlink(name)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise full from error
            raise
        finally:
            os.close(descriptor)
        weakref.finalize(mapped, _remove, Path(name), os.getpid())
        return np.asarray(mapped)


def _sweep(path: Path) -> None:
    for file in path.glob(f"{_PREFIX}*{_SUFFIX}"):
        file.unlink(missing_ok=True)


def _remove(file: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not an environment's forked worker
        file.unlink(missing_ok=True)


def _release(path: Path, lock: filelock.BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:
        _sweep(path)
        lock.release()
