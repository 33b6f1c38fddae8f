"""One ring of numbers for each lane, which keeps the newest."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.xla.arrays import NOWHERE, count, iota, only, put, sums_before, take


class Queues(struct.PyTreeNode):
    entries: Array  # int32[lanes * length]
    head: Array  # int32[lanes]

    @classmethod
    def empty(cls, size: int, lanes: int) -> Self:
        return cls(jnp.zeros(size, jnp.int32), jnp.zeros(lanes, jnp.int32))

    @property
    def _length(self) -> int:
        return self.entries.size // self.head.size

    def _wrap(self, at: Array) -> Array:
        return jnp.where(at < self._length, at, at - self._length)

    def push(self, numbers: Array, lanes: Array | None) -> Self:
        """Append `[n, lanes]` numbers, raveled or not, and at most a ring's worth.

        `lanes` is None for all. NOWHERE is skipped, as a number and as a lane.
        """
        own = iota(self.head.size) if lanes is None else lanes
        head = self.head if lanes is None else take(self.head, lanes)
        numbers = numbers.reshape(-1, own.size)
        real = numbers != NOWHERE
        places = only(real, (own * self._length)[None] + self._wrap(head[None] + sums_before(real)))
        head = self._wrap(head + count(real, 0))
        head = head if lanes is None else put(self.head, lanes, head)
        return type(self)(put(self.entries, places, numbers), head)

    def among_newest(self, counts: Array, lane: Array, n: Array) -> Array:
        """The `n`-th oldest among the `counts[lane]` newest numbers of `lane`."""
        first = self._wrap(self.head - counts + self._length)
        places = lane * self._length + self._wrap(take(first, lane) + n)
        return take(self.entries, places)
