"""What a buffer was built for. Everything that needs a static setting reads it here."""

from jaxreplay._src.config.buffers import BufferConfig as BufferConfig
from jaxreplay._src.config.kinds import Config as Config
from jaxreplay._src.config.kinds import ItemConfig as ItemConfig
from jaxreplay._src.config.kinds import Reach as Reach
from jaxreplay._src.config.kinds import SequenceConfig as SequenceConfig
from jaxreplay._src.config.kinds import TransitionConfig as TransitionConfig
from jaxreplay._src.config.samplers import SamplerConfig as SamplerConfig
