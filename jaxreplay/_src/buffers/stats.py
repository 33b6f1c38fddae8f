"""Figures about a buffer's contents, to log."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router


class Census(NamedTuple):
    """What is known of each slot without reading any data."""

    age: Array  # int32; -1 where the slot is closed
    probability: Array  # float32
    priority: Array  # float32
    held: Array  # int32[lane]: how many rows each lane holds


def _census(core: Core) -> Census:
    index, size = core.everything(), jnp.maximum(core.size, 1).astype(jnp.float32)
    probability = core.selector.all_ratios(core.layout.population) / size
    return Census(
        core.age(index), probability, core.priorities(index), core.layout.ring.held.ravel()
    )


@functools.partial(jax.jit, static_argnums=1)
def census(router: Router, pool: int) -> Census:
    """Of one pool, through all its shards. The probabilities count its share of a batch."""
    own = router.survey(_census, pool=pool)
    return own._replace(probability=own.probability * router.share(pool))


def _summary(core: Core) -> dict[str, Array]:
    """One core's figures, each with an axis of one along which cores and shards are joined."""
    (age, probability, priority, _), size = _census(core), core.size.astype(jnp.float32)
    figures = {
        "size": size,
        "squares": (probability**2).sum(),
        "age": (probability * age.astype(jnp.float32)).sum(),
        "mean": (priority / jnp.maximum(size, 1)).sum(),
        "max": priority.max(),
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
        "drawn_age": (share * each["age"]).sum() / jnp.where(squares > 0, share.sum(), 1),
        "mean_priority": (each["size"] / jnp.maximum(each["size"].sum(), 1) * each["mean"]).sum(),
        "max_priority": each["max"].max(),
        "default_priority": each["default"].max(),
    }
