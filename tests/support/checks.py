"""Assertions on arrays and on frequencies."""

import math

import jax
import numpy as np
from scipy import stats


def assert_frequencies(outcomes, probabilities):
    """A chi-squared test that `outcomes`, numbered from 0, follow `probabilities`."""
    probabilities = np.asarray(probabilities, np.float64)
    assert math.isclose(probabilities.sum(), 1, rel_tol=1e-4)
    counts = np.bincount(np.ravel(outcomes), minlength=len(probabilities))
    assert not counts[probabilities == 0].any()
    counts, probabilities = counts[probabilities > 0], probabilities[probabilities > 0]
    expected = probabilities / probabilities.sum() * counts.sum()
    assert len(counts) == 1 or stats.chisquare(counts, expected).pvalue > 1e-4, (counts, expected)


def assert_close(actual, expected, rtol=2e-5):
    """Integers exactly, floats nearly."""

    def check(a, b):
        assert np.shape(a) == np.shape(b)
        if np.issubdtype(np.asarray(a).dtype, np.floating):
            np.testing.assert_allclose(a, b, rtol=rtol, atol=1e-6)
        else:
            np.testing.assert_array_equal(a, b)

    jax.tree.map(check, actual, expected)
