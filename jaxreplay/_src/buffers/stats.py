"""Figures about a buffer's contents, to log."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.xla.arrays import iota


def _summary(core: Core) -> dict[str, Array]:
    is_open = core.layout.is_open(iota(core.layout.num_slots))
    size, population = jnp.maximum(core.size, 1).astype(jnp.float32), core.layout.population
    priorities = jnp.where(is_open, core.selector.priorities(iota(is_open.size)), 0)
    figures = {
        "size": core.size.astype(jnp.float32),
        "squares": ((core.selector.ratios(is_open, population) / size) ** 2).sum(),
        "mean": (priorities / size).sum(),
        "max": priorities.max(),
    }
    return jax.tree.map(lambda x: x[None], figures)


def priority_stats(router: Router) -> dict[str, Array]:
    return _joined(router, router.survey(_summary))


@jax.jit
def _joined(router: Router, each: dict[str, Array]) -> dict[str, Array]:
    filled = each["size"] > 0
    share = jnp.stack([jnp.float32(router.share(i)) for i in range(len(router.cores))])
    share = jnp.where(filled, share, 0)
    squares = jnp.where(filled, share**2 * each["squares"], 0).sum()
    return {
        # An empty shard's rows are invalid, so the probabilities may sum to less than 1.
        "effective_size": share.sum() ** 2 / jnp.where(squares > 0, squares, 1),
        "mean_priority": (each["size"] / jnp.maximum(each["size"].sum(), 1) * each["mean"]).sum(),
        "max_priority": each["max"].max(),
    }
