"""Segments keep the heavy ranks, and the rows of a batch are not tied to each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxreplay as jr

CAPACITY, SEGMENTS = 1000, 16


@jax.jit
def ranked(alpha, size):
    """The probabilities by rank, and the ranks in one large batch."""
    ranks = jnp.arange(CAPACITY)
    buffer = jr.item_buffer(0, CAPACITY, sampler=jr.RankBased(alpha, segments=SEGMENTS))
    buffer = buffer.add(ranks, priority=CAPACITY - ranks, mask=ranks < size)
    return buffer.top(CAPACITY).probability, buffer.sample(jax.random.key(0), 10_000).data


def power_law(alpha, size):
    mass = np.arange(1, size + 1) ** -alpha
    return mass / mass.sum()


@pytest.mark.parametrize("alpha", [0.8, 1.0, 1.5, 2.0, 5.0, 20.0])
@pytest.mark.parametrize("size", [17, 100, CAPACITY])
def test_a_rank_that_outweighs_a_segment_keeps_its_probability(alpha, size):
    exact, (reported, drawn) = power_law(alpha, size), jax.device_get(ranked(alpha, size))
    heavy = np.flatnonzero(exact >= 1 / SEGMENTS)
    np.testing.assert_allclose(reported[heavy], exact[heavy], rtol=1e-3)
    np.testing.assert_allclose(reported.sum(), 1, rtol=1e-4)
    # Strata make the share of a single rank exact to within two rows.
    shares = np.bincount(drawn, minlength=size) / len(drawn)
    np.testing.assert_allclose(shares[heavy], exact[heavy], atol=3 / len(drawn))


@pytest.mark.parametrize("alpha", [0.0, 0.7, 2.0, 5.0])
def test_no_more_examples_than_segments_follow_the_exact_law(alpha):
    for size in range(1, SEGMENTS + 1):
        reported = np.asarray(ranked(alpha, size)[0])
        np.testing.assert_allclose(reported[:size], power_law(alpha, size), rtol=1e-3)


@pytest.mark.parametrize("batch_size", [24, pytest.param(256, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "sampler",
    [
        jr.Proportional(),
        jr.RankBased(0.0),
        pytest.param(jr.RankBased(0.0, segments=8), marks=pytest.mark.slow),
    ],
    ids=["proportional", "rank", "segments"],
)
def test_the_distance_between_two_rows_varies_freely(sampler, batch_size):
    size = 16 * batch_size

    @jax.jit
    def draw_strata(keys):
        buffer = jr.item_buffer(0, size, sampler=sampler).add(jnp.arange(size))
        return jax.vmap(lambda key: buffer.sample(key, batch_size).data // 16)(keys)

    strata = np.asarray(draw_strata(jax.random.split(jax.random.key(0), 3000)))
    for first, second in (0, 1), (0, batch_size // 2), (5, batch_size - 1):
        distances = (strata[:, second] - strata[:, first]) % batch_size
        # Two rows never share a stratum, and every other distance is as likely as the next.
        assert stats.chisquare(np.bincount(distances, minlength=batch_size)[1:]).pvalue > 1e-4


@pytest.mark.parametrize("parent", [jr.Sampler, jr.Uniform, jr.Proportional])
def test_a_subclass_of_a_sampler_is_refused_with_the_reason(parent):
    class Mine(parent):
        pass

    with pytest.raises(TypeError, match="subclasses of samplers are not supported, and Mine"):
        jr.item_buffer(0, 4, sampler=Mine())
