"""What layouts tell samplers. Neither side knows more of the other than this."""

from typing import NamedTuple

from jax import Array


class Delay(NamedTuple):
    """Links inputs to slots, in a layout whose slots open some time after a write."""

    written: Array  # int32[inputs]: the row that each input went to, or NOWHERE
    # The k-th opened slot of a lane takes the largest priority in `recent[k * stride :][:span]`.
    recent: Array  # int32[rows, lanes]: consecutive rows
    stride: int
    span: int
    depth: Array | None  # like `recent`; if given, a slot's j-th row counts only at depth j or more


class Changes(NamedTuple):
    """How a write changed the set of open slots. Closing comes before opening.

    The lists hold distinct slots, padded with NOWHERE. With several lanes, each is a raveled
    `[n, lanes]`.
    """

    closed: Array | None = None  # were open, and their example is gone
    opened: Array | None = None  # hold a newly drawable example; oldest first
    reused: bool = False  # every closed slot is among the opened ones
    delay: Delay | None = None  # None: the opened slots are the inputs, in order


class Population(NamedTuple):
    """The open slots. Each lane is a ring of as many slots, which close in the order they opened.

    Only items that are evicted by another rule than age break that order, and they leave no gaps.
    """

    size: Array  # int32[]
    counts: Array  # int32[lanes]
    first: Array  # int32[lanes]: the place in its lane from which to look for the oldest
    gaps: bool  # if False, a lane's open slots are the run that starts at `first`
