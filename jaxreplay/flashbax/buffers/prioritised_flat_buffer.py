"""Pairs of steps, drawn by priority."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_prioritised_flat_buffer
from jaxreplay._src.flashbax.records import (
    ExperiencePair,
    Indices,
    PrioritisedTrajectoryBuffer,
    PrioritisedTransitionSample,
    Probabilities,
    TransitionSample,
)
from jaxreplay._src.flashbax.states import PrioritisedTrajectoryBufferState

__all__ = [
    "ExperiencePair",
    "Indices",
    "PrioritisedTrajectoryBuffer",
    "PrioritisedTrajectoryBufferState",
    "PrioritisedTransitionSample",
    "Probabilities",
    "TransitionSample",
    "make_prioritised_flat_buffer",
]
__getattr__ = refusing(__name__)
