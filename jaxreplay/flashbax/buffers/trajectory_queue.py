"""Steps, first in and first out."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_trajectory_queue
from jaxreplay._src.flashbax.records import Experience, TrajectoryQueue, TrajectoryQueueSample
from jaxreplay._src.flashbax.states import TrajectoryQueueState

__all__ = [
    "Experience",
    "TrajectoryQueue",
    "TrajectoryQueueSample",
    "TrajectoryQueueState",
    "make_trajectory_queue",
]
__getattr__ = refusing(__name__)
