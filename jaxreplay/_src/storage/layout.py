"""The interface of a layout, which says in which rows of the table each example lies."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

from flax import struct
from jax import Array

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import NOWHERE, zero_unless


class Ask(NamedTuple):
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

    ring: Ring

    def place(self, items: PyTree, shape: Shape, mask: Array | None, offered: Any) -> Placement:
        """Find rows for `items` with batch axes `shape`. `mask` is a scalar or has that shape.

        Under a prioritized sampler, `offered.priorities` has one for each item.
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
    def num_slots(self) -> int:
        return self.ring.length

    @property
    def size(self) -> Array:
        """How many slots are open."""
        return self.ring.held

    @property
    def population(self) -> Population:
        return Population(self.size, self.size[None], self.ring.tail[None], gaps=False)

    def is_open(self, slots: Array) -> Array:
        return self.ring.age(slots) < self.ring.held

    def rows(self, slots: Array) -> Array:
        """The rows that `update_data` writes for flat `slots`: one each, or a last axis of them."""
        return slots

    def read(self, table: Table, slots: Array, valid: Array, ask: Ask) -> tuple[PyTree, Any]:
        """The examples in flat `slots`, zero unless `valid`, and their `in_episode` or None."""
        return zero_unless(valid, table.read(slots)), None

    def contents(self, table: Table) -> tuple[PyTree, Array]:
        rows = self.history()
        return zero_unless(rows != NOWHERE, table.read(rows)), rows != NOWHERE

    def reprioritized(self, slots: Array, priorities: Callable[[Array], Array]) -> Self:
        """Hear that the priorities of `slots` may have changed."""
        return self

    def clear(self, where: Array) -> Self:
        return self.replace(ring=self.ring.clear(where))

    def export(self) -> dict[str, Array]:
        """The logical content, from which `restore` can rebuild the rest."""
        return self.ring.export()

    def restore(self, state: dict[str, Array]) -> Self:
        """A layout with these settings and the exported `state`. Reads no array of `self`."""
        return self.replace(ring=self.ring.restore(state))
