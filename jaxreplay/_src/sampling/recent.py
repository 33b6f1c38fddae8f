"""Uniform sampling among the newest examples."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.sampling.uniform import UniformSelector
from jaxreplay._src.slots import Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.sums import run_holding

_checked = functools.partial(arguments.step_count, name="count", high=arguments.MAX_CAPACITY)


@struct.dataclass
class Recent(Sampler):
    """Draws uniformly among the newest drawable examples. Priorities are accepted and ignored.

    An item buffer needs `evict="oldest"` for it.

    Attributes:
        count: How many examples **of each environment** take part, or all that it has. Items count
            as one environment, or one for each shard. It may be traced, and `with_sampler`
            changes it.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 8, sampler=jaxreplay.Recent(2)).add(jnp.arange(5))
        >>> sorted(set(buffer.sample(jax.random.key(0), 32).data.tolist()))
        [3, 4]
        >>> buffer.with_sampler(count=1).sample(jax.random.key(0), 2).data.tolist()
        [4, 4]
    """

    count: int | Array

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        return RecentSelector(UniformSelector.queues_for(population), False, _checked(self.count))

    @classmethod
    def _from_config(cls, config: SamplerConfig, values: Mapping[str, Any]) -> Sampler:
        return cls(values.get("count", 1))


class RecentSelector(UniformSelector):
    count: Array  # int32[]

    @property
    def options(self) -> dict[str, Any]:
        return {"count": _checked}

    def _counts(self, population: Population) -> Array:
        """int32[lanes]: how many of each lane's examples take part."""
        return jnp.minimum(population.counts, self.count)

    def support(self, population: Population) -> Array:
        return self._counts(population).sum(dtype=jnp.int32)

    def least_ratio(self, population: Population) -> Array:
        taking_part = jnp.maximum(self.support(population), 1)
        return population.size.astype(jnp.float32) / taking_part.astype(jnp.float32)

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        counts = self._counts(population)
        lane, n = run_holding(counts, noise.below(0, self.support(population)))
        return self._among_newest(counts, lane, n, population), self.least_ratio(population)

    def can_draw(self, slots: Array, population: Population) -> Array:
        lane = lax.div(slots, jnp.int32(population.num_slots // population.counts.size))
        oldest = self._among_newest(self._counts(population), lane, 0 * lane, population)
        return population.age(slots) <= population.age(oldest)

    def ratio(self, slots: Array, population: Population) -> Array:
        return jnp.where(self.can_draw(slots, population), self.least_ratio(population), 0)

    def export(self, population: Population) -> dict[str, Array]:
        return {"count": self.count}

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        return super().restore(state, population).replace(count=state["count"])
