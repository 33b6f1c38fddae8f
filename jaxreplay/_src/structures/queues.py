"""One ring of numbers for each lane, which keeps the newest."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.xla.arrays import NOWHERE, count, iota, only, put, sums_before, take
from jaxreplay._src.xla.fusion import take_few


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

    def push(self, numbers: Array) -> Self:
        """Append `[n, lanes]` numbers, raveled or not, skipping NOWHERE. At most a ring's worth."""
        numbers = numbers.reshape(-1, self.head.size)
        real, starts = numbers != NOWHERE, iota(self.head.size) * self._length
        places = only(real, starts[None] + self._wrap(self.head[None] + sums_before(real)))
        return type(self)(
            put(self.entries, places, numbers), self._wrap(self.head + count(real, 0))
        )

    def among_newest(self, counts: Array, lane: Array, n: Array) -> Array:
        """The `n`-th oldest of a lane's `counts` newest."""
        first = self._wrap(self.head - counts + self._length)
        places = lane * self._length + self._wrap(take(first, lane) + n)
        return take_few(self.entries, places)
