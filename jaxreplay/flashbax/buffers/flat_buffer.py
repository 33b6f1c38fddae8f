"""Pairs of steps, drawn uniformly."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_flat_buffer
from jaxreplay._src.flashbax.records import (
    Experience,
    ExperiencePair,
    TrajectoryBuffer,
    TransitionSample,
)
from jaxreplay._src.flashbax.states import TrajectoryBufferState

__all__ = [
    "Experience",
    "ExperiencePair",
    "TrajectoryBuffer",
    "TrajectoryBufferState",
    "TransitionSample",
    "make_flat_buffer",
]
__getattr__ = refusing(__name__)
