"""Inserts many elements into an array at once."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.structures.bitmap import WIDTH, Bitmap, ranks_in
from jaxreplay._src.xla.arrays import iota, put, take
from jaxreplay._src.xla.fusion import by_platform, in_memory, together
from jaxreplay._src.xla.rows import take_runs


def interleave(old: Array, positions: Array, new: Array) -> Array:
    """Put `new` at `positions`, and `old`, in order, in the places that remain."""
    gaps = Bitmap.at(positions, old.size)

    def by_elements() -> Array:
        return take(old, iota(old.size) - gaps.scan(old.size)[1])

    def by_runs() -> Array:
        """A run without a gap moves as a whole, by vectors. The others are then written again."""
        runs, broken = iota(old.size // WIDTH), lax.div(positions, jnp.int32(WIDTH))
        displaced = in_memory(gaps.word_ranks()[: runs.size])
        moved = take_runs(old, runs * WIDTH - displaced, WIDTH)
        ranks = ranks_in(*together(take(gaps.words, broken), take(displaced, broken)))
        mended = take(old, broken[:, None] * WIDTH + iota(WIDTH)[None] - ranks)
        return put(moved, broken, mended).ravel()

    sparse = old.size % WIDTH == 0 and 2 * positions.size * WIDTH <= old.size
    spread = by_platform(cpu=by_runs, default=by_elements) if sparse else by_elements()
    return put(spread, positions, new)
