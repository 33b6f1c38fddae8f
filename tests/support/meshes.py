"""Meshes of CPU devices, and buffers sharded over them."""

import math

import jax
import numpy as np
from jax.sharding import AxisType

import jaxreplay as jr
from tests.support.kinds import ENVS, Sequences, Transitions


def make_mesh(shape=(8,), names=("data",), kind=AxisType.Auto):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=devices)


def sharded(kind, sampler, mesh, capacity=None):
    """`kind`'s buffer on each device along "data"."""
    n, example = mesh.shape["data"], kind.inputs(np.random.default_rng(0), ())
    constructor, options = jr.item_buffer, {}
    if isinstance(kind, Transitions):
        constructor = jr.transition_buffer
        options = {"autoreset": "same_step", "n_step": 3, "frame_stack": 3, "gamma": 0.5}
    elif isinstance(kind, Sequences):
        constructor, options = jr.sequence_buffer, {"length": 3, "period": 2, "episode_end": "done"}
    if options:
        options["num_envs"] = n * ENVS
    capacity = n * (capacity or jax.eval_shape(lambda: kind.make(sampler)).capacity)
    return jr.sharded(
        constructor, example, capacity, mesh=mesh, axis="data", sampler=sampler, **options
    )
