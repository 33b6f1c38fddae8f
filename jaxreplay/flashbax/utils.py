"""Helpers for trees and states."""

from jaxreplay._src.flashbax.absent import refusing
from jaxreplay._src.flashbax.utils import get_timestep_count, get_tree_shape_prefix

__all__ = ["get_timestep_count", "get_tree_shape_prefix"]
__getattr__ = refusing(__name__)
