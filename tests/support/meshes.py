"""Meshes of CPU devices, and buffers sharded over them."""

import math

import jax
from jax.sharding import AxisType

import jaxreplay as jr


def make_mesh(shape=(8,), names=("data",), kind=AxisType.Auto):
    devices = jax.devices("cpu")[: math.prod(shape)]
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=devices)


def sharded(kind, sampler, mesh, capacity=None):
    """`kind`'s buffer on each device along "data"."""
    n, (constructor, example, own_capacity, options) = mesh.shape["data"], kind.recipe()
    if "num_envs" in options:
        options["num_envs"] *= n
    capacity = n * (capacity or own_capacity)
    return jr.sharded(
        constructor, example, capacity, mesh=mesh, axis="data", sampler=sampler, **options
    )
