"""Items, drawn by priority."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_prioritised_item_buffer
from jaxreplay._src.flashbax.records import (
    Experience,
    PrioritisedTrajectoryBuffer,
    PrioritisedTrajectoryBufferSample,
)
from jaxreplay._src.flashbax.states import PrioritisedTrajectoryBufferState

__all__ = [
    "Experience",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferSample",
    "PrioritisedTrajectoryBufferState",
    "make_prioritised_item_buffer",
]
__getattr__ = refusing(__name__)
