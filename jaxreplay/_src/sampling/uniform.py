"""Uniform sampling, with or without replacement."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.queues import Queues
from jaxreplay._src.xla.indexing import iota, only, put, take
from jaxreplay._src.xla.sums import run_holding


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Uniform(Sampler):
    """Draws every example equally often. Priorities are accepted and ignored.

    Attributes:
        replace: If False, no example comes twice in a batch, every subset is equally likely, and
            the rows beyond the buffer's size are invalid.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 8, sampler=jaxreplay.Uniform(replace=False))
        >>> batch = buffer.add(jnp.array([5, 6, 7])).sample(jax.random.key(0), 4)
        >>> sorted(batch.data[batch.valid].tolist())
        [5, 6, 7]
    """

    replace: bool = True

    def _config(self) -> SamplerConfig:
        arguments.choice(self.replace, "replace", (True, False))
        return SamplerConfig("Uniform", (("replace", self.replace),))

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        return UniformSelector(UniformSelector.queues_for(population), distinct=not self.replace)


class UniformSelector(Selector):
    """Draws a number below the count of open slots, and finds the slot with that number."""

    opened: Queues | None  # each lane's slots in order of opening; lanes without gaps need none
    distinct: bool = struct.field(pytree_node=False)

    @staticmethod
    def queues_for(population: Population) -> Queues | None:
        lanes = population.counts.size
        return None if population.opened is None else Queues.empty(population.num_slots, lanes)

    def apply_changes(self, changes: Changes, offered: Any) -> Self:
        # Slots close in the order they opened, so the open ones are the newest in each queue.
        if self.opened is None or changes.opened is None or changes.opened_before is None:
            return self
        return self.replace(
            opened=self.opened.push(changes.opened, changes.lanes, changes.opened_before)
        )

    def _among_newest(self, counts: Array, lane: Array, n: Array, population: Population) -> Array:
        """The `n`-th oldest among the `counts[lane]` newest open slots of `lane`."""
        if self.opened is not None and population.opened is not None:
            return self.opened.read(self.opened.starts(population.opened, counts), lane, n)
        length = population.num_slots // counts.size
        at = take(population.first + (population.counts - counts), lane) + n
        return lane * length + jnp.where(at < length, at, at - length)

    def _numbered(self, numbers: Array, population: Population) -> Array:
        """The open slots with these `numbers`, which count lane by lane from the oldest."""
        counts = population.counts
        return self._among_newest(counts, *run_holding(counts, numbers), population)

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        size = population.size
        numbers = _distinct_below(noise, size) if self.distinct else noise.below(0, size)
        return self._numbered(numbers, population), self.least_ratio(population)

    def supply(self, population: Population, batch_size: int) -> Array:
        if self.distinct:
            return jnp.minimum(population.size, batch_size)
        return super().supply(population, batch_size)

    def ratio(self, slots: Array, population: Population) -> Array:
        return jnp.ones(slots.shape, jnp.float32)

    def least_ratio(self, population: Population) -> Array:
        return jnp.ones((), jnp.float32)

    def top(self, k: int, population: Population) -> Array:
        return self._numbered(population.size - 1 - iota(k), population)

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        if (queues := self.queues_for(population)) is None or population.opened is None:
            return self
        lanes = population.counts.size
        length = population.num_slots // lanes
        places = (population.first[None] + iota(length)[:, None]) % length  # from the oldest
        slots = iota(lanes)[None] * length + places
        starts = queues.starts(population.opened, population.counts)
        return self.replace(
            opened=queues.push(only(population.is_open(slots), slots), None, starts)
        )


def _distinct_below(noise: Noise, size: Array) -> Array:
    """The first numbers of a Fisher-Yates shuffle of `range(size)`, without the array.

    Step i swaps place i with a random `target[i] >= i`, and yields what lay there. That is the
    target's own number, unless an earlier step swapped something in.
    """
    step = iota(noise.size)
    target = step + noise.below(0, jnp.maximum(size - step, 1))

    # What lies in place i at step i came from the last step that targeted it, and so on back.
    giver = jnp.full_like(step, -1).at[only(target != step, target)].max(step, mode="drop")
    origin = jnp.where(giver < 0, step, giver)
    for _ in range((noise.size - 1).bit_length()):
        origin = take(origin, origin)

    target, step = lax.sort((target, step), num_keys=2)
    repeated = jnp.pad(target[1:] == target[:-1], (1, 0))
    return put(target, step, jnp.where(repeated, take(origin, jnp.roll(step, 1)), target))
