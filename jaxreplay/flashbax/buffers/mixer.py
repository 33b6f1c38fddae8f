"""Samples from several buffers at once."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay.flashbax.buffers import *  # noqa: F403
from jaxreplay.flashbax.buffers import __all__ as __all__

__getattr__ = refusing(__name__)
