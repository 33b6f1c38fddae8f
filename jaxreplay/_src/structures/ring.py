"""The cursors of a ring of positions, and how a masked write advances them."""

import math
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.xla.fusion import computed_once, counters_in_one_kernel
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.ordering import after
from jaxreplay._src.xla.selects import align
from jaxreplay._src.xla.sums import count, sums_before

T = TypeVar("T")


def wrap(at: Array, length: int) -> Array:
    """`at` modulo `length`, for a position less than one turn out of range."""
    return jnp.where(at < 0, at + length, jnp.where(at < length, at, at - length))


class Ring(struct.PyTreeNode):
    """One ring, or one for each environment. No cursor counts adds, so none overflows."""

    head: Array  # int32[] or [env]: the position to write next
    held: Array  # int32[] or [env]: how many positions before the head are in use
    laps: Array  # uint32[] or [env]: how often the head has wrapped
    length: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, length: int, shape: tuple[int, ...] = ()) -> Self:
        head, held, laps = (jnp.zeros(shape, t) for t in (jnp.int32, jnp.int32, jnp.uint32))
        return cls(head, held, laps, length)

    def of(self, env: Array) -> Self:
        """The rings of these environments."""
        return jax.tree.map(lambda cursor: take(cursor, env), self)

    def wrap(self, at: Array) -> Array:
        return wrap(at, self.length)

    @property
    def tail(self) -> Array:
        """The oldest position."""
        return self.wrap(self.head - self.held)

    def age(self, at: Array) -> Array:
        """How many positions were written since `at`."""
        return self.wrap(self.head - 1 - at)

    def lap(self, at: Array) -> Array:
        """The lap in which `at` was last written."""
        return self.laps - (at >= self.head).astype(jnp.uint32)

    def place(self, nth: Array, total: Array | int) -> tuple[Array, Array]:
        """The position for the `nth` of `total` writes, and whether no later one overwrites it."""
        return lax.rem(self.head + nth, jnp.int32(self.length)), nth >= total - self.length

    def after(self, reads: T) -> tuple[Self, T]:
        """The same ring, whose next write XLA schedules after `reads`, and those reads.

        Writes compute their positions from the head. Making it depend on a read lets XLA update
        the arrays in place.
        """
        reads = computed_once(reads)
        return self.replace(head=after(self.head, reads)), reads

    def in_turn(self, positions: Array) -> Array:
        """`positions`, unchanged. XLA schedules a write to them after the pending reads."""
        return after(positions, self.head)

    def advance(self, total: Array | int) -> Self:
        end, length = self.head + total, jnp.int32(self.length)
        cursors: tuple[Array, ...] = (
            lax.rem(end, length),
            self.held + jnp.minimum(total, length - self.held),
            self.laps + lax.div(end, length).astype(jnp.uint32),
        )
        # A GPU gives each scalar a kernel of its own.
        head, held, laps = cursors if end.ndim else counters_in_one_kernel(*cursors)
        return type(self)(head, held, laps, self.length)

    def clear(self, where: Array) -> Self:
        # The head stays, so that no later example gets the slot and lap of a cleared one.
        return self.replace(held=jnp.where(where, 0, self.held))

    @property
    def written(self) -> Array:
        """How many positions were ever written, saturating."""
        laps = jnp.minimum(self.laps, 2**31 - 1).astype(jnp.int32)
        fits = laps <= (2**31 - 1 - self.head) // self.length
        return jnp.where(fits, laps * self.length + self.head, 2**31 - 1)

    def export(self) -> dict[str, Array]:
        return {"head": self.head, "held": self.held, "laps": self.laps}

    def restore(self, state: dict[str, Array]) -> Self:
        return self.replace(head=state["head"], held=state["held"], laps=state["laps"])


class Kept(NamedTuple):
    """Which inputs of a write a mask keeps. The first axis is time; any other is the rings'."""

    flags: Array  # bool[time, ...]
    before: Array  # int32[time, ...]: how many kept inputs come before each
    total: Array  # int32[...]

    @classmethod
    def of(cls, mask: Array | None, shape: tuple[int, ...]) -> "Kept":
        flags = jnp.broadcast_to(True if mask is None else mask, shape)
        ones = flags.astype(jnp.int32)
        if mask is None or mask.size == 1 or shape[0] == 1:
            # XLA would spend minutes to fold a running sum over a constant.
            return cls(flags, align(iota(shape[0]), ones) * ones, ones[0] * shape[0])
        return cls(flags, sums_before(ones), count(flags, 0))

    @classmethod
    def flat(cls, mask: Array | None, shape: tuple[int, ...]) -> "Kept":
        """For one ring, which takes its inputs row by row."""
        return cls.of(None if mask is None else mask.ravel(), (math.prod(shape),))

    def run_lengths(self, breaks: Array, initial: Array) -> tuple[Array, Array]:
        """How many kept inputs came since the last break: before each input, and after them all.

        `initial` is the count that each ring starts at.
        """
        starts = jnp.where(breaks & self.flags, self.before + 1, -initial[None])
        if len(starts) > 1:
            starts = lax.cummax(starts, axis=0)
        previous = jnp.concatenate([-initial[None], starts[:-1]])
        return self.before - previous, self.total - starts[-1]
