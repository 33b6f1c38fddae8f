"""Independent items in one ring."""

import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.storage.layout import Ask, Layout, Placement
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import iota, only, zero_unless


class Items(Layout):
    """A slot is a row, and opens as it is written."""

    @property
    def num_slots(self) -> int:
        return self.ring.length

    @property
    def size(self) -> Array:
        return self.ring.held

    @property
    def population(self) -> Population:
        return Population(self.ring.held, self.ring.tail)

    def place(self, items: PyTree, shape: Shape, mask: Array | None) -> Placement:
        kept = Kept.of(mask if mask is None or not mask.ndim else mask.ravel(), (math.prod(shape),))
        rows, lasts = self.ring.place(kept.before, kept.total)
        opened = only(kept.flags & lasts, rows)
        changes = Changes(only(self.is_open(rows), opened), opened, reused=True)
        return Placement(self.replace(ring=self.ring.advance(kept.total)), changes, opened, items)

    def is_open(self, slots: Array) -> Array:
        return self.ring.age(slots) < self.ring.held

    def lap(self, slots: Array) -> Array:
        return self.ring.lap(slots)

    def age(self, slots: Array) -> Array:
        return self.ring.age(slots)

    def read(self, table: Table, slots: Array, valid: Array, ask: Ask) -> tuple[PyTree, None]:
        return zero_unless(valid, table.read(slots)), None

    def oldest(self, n: int) -> Array:
        """The `n` oldest slots in order, padded with NOWHERE."""
        return only(iota(n) < self.ring.held, self.ring.wrap(self.ring.tail + iota(n)))

    def drop_oldest(self, n: int) -> Self:
        return self.replace(ring=self.ring.replace(held=jnp.maximum(self.ring.held - n, 0)))
