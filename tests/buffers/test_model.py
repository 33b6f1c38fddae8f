"""Random sequences of operations give what the naive model gives, after every step."""

import pytest

import jaxreplay as jr
from tests.support.driver import follow_the_model
from tests.support.kinds import SAMPLERS, Items, Sequences, Transitions, every, these
from tests.support.spellings import enable_x64


@every()
def test_every_storage_and_sampler(kind, sampler, strict):
    follow_the_model(kind, sampler)


@these(
    ("mixture", "proportional"),
    ("mixture", "distinct"),
    ("mixed_transitions", "stored"),
    ("mixed_sequences", "rank"),
    ("sharded_items", "rank"),
    ("sharded_items", "distinct"),
    ("sharded_transitions", "proportional"),
    ("sharded_sequences", "stored"),
)
def test_mixtures_and_shards(kind, sampler, strict):
    normalize = "buffer" if isinstance(sampler, jr.Proportional) else "batch"
    follow_the_model(kind, sampler, normalize=normalize)


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [
        (Items(1), "rank"),
        (Items(1), "stored"),
        (Transitions("next_step", False, n_step=2, stack=2, padding="repeat", rows=7), "stored"),
        (Transitions("next_step", False, n_step=1, stack=None, rows=2), "uniform"),
        (Transitions("same_step", False, n_step=3, stack=4, rows=7), "proportional"),
        (Transitions("same_step", True, n_step=1, stack=None, rows=3), "rank"),
        (Sequences(4, 1, within=True, rows=7), "proportional"),
        (Sequences(2, 3, episodes=False, rows=6), "uniform"),
        (Sequences(6, 3, rows=6), "stored"),
        (Sequences(1, 1, rows=1), "distinct"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_small_rings_with_single_steps_and_rollouts_longer_than_the_ring(kind, sampler):
    follow_the_model(kind, SAMPLERS[sampler], times=(1, 1, 1, 1, 11))


@every(samplers=["distinct", "stored", "rank"])
@pytest.mark.slow
def test_with_x64(kind, sampler, strict):
    with enable_x64():
        follow_the_model(kind, sampler, examples=2)
