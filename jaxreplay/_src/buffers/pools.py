"""Routes operations to the pools of a mixture."""

from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.buffers import reads
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.buffers.weights import Normalize, reference_bias, weigh
from jaxreplay._src.records import Batch, Index
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.structures.shares import allot, expected_rows, interleaving
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.selects import select


class Pools(Router):
    shares: Array  # float32[pools]
    pool_names: tuple[str, ...] = struct.field(pytree_node=False)

    REFUSALS: ClassVar[Mapping[str, str]] = {
        "peek": (
            "a mixture has no peek and pop of its own. Use mixture.pools[name], and put the result "
            "back with mixture.with_pool(name, pool)."
        ),
        "contents": "a mixture has no contents of its own. Use mixture.pools[name].contents().",
    }

    @property
    def names(self) -> tuple[str, ...]:
        return self.pool_names

    def to_core(self, i: int, core: Core, index: Index) -> Index:
        return Index(jnp.where(jnp.asarray(index.pool) == i, index.slot, -1), index.lap)

    def from_core(self, i: int, core: Core, index: Index) -> Index:
        return index.replace(pool=jnp.full_like(index.slot, i))

    def _supply(self, batch_size: int) -> Array:
        return jnp.stack([core.supply(batch_size) for core in self.cores])

    def share(self, i: int) -> Array:
        return expected_rows(self.shares, self._supply(1), 1)[i]

    def draw(
        self, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
    ) -> Batch:
        allot_key, shuffle_key, *keys = jax.random.split(key, len(self.cores) + 2)
        used = allot(
            jax.random.uniform(allot_key, (), jnp.float32), self.shares, self._supply(n), n
        )
        draws = [core.draw(keys[i], n, used[i]) for i, core in enumerate(self.cores)]

        # Lay each pool's valid draws end to end, and take them in random order.
        pool, picked = interleaving(used, jax.random.permutation(shuffle_key, iota(n)))
        draws = jax.tree.map(lambda x: jnp.broadcast_to(x, (n,)), draws)
        drawn = jax.tree.map(lambda *xs: take(jnp.concatenate(xs), picked), *draws)
        index = drawn.index.replace(pool=pool)

        batch, *others = (
            core.batch(drawn.replace(index=self.to_core(i, core, index)), options)
            for i, core in enumerate(self.cores)
        )
        for i, other in enumerate(others, 1):
            batch = select(pool == i, other, batch)
        share = take(used, pool).astype(jnp.float32) / n
        batch = batch.replace(index=index, probability=drawn.probability * share)
        reference = reference_bias(drawn, normalize, lambda: self._least_bias(n))
        return reads.sealed(weigh(batch, drawn.bias, beta, reference))

    def _least_bias(self, n: int) -> Array:
        least = jnp.stack([core.least_bias(1) for core in self.cores])
        return jnp.where(expected_rows(self.shares, self._supply(n), n) > 0, least, jnp.inf).min()
