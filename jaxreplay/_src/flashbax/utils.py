"""flashbax's helpers for trees and states."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.inputs.spec import Shape, label, named_leaves
from jaxreplay._src.records import PyTree


def get_tree_shape_prefix(tree: PyTree, n_axes: int = 1) -> Shape:
    """The first `n_axes` sizes, which every leaf must share."""
    found = {np.shape(x)[:n_axes]: label("tree", path) for path, x in named_leaves(tree)}
    if [len(shape) for shape in found] != [n_axes]:
        came = ", ".join(f"{path} starts with {shape}" for shape, path in found.items())
        raise ValueError(f"every leaf needs the same {n_axes} leading axes: {came or 'none came'}.")
    return next(iter(found))


def get_timestep_count(buffer_state: Any) -> Array:
    """How many steps a buffer's state holds, over all environments."""
    experience = jax.eval_shape(lambda state: state.experience, buffer_state)
    held = buffer_state._held
    return held * get_tree_shape_prefix(experience, held.ndim + 1)[-1]
