"""The bitmap counts and selects as NumPy does, with one level of counts or several."""

import jax
import numpy as np
import pytest

from jaxreplay._src.structures.bitmap import Bitmap
from jaxreplay._src.xla.indexing import NOWHERE


@pytest.mark.parametrize("size", [96, 2**17])
def test_ranks_and_selections_after_removals(size, platform):
    rng = np.random.default_rng(0)
    n, positions = size - 9, np.arange(size, dtype=np.int32)
    gone = rng.choice(positions[:n], 60, replace=False)
    flags = (positions < n) & ~np.isin(positions, gone)
    ranks = np.cumsum(flags) - flags

    @jax.jit
    def answers(n, gone, flags, positions):
        first = Bitmap.first(n, size).remove(gone)
        queries = first.has(positions), first.rank(positions), first.select(positions)
        made = Bitmap.of(flags)
        return first, made, (first.scan(size), made.scan(size)), queries

    first, made, scans, (has, rank, selected) = answers(
        np.int32(n), np.append(gone, np.int32(NOWHERE)), flags, positions
    )
    np.testing.assert_array_equal(first.words, made.words)
    for got in *scans, (has, rank):
        np.testing.assert_array_equal(got, (flags, ranks))
    np.testing.assert_array_equal(selected[: flags.sum()], positions[flags])
