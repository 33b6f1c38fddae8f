"""Independent items in one ring, of which the oldest leaves first."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes
from jaxreplay._src.storage.layout import Layout, Placement
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.xla.arrays import iota, only


class Items(Layout):
    """A slot is a row, and opens as it is written."""

    def place(self, items: PyTree, shape: Shape, mask: Array | None, offered: Any) -> Placement:
        kept = Kept.flat(mask, shape)
        rows, lasts = self.ring.place(kept.before, kept.total)
        opened = only(kept.flags & lasts, rows)
        changes = Changes(only(self.is_open(rows), opened), opened, reused=True)
        return Placement(self.replace(ring=self.ring.advance(kept.total)), changes, opened, items)

    def lap(self, slots: Array) -> Array:
        return self.ring.lap(slots)

    def age(self, slots: Array) -> Array:
        return self.ring.age(slots)

    def history(self) -> Array:
        return self.oldest(self.num_slots)

    def oldest(self, n: int) -> Array:
        """The `n` oldest slots in order, padded with NOWHERE."""
        return only(iota(n) < self.ring.held, self.ring.wrap(self.ring.tail + iota(n)))

    def drop_oldest(self, n: int) -> Self:
        return self.replace(ring=self.ring.replace(held=jnp.maximum(self.ring.held - n, 0)))
