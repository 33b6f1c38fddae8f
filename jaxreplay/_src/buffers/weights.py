"""Importance weights. Before normalization, a weight is its row's bias to the power of -beta."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Drawn
from jaxreplay._src.records import Batch

Normalize = Literal["batch", "buffer"] | None


def reference_bias(drawn: Drawn, normalize: Normalize, least: Callable[[], Array]) -> Array:
    """The bias that gets weight 1. `least()` is the least that the buffer could give."""
    if normalize is None:
        return jnp.ones((), jnp.float32)
    valid = drawn.valid if drawn.bias.ndim else drawn.valid[0]  # The valid rows come first.
    in_batch = jnp.where(valid, drawn.bias, jnp.inf).min()
    return in_batch if normalize == "batch" else jnp.minimum(in_batch, least())


def weigh(batch: Batch, bias: Array, beta: Array, reference: Array | float) -> Batch:
    """Dividing by the `reference` bias before the power keeps weights finite."""
    valid = batch.valid if bias.ndim else batch.valid[0]
    relative = jnp.where(valid, reference / jnp.where(valid, bias, 1), 1)
    return batch.replace(weight=jnp.where(batch.valid, relative**beta, 0))
