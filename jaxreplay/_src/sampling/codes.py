"""Priorities that may be absent, as uint32 *codes*.

Codes are ordered by the magnitude and then by the sign, and 0 stands for none. So the maximum of
some codes is the priority that wins.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

NOT_GIVEN = np.uint32(0)


def encode(priorities: Array) -> Array:
    """The codes of finite float32 priorities."""
    return lax.bitcast_convert_type(priorities, jnp.uint32) << 1 | jnp.uint32(priorities >= 0)


def decode(codes: Array) -> Array:
    """The priorities of `codes`, and 0 where there is none."""
    is_negative = (codes & 1 == 0) & (codes != NOT_GIVEN)
    return lax.bitcast_convert_type(codes >> 1 | jnp.uint32(is_negative) << 31, jnp.float32)


class Offered(NamedTuple):
    """The priorities of one write."""

    given: Array  # uint32[inputs]: codes
    default: Array  # float32[]

    @property
    def priorities(self) -> Array:
        return jnp.where(self.given == NOT_GIVEN, self.default, decode(self.given))
