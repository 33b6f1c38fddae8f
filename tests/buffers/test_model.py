"""Random sequences of operations give what the naive model gives, after every step."""

import pytest

import jaxreplay as jr
from tests.support.driver import STORAGE_ONLY, follow_the_model
from tests.support.kinds import ALL, SAMPLERS, STORAGES, Items, Sequences, Transitions, every, these
from tests.support.spellings import enable_x64

# Each kind takes the operations that need no sampler under this one, and skips them under others.
WHOLE = {
    ALL[kind]: SAMPLERS[sampler]
    for kind, sampler in [
        ("items", "rank"),
        ("transitions", "proportional"),
        ("sequences", "uniform"),
        ("mixture", "proportional"),
        ("mixed_transitions", "stored"),
        ("mixed_sequences", "rank"),
        ("sharded_items", "rank"),
        ("sharded_transitions", "recent"),
        ("sharded_sequences", "stored"),
    ]
}


def skipped(kind, sampler):
    return () if sampler is WHOLE[kind] else STORAGE_ONLY


@every(portable=True)
def test_every_storage_and_sampler(kind, sampler, strict):
    follow_the_model(kind, sampler, without=skipped(kind, sampler))


@these(
    ("mixture", "proportional"),
    ("mixed_transitions", "stored"),
    ("mixed_sequences", "rank"),
    ("sharded_items", "rank"),
    ("sharded_items", "distinct"),
    ("sharded_sequences", "stored"),
    ("mixture", "custom"),
    ("mixed_sequences", "blend"),
    ("sharded_transitions", "recent"),
    ("sharded_sequences", "custom_blend"),
    ("sharded_items", "custom"),
    ("sharded_items", "blend"),
    ("mixture", "recent"),
    ("mixture", "distinct"),
    ("mixture", "custom_blend"),
    portable=True,
)
@pytest.mark.first_is_quick
def test_mixtures_and_shards(kind, sampler, strict):
    normalize = "batch" if isinstance(sampler, jr.Uniform | jr.RankBased) else "buffer"
    follow_the_model(kind, sampler, without=skipped(kind, sampler), normalize=normalize)


@these(
    ("reservoir", "proportional", True),
    ("lowest", "stored", True),
    ("lowest", "rank"),
    ("scored", "uniform", True),
    ("scored", "custom"),
    ("first", "custom"),
    ("last", "proportional"),
    ("episodes", "custom_blend"),
    ("goals", "uniform", True),
    ("team", "proportional"),
    ("episodes", "proportional", True),
    ("dummies", "stored"),
    ("mixed_reservoir", "uniform"),
    ("mixed_goals", "proportional"),
    ("mixed_episodes", "stored"),
    ("sharded_reservoir", "uniform"),
    ("sharded_lowest", "stored"),
    ("sharded_team", "uniform"),
    ("sharded_episodes", "proportional"),
)
@pytest.mark.first_is_quick
def test_evictions_goals_teams_and_aligned_windows(kind, sampler, strict):
    follow_the_model(kind, sampler)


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
        (Sequences(3, 2, rows=6, autoreset="next_step"), "custom"),
        (Items(1, "reservoir"), "uniform"),
        (Items(3, "lowest_priority"), "proportional"),
        (Transitions("next_step", False, 2, 2, rows=6, keep_final_obs=True, goals=True), "uniform"),
        (Transitions("same_step", True, 1, None, rows=3, keep_final_obs=True), "proportional"),
        (Transitions("manual", True, 2, None, rows=5, agents="vector"), "uniform"),
        (Transitions("same_step", False, 2, None, truncates=False, agents="no_discount"), "stored"),
        (
            Transitions("next_step", False, 2, None, truncates=False, agents="one_discount"),
            "uniform",
        ),
        (Sequences(5, 5, rows=10, align="episode"), "proportional"),
        (Sequences(2, 3, rows=6, align="episode"), "uniform"),
        (Sequences(3, 1, within=True, rows=4, align="episode"), "uniform"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_small_rings_with_single_steps_and_rollouts_longer_than_the_ring(kind, sampler):
    follow_the_model(kind, SAMPLERS[sampler], times=(1, 1, 1, 1, 11))


@these(
    *zip(STORAGES, ("rank", "stored", "distinct"), strict=True),
    ("reservoir", "uniform"),
    ("lowest", "proportional"),
    ("goals", "blend"),
    ("scored", "custom"),
    ("episodes", "proportional"),
)
@pytest.mark.slow
def test_with_x64(kind, sampler, strict):
    with enable_x64():
        follow_the_model(kind, sampler, examples=2)
