"""Figures about a buffer's contents, to log."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router


def _summary(core: Core) -> dict[str, Array]:
    """One core's figures, each with an axis of one along which cores and shards are joined."""
    size, population = jnp.maximum(core.size, 1).astype(jnp.float32), core.layout.population
    priorities = core.priorities(core.everything())
    figures = {
        "size": core.size.astype(jnp.float32),
        "squares": ((core.selector.all_ratios(population) / size) ** 2).sum(),
        "mean": (priorities / size).sum(),
        "max": priorities.max(),
        "default": core.default_priority,
    }
    return jax.tree.map(lambda x: x[None], figures)


def priority_stats(router: Router) -> dict[str, Array]:
    return _joined(router, router.survey(_summary))


@jax.jit
def _joined(router: Router, each: dict[str, Array]) -> dict[str, Array]:
    filled = each["squares"] > 0
    share = jnp.stack([jnp.float32(router.share(i)) for i in range(len(router.cores))])
    share = jnp.where(filled, share, 0)
    squares = jnp.where(filled, share**2 * each["squares"], 0).sum()
    return {
        # An empty shard's rows are invalid, so the probabilities may sum to less than 1.
        "effective_size": share.sum() ** 2 / jnp.where(squares > 0, squares, 1),
        "mean_priority": (each["size"] / jnp.maximum(each["size"].sum(), 1) * each["mean"]).sum(),
        "max_priority": each["max"].max(),
        "default_priority": each["default"].max(),
    }
