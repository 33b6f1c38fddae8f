"""Keeps the processes that share a buffer in step, also when one of them fails."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.state import Members

_LONGEST = 64  # bytes in a string that is gathered


class Team(NamedTuple):
    """A buffer on one process's own devices has a team of one, even in a distributed run."""

    shared: bool = False

    @classmethod
    def of(cls, buffer: Buffer) -> Self:
        sharding = Members.of(buffer).sharding
        if sharding is None or sharding.is_fully_addressable:
            return cls(shared=False)
        devices: Any = sharding.device_set
        holders = sorted({device.process_index for device in devices})
        if len(holders) < jax.process_count():
            raise ValueError(
                f"this buffer lies in the processes {holders}, but save and load need a mesh that "
                f"spans all {jax.process_count()} processes of the run, or only one."
            )
        return cls(shared=True)

    @property
    def leads(self) -> bool:
        return not self.shared or jax.process_index() == 0

    def gather(self, word: str) -> list[str]:
        """The string that each process passes, starting with that of the first process."""
        if not self.shared:
            return [word]
        own = np.frombuffer(word.encode().ljust(_LONGEST), np.uint8)
        return [bytes(x).decode().strip() for x in multihost_utils.process_allgather(own)]

    def fetch(self, x: jax.Array) -> np.ndarray:
        """All of a small array, in every process."""
        return multihost_utils.process_allgather(x, tiled=True) if self.shared else np.asarray(x)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all at the end of the block, and fail everywhere if it failed anywhere."""
        try:
            yield
        except Exception:
            self.gather("failed")
            raise
        if "failed" in (words := self.gather("done")):
            raise OSError(f"process {words.index('failed')} failed; its own error says why.")
