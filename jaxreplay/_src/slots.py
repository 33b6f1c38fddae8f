"""What layouts tell samplers. Neither side knows more of the other than this."""

from typing import NamedTuple

from jax import Array


class Delay(NamedTuple):
    """Links inputs to slots, in a layout whose slots open some time after a write."""

    written: Array  # int32[inputs]: the row that each input went to, or NOWHERE
    covers: Array  # int32[opened, span]: the rows that give each opened slot its priority


class Changes(NamedTuple):
    """How a write changed the set of open slots. Closing comes before opening.

    The lists hold distinct slots, padded with NOWHERE.
    """

    closed: Array | None = None  # were open, and their example is gone
    opened: Array | None = None  # hold a newly drawable example; oldest first
    reused: bool = False  # every closed slot is among the opened ones
    delay: Delay | None = None  # None: the opened slots are the inputs, in order


class Population(NamedTuple):
    """The open slots."""

    size: Array  # int32[]
    first: Array | None  # int32[]; if not None, they are the run that starts here and wraps
