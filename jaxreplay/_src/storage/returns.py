"""Discounted sums of rewards."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import align, running_products, zero_unless


def returns(
    rewards: PyTree, discounts: PyTree, counts: Array, goes_on: Array, gamma: Array
) -> tuple[PyTree, PyTree]:
    """The reward and the discount of each transition.

    Args:
        rewards: `[batch, steps, ...]`. Those that do not count may hold anything, NaN included.
        discounts: None, `[batch, steps]`, or like the rewards.
        counts: bool[batch, steps], true for the first steps of each row.
        goes_on: bool[batch]: whether to bootstrap.
        gamma: A scalar.
    """

    def under(discount: Array | None, rewards: PyTree) -> tuple[PyTree, Array]:
        factors = gamma if discount is None else gamma * zero_unless(counts, discount)
        products = running_products(jnp.where(align(counts, factors), factors, 1), 1)
        before = jnp.concatenate([jnp.ones_like(products[:, :1]), products[:, :-1]], 1)

        def total(reward: Array) -> Array:
            weight, reward = align(before, reward).astype(reward.dtype), zero_unless(counts, reward)
            if discount is not None:  # what follows a discount of 0 may hold anything too
                reward = jnp.where((weight != 0) | jnp.isfinite(reward), reward, 0)
            return (weight * reward).sum(1)

        return jax.tree.map(total, rewards), zero_unless(goes_on, products[:, -1])

    if discounts is None:
        return under(None, rewards)
    pairs = jax.tree.map(under, discounts, rewards)
    reward = jax.tree.map(lambda _, pair: pair[0], discounts, pairs)
    return reward, jax.tree.map(lambda _, pair: pair[1], discounts, pairs)
