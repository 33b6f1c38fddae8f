"""The interface of a view, which says what the rows in the lanes mean."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

from flax import struct
from jax import Array

from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.layout import Ask
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.table import Table

if TYPE_CHECKING:
    from jaxreplay._src.storage.lanes import Lanes


class Reach(NamedTuple):
    """Which rows an example needs, around its first."""

    past: int  # earlier ones, or as many as its episode has
    future: int  # later ones
    cut: bool  # whether the end of its episode is the end of the example
    span: int  # so many, from the first, are its own, and give it its priority
    stride: int  # a slot starts at every `stride`-th row
    gaps: bool  # whether `usable` can be false


class Rows(NamedTuple):
    """What to append to the lanes. Every array has the leading axes `[time, env]`."""

    data: PyTree
    kept: Kept
    ends: Array  # the last row of an episode
    kind: Array | None = None
    each: int = 1  # rows for each step that was added; the first takes the step's priority


class View(struct.PyTreeNode):
    """Turns steps into rows, and rows into examples. `at` is a position in the lane `env`."""

    @property
    def reach(self) -> Reach:
        raise NotImplementedError

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, Rows]:
        raise NotImplementedError

    def ending(self, where: Array, kept: Kept, final_obs: PyTree) -> tuple[Self, Rows | None]:
        """The rows that end the running episodes, if any are needed."""
        return self, None

    def ends(self, kind: Array) -> Array:
        """Which kinds of row are the last of an episode. Asked only if rows have kinds."""
        raise NotImplementedError

    def usable(self, lanes: "Lanes", env: Array, at: Array) -> Array | bool:
        """Whether the rows from `at` make an example, given that they are all there."""
        raise NotImplementedError

    def read(
        self, lanes: "Lanes", table: Table, env: Array, at: Array, valid: Array, ask: Ask
    ) -> tuple[PyTree, Any]:
        raise NotImplementedError

    def as_added(self, lanes: "Lanes", data: PyTree, held: Array) -> tuple[PyTree, Array]:
        """The lanes' history as the steps and the mask that `add` would take."""
        return data, held

    def export(self) -> dict[str, Array]:
        return {}

    def restore(self, state: dict[str, Array]) -> Self:
        return self
