"""A network in plain JAX, for the notebooks. Colab's flax 0.11.2 cannot run one on JAX 0.11."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

Layers = list[tuple[Array, Array]]  # the weights and the bias of each


class PlainMLP(NamedTuple):
    """Two normalized hidden layers, with the `init` and `apply` of a flax.linen module."""

    num_actions: int

    def init(self, key: Array, obs: Array) -> Layers:
        shapes = list(itertools.pairwise([obs.shape[-1], 64, 64, self.num_actions]))
        weights = map(jax.nn.initializers.lecun_normal(), jax.random.split(key, 3), shapes)
        return [(x, jnp.zeros(x.shape[1])) for x in weights]

    def apply(self, params: Layers, x: Array) -> Array:
        for weights, bias in params[:-1]:
            x = jax.nn.relu(jax.nn.standardize(x @ weights + bias))
        weights, bias = params[-1]
        return x @ weights + bias
