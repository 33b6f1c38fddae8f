"""Samples from several buffers at once."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.mixer import make_mixer
from jaxreplay._src.flashbax.records import Mixer

__all__ = ["Mixer", "make_mixer"]
__getattr__ = refusing(__name__)
