"""Exact ranks, and the power law over them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.power_law import PowerLaw
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import keys, many
from tests.support.hlo import optimized
from tests.support.items import contents, holding
from tests.support.model import power_law


def test_only_the_order_of_priorities_matters():
    wanted = np.array([3, 12, 6, 4]) / 25
    for given in ([0.1, 5, 2, 1], [1e-21, 5e-20, 2e-20, 1e-20], [0.1, -1e30, 2, 1]):
        assert_close(contents(holding(given, sampler=jr.RankBased(1.0))).probability, wanted)


@pytest.mark.parametrize(
    ("size", "alpha", "segments", "batch_size"),
    [
        (4, 1.0, 4, 4),
        (300, 2.0, 8, 3),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(4, 1.0, 32, 5), (1, 0.7, 4, 3), (300, 0.5, 200, 2)]
        ),
    ],
)
@pytest.mark.first_is_quick
def test_segments_report_the_probability_that_they_use(size, alpha, segments, batch_size):
    buffer = holding(np.arange(size, 0, -1), 300, jr.RankBased(alpha, segments))
    probability, batches = (
        np.asarray(contents(buffer).probability),
        many(buffer, batch_size, 20_000),
    )
    assert_frequencies(batches.data[:, 0], probability)
    assert_close(batches.probability, probability[batches.data])
    assert len(np.unique(probability)) <= segments


@pytest.mark.portable
def test_segments_have_near_equal_probability():
    buffer = holding(np.arange(5000, 0, -1), sampler=jr.RankBased(0.5, segments=16))
    probability, width = np.unique(contents(buffer).probability, return_counts=True)
    np.testing.assert_allclose(probability * width, np.full(16, 1 / 16), rtol=0.05)


@optimized
def draw_ranks(alpha, size):
    law = PowerLaw(alpha, size, 2**24)
    return jax.vmap(lambda key: law.draw(Noise.of(key, 1), None))(keys(2**20)).ravel()


@pytest.mark.parametrize("alpha", [0.0, 0.7, 1.0, 1.3])
@pytest.mark.parametrize("size", [1, 65, 700, 2**20 + 1])
def test_the_power_law_at_any_size(alpha, size):
    ranks, wanted = (
        np.asarray(draw_ranks(jnp.float32(alpha), jnp.int32(size))),
        power_law(size, alpha),
    )
    rank = np.arange(size)
    logarithmic = np.unique((40 * np.log1p(rank)).astype(int), return_inverse=True)[1]
    for groups in (logarithmic, rank % 509):
        assert_frequencies(groups[ranks], np.bincount(groups, wanted))


@pytest.mark.slow
def test_the_deepest_of_a_million_ranks():
    n = 2**20
    buffer = holding(np.arange(n, 0, -1), sampler=jr.RankBased(0.7))
    wanted = power_law(n, 0.7)
    deepest = jr.Index(jnp.arange(n - 100, n), jnp.zeros(100, jnp.uint32))
    np.testing.assert_allclose(buffer.get(deepest).probability, wanted[-100:], rtol=1e-5)

    # Each of the deepest ranks on its own: too coarse a draw would skip some and double others.
    law = PowerLaw(jnp.float32(0.7), jnp.int32(n), n)
    draw = optimized(jax.vmap(lambda key: law.draw(Noise.of(key, 1), None)))
    counts = sum(np.bincount(draw(keys(2**22, i)).ravel(), minlength=n) for i in range(4))
    expected = wanted[n // 2 :] * 2**24
    dispersion = ((counts[n // 2 :] - expected) ** 2 / expected).mean()
    assert dispersion == pytest.approx(1, abs=0.01)  # the standard error is 0.002


def test_rank_batches_are_stratified():
    ranks = np.sort(
        holding(np.arange(9000, 0, -1), sampler=jr.RankBased(0.7)).sample(keys(1)[0], 64).data
    )
    upper, edges = np.cumsum(power_law(9000, 0.7)), np.arange(65) / 64
    assert (upper[ranks] >= edges[:-1]).all()
    assert (np.append(0, upper)[ranks] <= edges[1:]).all()
