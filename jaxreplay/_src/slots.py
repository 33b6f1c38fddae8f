"""What layouts tell samplers. Neither side knows more of the other than this."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from jax import Array

PriorityFrom = Literal["max", "first", "last"]


class Delay(NamedTuple):
    """Links a write's inputs to slots, in a layout whose slots open some time after the write.

    The rows of the k-th opened slot of a lane are `recent[k * stride :][:span]`.
    """

    written: Array  # int32[inputs]: the row that each input went to, or NOWHERE
    recent: Array  # int32[rows, lanes]: consecutive rows
    stride: int
    span: int
    # int32[rows, lanes]: each row's place in its episode. If given, a slot's rows end with that.
    depth: Array | None
    priority_from: PriorityFrom


class Changes(NamedTuple):
    """How a write changed the set of open slots. Closing comes before opening.

    The lists hold distinct slots, padded with NOWHERE. With several lanes, each is a raveled
    `[n, lanes]`.
    """

    closed: Array | None = None  # int32[]: slots that were open, and whose example is gone
    opened: Array | None = None  # int32[]: slots with a newly drawable example, oldest first
    vacated: Array | None = None  # int32[]: the closed slots that stay closed; None if none can
    delay: Delay | None = None  # None if the opened slots are the inputs, in order
    lanes: Array | None = None  # int32[lanes]: the lanes that were written, unless that is all
    opened_before: Array | None = None  # int32[lanes]: their `Population.opened` before the write


class Population(NamedTuple):
    """The open slots. Each lane is a ring of equally many slots, which close in the order they
    opened. Only items that leave by another rule than age break that order.
    """

    num_slots: int
    size: Array  # int32[]: how many slots are open
    counts: Array  # int32[lanes]: how many of each lane's
    first: Array  # int32[lanes]: the place in the lane from which to look for the oldest
    # int32[lanes]: how many of each lane's slots have ever opened, modulo its slots. It is None if
    # there can be no gaps, so that a lane's open slots are the run that starts at `first`.
    opened: Array | None
    is_open: Callable[[Array], Array]  # of slots in an array of any shape
    age: Callable[[Array], Array]  # likewise
