"""Many searches of a sorted sequence at once."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.xla.compat import vary, varying_axes
from jaxreplay._src.xla.fusion import by_platform, once_if
from jaxreplay._src.xla.indexing import iota
from jaxreplay._src.xla.sums import ceil_div, count

_PROBES = 2**16  # a GPU makes so many in one kernel, in about the time of one
_MOST_BITS = 8  # One kernel finds at most so many bits of an answer.

Holds = Callable[[Array], Array]  # of places shaped [query, probe]


def search(holds: Holds, sizes: Array, most: int) -> Array:
    """For each query, how many of its `sizes` places satisfy `holds`, which is true of a prefix."""
    halving = functools.partial(_by_halving, holds, sizes, most.bit_length())
    # A turn of a loop is cheap on a CPU and on a TPU, where each probe costs. A GPU is the reverse.
    return by_platform(
        cpu=halving, tpu=halving, default=lambda: _in_stages(holds, sizes, most.bit_length())
    )


def _by_halving(holds: Holds, sizes: Array, bits: int) -> Array:
    def halve(turn: Array, found: Array) -> Array:
        half = ((sizes >> turn) + 1) >> 1  # of the answers that are still possible
        passes = holds((found + half - 1)[:, None])[:, 0]
        return jnp.where(passes, found + half, found)

    found = jnp.zeros_like(sizes)
    # New examples often outrank all others, and then no search is needed.
    needed = holds(found[:, None])[:, 0] & (sizes > 0)
    halvings = functools.partial(lax.fori_loop, jnp.int32(0), jnp.int32(bits), halve)
    return once_if(needed.any(), halvings, vary(found, varying_axes((needed, sizes))))


def _in_stages(holds: Holds, sizes: Array, bits: int) -> Array:
    widest = min(max((_PROBES // max(sizes.size, 1)).bit_length() - 1, 1), _MOST_BITS)
    found = jnp.zeros_like(sizes)
    for stages in range(ceil_div(bits, widest), 0, -1):
        settled = ceil_div(bits, stages)
        bits -= settled
        places = found[:, None] + (((iota(2**settled - 1) + 1) << bits) - 1)[None]
        passes = holds(places) & (places < sizes[:, None])
        found = found + (count(passes, 1) << bits)
    return found
