"""What the layers may know of a buffer, beyond its public methods."""

from typing import Any

from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.records import Index


def settings(buffer: Buffer) -> list[Any]:
    """The signature of each pool, or of the buffer itself."""
    return [core.signature for core in buffer._router.cores]


def unpadded_frames(buffer: Buffer, index: Index) -> Array:
    """For transitions, how many of the newest frames of `obs` are not padding of zeros."""
    return buffer._router.read_at(Core.unpadded_frames, index)
