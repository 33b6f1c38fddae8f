"""Experience replay for JAX. Only the names exported here are public."""

from jaxreplay import gymnasium as gymnasium
from jaxreplay._src.actors.actors import Actors
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.functions import add, sample, update_priorities
from jaxreplay._src.buffers.mixture import Mixture, mixture
from jaxreplay._src.buffers.sharded import sharded
from jaxreplay._src.checkpoints import train_states as _train_states  # noqa: F401 (it registers)
from jaxreplay._src.checkpoints.checkpoint import load, save
from jaxreplay._src.constructors import item_buffer, sequence_buffer, transition_buffer
from jaxreplay._src.data.datasets import from_dataset
from jaxreplay._src.data.episodes import episodes
from jaxreplay._src.data.transfer import transfer
from jaxreplay._src.frames import FrameHistory, frame_history
from jaxreplay._src.hindsight import hindsight
from jaxreplay._src.inputs.pad import pad
from jaxreplay._src.inspection.plot import plot
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.records import Batch, Index, Step, Transition
from jaxreplay._src.sampling.base import Sampler
from jaxreplay._src.sampling.blend import Blend
from jaxreplay._src.sampling.custom import Custom
from jaxreplay._src.sampling.proportional import Proportional
from jaxreplay._src.sampling.rank import RankBased
from jaxreplay._src.sampling.recent import Recent
from jaxreplay._src.sampling.uniform import Uniform

__version__ = "0.4.0"

__all__ = [
    "Actors",
    "Batch",
    "Blend",
    "Buffer",
    "Custom",
    "FrameHistory",
    "Index",
    "Mixture",
    "Proportional",
    "RankBased",
    "Recent",
    "ReplayMemory",
    "Sampler",
    "Step",
    "Transition",
    "Uniform",
    "add",
    "episodes",
    "frame_history",
    "from_dataset",
    "hindsight",
    "item_buffer",
    "load",
    "mixture",
    "pad",
    "plot",
    "sample",
    "save",
    "sequence_buffer",
    "sharded",
    "transfer",
    "transition_buffer",
    "update_priorities",
]
