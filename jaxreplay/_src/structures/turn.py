"""Puts a structure's next write after some reads."""

from typing import Self, TypeVar

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.xla.fusion import computed_once
from jaxreplay._src.xla.ordering import after

T = TypeVar("T")


class Turn(struct.PyTreeNode):
    """A write adds `zero` to its positions, and so waits for whatever that depends on."""

    zero: Array  # int32[]

    @classmethod
    def first(cls) -> Self:
        return cls(jnp.zeros((), jnp.int32))

    def after(self, reads: T) -> tuple[Self, T]:
        """The turn that follows `reads`, and those reads, which XLA then does not repeat."""
        reads = computed_once(reads)
        return self.replace(zero=after(self.zero, reads)), reads

    def taken_by(self, positions: Array) -> Array:
        return positions + self.zero
