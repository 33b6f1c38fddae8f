"""Rank-based prioritization."""

import functools
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.sampling.prioritized import Prioritized
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures import wide
from jaxreplay._src.structures.noise import Noise, point_in
from jaxreplay._src.structures.power_law import PowerLaw
from jaxreplay._src.structures.rank_index import RankIndex
from jaxreplay._src.xla.indexing import NOWHERE, iota
from jaxreplay._src.xla.selects import zero_unless
from jaxreplay._src.xla.sums import count

_LEAST_PROBABILITY = 1e-37  # keeps weights finite under a very large alpha


@struct.dataclass
class RankBased(Sampler):
    """Draws example i with probability proportional to `rank_i ** -alpha`.

    Rank 1 has the largest `abs(priority)`, and among equals the newest example comes first. Ranks
    are exact after every operation. An example added without a priority takes rank 1. From Schaul
    et al. 2016, "Prioritized Experience Replay".

    Attributes:
        alpha: 0 is uniform; larger values favour the first ranks more. May be traced.
        segments: If given, the paper's approximation: the ranks are cut into this many segments
            of near-equal probability, and the examples of a segment share its probability evenly. A
            rank whose probability exceeds a segment's share forms one alone, and so does every rank
            while there are no more examples than segments.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 8, sampler=jaxreplay.RankBased(alpha=1.0))
        >>> buffer = buffer.add(jnp.array([10, 20, 30]), priority=jnp.array([2.0, 1e30, 0.1]))
        >>> best = buffer.top(3)
        >>> best.data.tolist(), (best.probability * 11).round().tolist()
        ([20, 10, 30], [6.0, 3.0, 2.0])
    """

    alpha: float | Array = 0.7
    segments: int | None = struct.field(pytree_node=False, default=None)

    def _config(self) -> SamplerConfig:
        if (segments := self.segments) is not None:
            segments = arguments.integer(segments, "segments", high=arguments.MAX_BATCH_SIZE)
        return SamplerConfig("RankBased", (("segments", segments),))

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        alpha, segments = arguments.real(self.alpha, "alpha"), config.option("segments")
        index, births = RankIndex.empty(population.num_slots), jnp.zeros(2, jnp.uint32)
        return RankSelector(*Prioritized._initial(delayed_rows), index, births, alpha, segments)


def _keys(priorities: Array, births: Array) -> Array:
    """Nonnegative floats are ordered as their bits are."""
    return jnp.concatenate([lax.bitcast_convert_type(priorities, jnp.uint32)[:, None], births], 1)


class RankSelector(Prioritized):
    """A slot's key is its priority and then its birth: the count of examples opened by then."""

    index: RankIndex
    births: Array  # uint32[2]: how many examples have opened, as a 64-bit number
    alpha: Array  # float32[]
    segments: int | None = struct.field(pytree_node=False)

    def _close_and_open(self, changes: Changes, priorities: Array | None) -> Self:
        index, births = self.index, self.births
        if changes.closed is not None:
            index = index.remove(changes.closed)
        if changes.opened is not None and priorities is not None:
            opens = changes.opened != NOWHERE
            keys = _keys(priorities, wide.plus(births, jnp.cumsum(opens.astype(jnp.int32))))
            index = index.insert(changes.opened, keys, present=False)
            births = wide.plus(births, count(opens))
        return self.replace(index=index, births=births)

    def _update(self, slots: Array, priorities: Array) -> Self:
        keys = _keys(priorities, self.index.keys(slots)[:, 1:])
        return self.replace(index=self.index.insert(slots, keys, present=True))

    def _law(self, population: Population) -> PowerLaw:
        return PowerLaw(self.alpha, jnp.maximum(population.size, 1), self.index.num_slots)

    def _ratio(self, ranks: Array, population: Population) -> Array:
        law = self._law(population)
        if self.segments is None:
            probability = law.mass(ranks) / law.octaves().masses.sum()
        else:
            segments = law.segments(self.segments)
            width, mass = segments.holding(ranks)
            probability = mass / segments.masses.sum() / jnp.maximum(width, 1).astype(jnp.float32)
        return jnp.maximum(probability, _LEAST_PROBABILITY) * law.size.astype(jnp.float32)

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        law = self._law(population)
        if self.segments is None:
            ranks = law.draw(noise, used)
        else:
            segments = law.segments(self.segments)
            total = segments.masses.sum()
            point = point_in(*noise.strata(total, used), total, noise.uniform(0))
            start, width, _ = segments.reached(point)
            ranks = start + noise.below(1, width)
        return self.index.select(ranks), self._ratio(ranks, population)

    def ratio(self, slots: Array, population: Population) -> Array:
        return self._ratio(self.index.rank(slots), population)

    def least_ratio(self, population: Population) -> Array:
        return self._ratio(jnp.maximum(population.size - 1, 0)[None], population)[0]

    def priorities(self, slots: Array) -> Array:
        return lax.bitcast_convert_type(self.index.keys(slots)[:, 0], jnp.float32)

    def top(self, k: int, population: Population) -> Array:
        return self.index.select(iota(k))

    @property
    def options(self) -> dict[str, Any]:
        return {"alpha": functools.partial(arguments.real, name="alpha")}

    def clear(self, where: Array) -> Self:
        return super().clear(where).replace(index=self.index.clear(where))

    def export(self, population: Population) -> dict[str, Array]:
        slots = iota(population.num_slots)
        by_slot = {"priority": self.priorities(slots), "birth": self.index.keys(slots)[:, 1:]}
        state = super().export(population) | {"alpha": self.alpha, "births": self.births}
        return state | zero_unless(population.is_open(slots), by_slot)

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        is_open = population.is_open(iota(population.num_slots))
        index = RankIndex.of(_keys(state["priority"], state["birth"]), is_open)
        new = super().restore(state, population)
        return new.replace(index=index, births=state["births"], alpha=state["alpha"])
