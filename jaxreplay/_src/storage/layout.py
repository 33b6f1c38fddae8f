"""The interface of a layout, which says in which rows of the table each example lies."""

from typing import Any, NamedTuple, Self

from flax import struct
from jax import Array

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.table import Table


class Ask(NamedTuple):
    """One call's options for reading examples. None stands for the buffer's own."""

    gamma: Array | None = None


class Placement(NamedTuple):
    """The result of a change to a layout."""

    layout: "Layout"
    changes: Changes
    rows: Array | None = None  # int32[...]: where `data` goes, each distinct or NOWHERE
    data: PyTree = None


class Layout(struct.PyTreeNode):
    """Bookkeeping without data. Queries take slots that are in range, in an array of any shape."""

    ring: Ring

    @property
    def num_slots(self) -> int:
        raise NotImplementedError

    @property
    def size(self) -> Array:
        """How many slots are open."""
        raise NotImplementedError

    @property
    def population(self) -> Population:
        raise NotImplementedError

    def place(self, items: PyTree, shape: Shape, mask: Array | None) -> Placement:
        """Find rows for `items` with batch axes `shape`. `mask` is a scalar or has that shape."""
        raise NotImplementedError

    def is_open(self, slots: Array) -> Array:
        raise NotImplementedError

    def lap(self, slots: Array) -> Array:
        """A number that differs between the successive examples in a slot."""
        raise NotImplementedError

    def age(self, slots: Array) -> Array:
        raise NotImplementedError

    def rows(self, slots: Array) -> Array:
        """The rows that `update_steps` writes to: one for each slot, or a last axis of them."""
        raise NotImplementedError

    def read(self, table: Table, slots: Array, valid: Array, ask: Ask) -> tuple[PyTree, Any]:
        """The examples in flat `slots`, zero unless `valid`, and their `in_episode` or None."""
        raise NotImplementedError

    def clear(self, where: Array) -> Self:
        return self.replace(ring=self.ring.clear(where))

    def export(self) -> dict[str, Array]:
        """The logical content, from which `restore` can rebuild the rest."""
        return self.ring.export()

    def restore(self, state: dict[str, Array]) -> Self:
        """A layout with these settings and the exported `state`. Reads no array of `self`."""
        return self.replace(ring=self.ring.restore(state))
