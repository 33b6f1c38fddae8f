"""The libraries that we are measured against."""

import contextlib
import importlib.util
import io
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

HAS_CPPRB = importlib.util.find_spec("cpprb") is not None
# Its two ways to update a tree; the faster counts. The first is a scalar loop, which on an
# accelerator is a hundred times slower than the second, and on JAX 0.11.1 would take hours.
_LOOPS_WELL = jax.default_backend() == "cpu" and jax.__version__ != "0.11.1"
FLASHBAX_DEVICES = ("cpu", "gpu") if _LOOPS_WELL else ("gpu",)
ALPHA, BETA, EPSILON = 0.6, 0.4, 1e-6


def prioritized_flashbax(make: Callable[..., Any], device: str, **options: Any) -> Any:
    """Lets flashbax use either setting on any machine, and keeps its notices out of the report."""
    check = "flashbax.buffers.prioritised_trajectory_buffer.validate_device"
    item_check = "flashbax.buffers.prioritised_item_buffer.validate_device"
    with (
        mock.patch(check, return_value=True),
        mock.patch(item_check, return_value=True),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        return make(priority_exponent=ALPHA, device=device, **options)


def flashbax_weights(probabilities: Array) -> Array:
    return (probabilities.min() / probabilities) ** BETA


def flashbax_priorities(errors: Array) -> Array:
    return jnp.abs(errors) + EPSILON
