"""The forms of a search among running sums agree with NumPy, whichever the size selects."""

import jax
import numpy as np
import pytest

from jaxreplay._src.xla.sums import run_holding


@pytest.mark.parametrize("runs", [16, 17, 129])
def test_every_position_is_found_in_its_run(runs, platform):
    lengths = np.random.default_rng(0).integers(4, size=runs, dtype=np.int32)  # Some are empty.
    run, place = jax.jit(run_holding)(lengths, np.arange(lengths.sum(), dtype=np.int32))
    wanted = [(run, place) for run, length in enumerate(lengths) for place in range(length)]
    assert list(zip(run.tolist(), place.tolist(), strict=True)) == wanted
