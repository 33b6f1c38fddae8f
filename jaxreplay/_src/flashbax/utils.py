"""flashbax's helpers for trees and states."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.flashbax.rings import get_tree_shape_prefix
from jaxreplay._src.flashbax.states import held_steps
from jaxreplay._src.records import PyTree


def get_timestep_count(buffer_state: Any) -> Array:
    """How many steps a buffer's state holds, over all environments."""
    experience = jax.eval_shape(lambda state: state.experience, buffer_state)
    held = held_steps(buffer_state)
    return held * get_tree_shape_prefix(experience, held.ndim + 1)[-1]


def add_dim_to_args(
    func: Callable[..., Any],
    axis: int = 1,
    starting_arg_index: int | None = 1,
    ending_arg_index: int | None = None,
    kwargs_on_device_keys: Collection[str] | None = None,
) -> Callable[..., Any]:
    """`func`, whose arguments in that range and keywords of those names get a new `axis`."""

    def expanded(tree: PyTree, is_chosen: bool) -> PyTree:
        return jax.tree.map(lambda x: jnp.expand_dims(x, axis), tree) if is_chosen else tree

    @functools.wraps(func)
    def call(*args: Any, **kwargs: Any) -> Any:
        positions = range(len(args))[starting_arg_index:ending_arg_index]
        names = kwargs if kwargs_on_device_keys is None else kwargs_on_device_keys
        return func(
            *(expanded(x, i in positions) for i, x in enumerate(args)),
            **{name: expanded(x, name in names) for name, x in kwargs.items()},
        )

    return call
