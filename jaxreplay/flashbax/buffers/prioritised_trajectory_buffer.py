"""Windows, drawn by priority."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_prioritised_trajectory_buffer
from jaxreplay._src.flashbax.records import (
    BufferSample,
    BufferState,
    Experience,
    Indices,
    Priorities,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
    Probabilities,
    TrajectoryBuffer,
    TrajectoryBufferSample,
)
from jaxreplay._src.flashbax.states import PrioritisedTrajectoryBufferState, TrajectoryBufferState

__all__ = [
    "BufferSample",
    "BufferState",
    "Experience",
    "Indices",
    "Priorities",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "Probabilities",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "make_prioritised_trajectory_buffer",
]
__getattr__ = refusing(__name__)
