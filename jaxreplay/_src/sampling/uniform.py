"""Uniform sampling, with or without replacement."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.queues import Queues
from jaxreplay._src.xla.arrays import iota, only, put, run_holding, take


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

    def _selector(self, num_slots: int, population: Population, delayed: int) -> Selector:
        arguments.choice(self.replace, "replace", (True, False))
        queues = Queues.empty(num_slots, population.counts.size) if population.gaps else None
        return UniformSelector(queues, num_slots, distinct=not self.replace)


class UniformSelector(Selector):
    """Draws a number below the population's size, and finds the slot with that number."""

    opened: Queues | None  # each lane's slots in order of opening; runs without gaps need none
    num_slots: int = struct.field(pytree_node=False)
    distinct: bool = struct.field(pytree_node=False)

    @property
    def sampler(self) -> Sampler:
        return Uniform(replace=not self.distinct)

    def follow(self, changes: Changes, offered: Any) -> Self:
        # Slots close in the order they opened, so the open ones are the newest in each queue.
        if self.opened is None or changes.opened is None:
            return self
        return self.replace(opened=self.opened.push(changes.opened))

    def _nth(self, n: Array, population: Population) -> Array:
        lane, n = run_holding(population.counts, n)
        if self.opened is not None:
            return self.opened.among_newest(population.counts, lane, n)
        length = self.num_slots // population.counts.size
        at = take(population.first, lane) + n
        return lane * length + jnp.where(at < length, at, at - length)

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        size = population.size
        numbers = _distinct_below(noise, size) if self.distinct else noise.below(0, size)
        return self._nth(numbers, population), jnp.ones((), jnp.float32)

    def supply(self, population: Population, batch_size: int) -> Array:
        if self.distinct:
            return jnp.minimum(population.size, batch_size)
        return super().supply(population, batch_size)

    def top(self, k: int, population: Population) -> Array:
        return self._nth(population.size - 1 - iota(k), population)

    def restore(self, state: dict[str, Array], is_open: Array, population: Population) -> Self:
        if self.opened is None:
            return self
        lanes = population.counts.size
        length = self.num_slots // lanes
        slots = (
            iota(lanes)[None] * length + (population.first[None] + iota(length)[:, None]) % length
        )
        opened = only(take(is_open, slots), slots)
        return self.replace(opened=Queues.empty(self.num_slots, lanes).push(opened))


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
