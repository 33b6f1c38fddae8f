"""One ring of numbers for each lane, which keeps the newest. The caller keeps the rings' heads."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take
from jaxreplay._src.xla.sums import sums_before


class Queues(struct.PyTreeNode):
    entries: Array  # int32[lanes * length]
    length: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, size: int, lanes: int) -> Self:
        return cls(jnp.zeros(size, jnp.int32), size // lanes)

    def _wrap(self, at: Array) -> Array:
        return jnp.where(at < self.length, at, at - self.length)

    def push(self, numbers: Array, lanes: Array | None, heads: Array) -> Self:
        """Write `[n, lanes]` numbers, raveled or not, and at most a ring's worth, from `heads` on.

        `lanes` is None for all. NOWHERE is skipped, as a number and as a lane.
        """
        lanes = iota(heads.size) if lanes is None else lanes
        numbers = numbers.reshape(-1, heads.size)
        real = numbers != NOWHERE
        places = (lanes * self.length)[None] + self._wrap(heads[None] + sums_before(real))
        return self.replace(entries=put(self.entries, only(real, places), numbers))

    def starts(self, heads: Array, counts: Array) -> Array:
        """Where each lane's `counts` newest numbers begin."""
        return self._wrap(heads - counts + self.length)

    def read(self, starts: Array, lane: Array, n: Array) -> Array:
        """The `n`-th number from `starts[lane]` on in `lane`."""
        return take(self.entries, lane * self.length + self._wrap(take(starts, lane) + n))
