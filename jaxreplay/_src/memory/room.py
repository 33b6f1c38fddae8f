"""How much memory there is. A host grants more than it has, and kills the process that uses it."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import psutil

from jaxreplay._src.records import PyTree

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, for cgroups 2 and then 1: the files with a group's limit and its use, and the
# prefix of the lines in memory.stat that count its descendants too.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_RESERVE = 2**28  # bytes that are left free, so that the memory can still be saved


def _control_groups() -> Iterator[tuple[int, int]]:
    """The limit and the free bytes of each group around this process, as under Slurm or Docker."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        (limit_file, use_file, prefix), own = _FILES[controller], Path(path.lstrip("/"))
        for group in (_GROUPS / controller / x for x in (own, *own.parents)):
            # A group may have no limit, or lie outside the container.
            with contextlib.suppress(OSError, ValueError):
                limit, used = (int((group / x).read_text()) for x in (limit_file, use_file))
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(int(stat.get(f"{prefix}{x}_file", 0)) for x in ("active", "inactive"))
                yield limit, limit - used + cached


def _host_total() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _control_groups())])


def require_free(size: int) -> None:
    """Refuse to take `size` more bytes of the host's memory, unless it has them now."""
    free = min([psutil.virtual_memory().available, *(free for _, free in _control_groups())])
    if size + _RESERVE > free:
        raise MemoryError(
            f"the host has only {free / 1e6:,.0f} MB of memory left, which is too little for more "
            f"rows. The memory keeps what it holds, and can be sampled and saved. Go on from a "
            f"checkpoint with store=pathlib.Path(folder), or with a lower capacity."
        )


def require_fit(on_device: PyTree, on_host: int = 0) -> None:
    """Refuse a buffer with these abstract arrays, and so many bytes on the host, if too large."""
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(on_device))
    stats = jax.device_put(np.int32(0)).devices().pop().memory_stats() or {}
    if size > (limit := stats.get("bytes_limit") or _host_total()):
        raise too_large_for_device(f"it takes {size / 1e9:,.1f} GB of {limit / 1e9:,.1f}")
    size = on_host if "bytes_limit" in stats else on_host + size  # A CPU's arrays are the host's.
    if size > (limit := _host_total()):
        raise MemoryError(
            f"the buffer is too large for the host's memory: it takes {size / 1e9:,.1f} GB, and "
            f"this process may use {limit / 1e9:,.1f}. Compress its frames with "
            f"store='compressed', keep it on disk with store=pathlib.Path(folder), or lower the "
            f"capacity."
        )


def too_large_for_device(detail: str) -> MemoryError:
    return MemoryError(
        f"the buffer is too large for the device: {detail}. A ReplayMemory keeps its large leaves "
        f"in the host's memory with store='host' or 'compressed', and on disk with "
        f"store=pathlib.Path(folder); memory.save then writes it out without a snapshot."
    )
