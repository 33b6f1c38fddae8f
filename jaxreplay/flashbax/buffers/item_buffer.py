"""Items, drawn uniformly."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.constructors import make_item_buffer
from jaxreplay._src.flashbax.records import Experience, TrajectoryBuffer, TrajectoryBufferSample
from jaxreplay._src.flashbax.states import TrajectoryBufferState

__all__ = [
    "Experience",
    "TrajectoryBuffer",
    "TrajectoryBufferSample",
    "TrajectoryBufferState",
    "make_item_buffer",
]
__getattr__ = refusing(__name__)
