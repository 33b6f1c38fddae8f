"""Windows, drawn uniformly."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_trajectory_buffer
from jaxreplay._src.flashbax.records import (
    BufferSample,
    BufferState,
    Experience,
    TrajectoryBuffer,
    TrajectoryBufferSample,
)
from jaxreplay._src.flashbax.states import TrajectoryBufferState

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "make_trajectory_buffer",
]
__getattr__ = refusing(__name__)
