"""How much memory a piece of work takes at its peak, as Linux with glibc counts it."""

import ctypes
import gc
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def _status(name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def private_bytes() -> int:
    """What the kernel cannot drop. The pages of mapped files are its cache, and do not count."""
    return sum(map(_status, ("RssAnon", "RssShmem", "VmSwap")))


class PrivatePeak(threading.Thread):
    """The most `private_bytes` since it was started, as sampled every few milliseconds."""

    bytes = 0

    def run(self) -> None:
        while True:
            self.bytes = max(self.bytes, private_bytes())
            time.sleep(0.005)


def with_peak(work: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and by how many bytes the resident memory grew at most."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the work could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status("VmRSS")
    result = jax.block_until_ready(work())
    return result, _status("VmHWM") - before
