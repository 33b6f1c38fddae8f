"""A layout says in which rows of the table each example lies. The simplest is a ring of items."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.config import Reach
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept, Ring
from jaxreplay._src.xla.indexing import NOWHERE, iota, only


class ReadOptions(NamedTuple):
    """One call's options for reading examples. None stands for the buffer's own."""

    gamma: Array | None = None
    n_step: Array | None = None


class Placement(NamedTuple):
    """The result of a change to a layout."""

    layout: "Layout"
    changes: Changes
    rows: Array | None = None  # int32[...]: where `data` goes, each distinct or NOWHERE
    data: PyTree = None


class Layout(struct.PyTreeNode):
    """Bookkeeping without data. By default a slot is a row, and is open while the ring holds it.

    Queries take slots in an array of any shape, and may give anything for those out of range.
    """

    if TYPE_CHECKING:

        @property
        def ring(self) -> Ring:
            """A field or a property of each subclass."""

    def after(self, reads: PyTree) -> Self:
        """The same layout, whose next write XLA schedules after `reads`."""
        return self.replace(ring=self.ring.after(reads)[0])

    def in_turn(self, positions: Array) -> Array:
        """`positions`, unchanged. XLA schedules a write to them after those reads."""
        return self.ring.in_turn(positions)

    def place(
        self, items: PyTree, shape: Shape, mask: Array | None, priorities: Array | None
    ) -> Placement:
        """Find rows for `items` with batch axes `shape`. `mask` is a scalar or has that shape.

        `priorities` is float32[items] under a sampler that keeps any, for an eviction to go by.
        """
        raise NotImplementedError

    def lap(self, slots: Array) -> Array:
        """A number that differs between the successive examples in a slot."""
        raise NotImplementedError

    def age(self, slots: Array) -> Array:
        raise NotImplementedError

    def history(self) -> Array:
        """The rows in use, from the oldest, then NOWHERE: `[n]`, or `[time, env]`."""
        raise NotImplementedError

    @property
    def reach(self) -> Reach:
        return Reach()

    @property
    def num_slots(self) -> int:
        return self.ring.length

    @property
    def size(self) -> Array:
        """How many slots are open."""
        return self.ring.held

    @property
    def population(self) -> Population:
        size, first = self.size, self.ring.tail[None]
        return Population(self.num_slots, size, size[None], first, None, self.is_open, self.age)

    def is_open(self, slots: Array) -> Array:
        return self.ring.age(slots) < self.ring.held

    def rows(self, slots: Array) -> Array:
        """The rows that `update_data` writes for flat `slots`: one each, or a last axis of them."""
        return slots

    def read(
        self, table: Table, slots: Array, valid: Array, options: ReadOptions
    ) -> tuple[PyTree, Any]:
        """The examples in flat `slots`, zero unless `valid`, and their `in_episode` or None."""
        return table.read(only(valid, slots)), None

    def steps(self, table: Table, rows: Array) -> tuple[PyTree, Array]:
        """The item or step in each of flat `rows`, or else zeros, and which rows hold one."""
        held = (rows < self.num_slots) & self.is_open(rows)
        return table.read(only(held, rows)), held

    def contents(self, table: Table) -> tuple[PyTree, Array]:
        rows = self.history()
        return table.read(rows), rows != NOWHERE

    def reprioritized(self, slots: Array, priorities: Callable[[Array], Array]) -> Self:
        """The layout after the priorities of `slots` may have changed."""
        return self

    def rewritten(self, rows: Array, table: Table, paths: Collection[str]) -> Self:
        """The layout after the leaves at `paths` have changed in these `rows` of `table`."""
        return self

    def clear(self, where: Array) -> Self:
        return self.replace(ring=self.ring.clear(where))

    def export(self) -> dict[str, Array]:
        """The logical content, from which `restore` can rebuild the rest."""
        return self.ring.export()

    def restore(self, state: dict[str, Array]) -> Self:
        """A layout with these settings and the exported `state`. Reads no array of `self`."""
        return self.replace(ring=self.ring.restore(state))


class ItemRing(Layout):
    """Items, of which the oldest leaves first. A slot opens as its row is written."""

    ring: Ring

    def place(self, items: PyTree, shape: Shape, mask: Array | None, priorities: Any) -> Placement:
        kept = Kept.flat(mask, shape)
        rows, lasts = self.ring.place(kept.before, kept.total)
        opened = only(kept.flags & lasts, rows)
        changes = Changes(only(self.is_open(rows), opened), opened)
        return Placement(self.replace(ring=self.ring.advance(kept.total)), changes, opened, items)

    def lap(self, slots: Array) -> Array:
        return self.ring.lap(slots)

    def age(self, slots: Array) -> Array:
        return self.ring.age(slots)

    def slot_at(self, env: Array, age: Array) -> Array:
        """The slot of that age, whether or not it is open, or -1 if there can be none."""
        exists = (env == 0) & (age >= 0) & (age < self.num_slots)
        return jnp.where(exists, self.ring.wrap(self.ring.head - 1 - age), -1)

    def history(self) -> Array:
        return self.oldest(self.num_slots)

    def oldest(self, n: int) -> Array:
        """The `n` oldest slots in order, padded with NOWHERE."""
        return only(iota(n) < self.ring.held, self.ring.wrap(self.ring.tail + iota(n)))

    def drop_oldest(self, n: int) -> Self:
        return self.replace(ring=self.ring.replace(held=jnp.maximum(self.ring.held - n, 0)))
