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
from jaxreplay._src.structures.bitmap import Bitmap
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.arrays import iota, only, put, take
from jaxreplay._src.xla.fusion import once_if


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
        is_open = None if population.first is not None else Bitmap.of(jnp.zeros(num_slots, bool))
        return UniformSelector(is_open, num_slots, distinct=not self.replace)


class UniformSelector(Selector):
    """Draws a number below the population's size, and finds the slot with that number."""

    is_open: Bitmap | None  # None if the open slots are one run, which needs no state
    num_slots: int = struct.field(pytree_node=False)
    distinct: bool = struct.field(pytree_node=False)

    @property
    def sampler(self) -> Sampler:
        return Uniform(replace=not self.distinct)

    def follow(self, changes: Changes, offered: Any) -> Self:
        is_open = self.is_open
        if is_open is not None and changes.closed is not None:
            is_open = is_open.remove(changes.closed)
        if is_open is not None and changes.opened is not None:
            is_open = is_open.add(changes.opened)
        return self.replace(is_open=is_open)

    def _nth(self, n: Array, population: Population) -> Array:
        if self.is_open is not None:
            return self.is_open.select(n)
        assert population.first is not None
        slots = population.first + n
        return jnp.where(slots < self.num_slots, slots, slots - self.num_slots)

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        size = population.size
        numbers = _distinct_below(noise, size) if self.distinct else noise.below(0, size)
        return self._nth(numbers, population), jnp.ones(noise.size, jnp.float32)

    def supply(self, population: Population, batch_size: int) -> Array:
        if self.distinct:
            return jnp.minimum(population.size, batch_size)
        return super().supply(population, batch_size)

    def top(self, k: int, population: Population) -> Array:
        return self._nth(population.size - 1 - iota(k), population)

    def clear(self, where: Array) -> Self:
        if self.is_open is None:
            return self
        return self.replace(is_open=once_if(where, Bitmap.emptied, self.is_open))

    def restore(self, state: dict[str, Array], is_open: Array, population: Population) -> Self:
        return self if self.is_open is None else self.replace(is_open=Bitmap.of(is_open))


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
