"""Helpers for trees and states."""

from jaxreplay._src.flashbax.rings import get_tree_shape_prefix
from jaxreplay._src.flashbax.utils import add_dim_to_args, get_timestep_count

__all__ = ["add_dim_to_args", "get_timestep_count", "get_tree_shape_prefix"]
