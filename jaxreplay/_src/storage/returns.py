"""Discounted sums of rewards."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.selects import align, zero_unless
from jaxreplay._src.xla.sums import running_products, times_or_zero


def returns(
    rewards: PyTree, discounts: PyTree, counts: Array, goes_on: Array, gamma: Array
) -> tuple[PyTree, PyTree]:
    """The reward and the discount of each transition.

    Steps that do not count, or that follow a discount of 0, may hold anything, NaN included.

    Args:
        rewards: `[batch, steps, ...]`.
        discounts: None, `[batch, steps]`, or like the rewards.
        counts: bool[batch, steps], true for the first steps of each row.
        goes_on: bool[batch]: whether to bootstrap.
        gamma: A scalar, or one for each row.
    """

    def under(discount: Array | None, rewards: PyTree) -> tuple[PyTree, Array]:
        factors = align(gamma, counts if discount is None else discount)
        if discount is not None:
            factors *= zero_unless(counts, discount)
        factors = jnp.where(align(counts, factors), factors, 1)
        if discount is not None and counts.shape[1] > 1:
            after_zero = running_products((factors != 0).astype(factors.dtype), 1) == 0
            factors = jnp.where(after_zero & ~jnp.isfinite(factors), 0, factors)
        products = running_products(factors, 1)
        before = jnp.concatenate([jnp.ones_like(products[:, :1]), products[:, :-1]], 1)

        def total(reward: Array) -> Array:
            weight = align(before, reward).astype(reward.dtype)
            return times_or_zero(weight, zero_unless(counts, reward)).sum(1)

        return jax.tree.map(total, rewards), zero_unless(goes_on, products[:, -1])

    if discounts is None:
        return under(None, rewards)
    pairs = jax.tree.map(under, discounts, rewards)
    reward = jax.tree.map(lambda _, pair: pair[0], discounts, pairs)
    return reward, jax.tree.map(lambda _, pair: pair[1], discounts, pairs)
