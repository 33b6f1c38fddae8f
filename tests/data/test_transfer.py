"""`transfer`, against naive models that were given the same steps and never ran out of room."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src import state
from jaxreplay._src.moving import moves
from jaxreplay._src.moving.held import held_rows
from tests.saving.checkpoint_cases import CASES, future, with_history
from tests.support import rollouts
from tests.support.checks import assert_close
from tests.support.draws import KEY, keys, row
from tests.support.items import LINEAR, holding
from tests.support.kinds import Sequences, Transitions
from tests.support.meshes import make_mesh

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_ROWS", 16)


def make(kind, envs=2, shards=None, **changes):
    constructor, example, _, options = kind.recipe()
    options |= {"num_envs": envs, "sampler": LINEAR, **changes}
    if shards is None:
        return constructor(example, kind.rows * envs, **options)
    return jr.sharded(constructor, example, kind.rows * envs, mesh=make_mesh((shards,)), **options)


def examples(kind, buffer):
    """Each drawable example and its priority, by its id."""
    index = buffer.epoch(KEY, 12)
    batch, priority = jax.device_get((buffer.get(index), buffer.priorities(index)))
    ids = kind.ids(batch.data)
    found = {
        int(ids[at]): (row((batch.data, batch.in_episode), at), priority[at])
        for at in zip(*np.nonzero(batch.valid), strict=True)
    }
    assert len(found) == buffer.size
    return found


def feed(kind, buffer, model, seed, time=24):
    rng = np.random.default_rng(seed)
    steps, mask = kind.inputs(rng, (time, 2)), rng.random((time, 2)) < 0.9
    for at in zip(*np.nonzero(mask), strict=True):
        model.add(at[1], row(steps, at), None)
    priority = rng.uniform(0.2, 3, mask.shape)
    return buffer.add(steps, priority=priority, mask=mask)


def reprioritized(buffer):
    index = buffer.epoch(KEY, 12)
    return buffer.update_priorities(index, 1 + index.slot % 7)


def assert_among(found, model):
    wanted = model.examples()
    assert found.keys() <= wanted.keys()
    for id, (example, _) in found.items():
        assert_close(example, (wanted[id].data, wanted[id].in_episode))


def assert_all(found, model):
    assert_among(found, model)
    assert len(found) == len(model.examples())


def assert_same_priorities(found, before):
    common = found.keys() & before.keys()
    assert common and all(found[id][1] == before[id][1] for id in common)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.portable if x in ("items", "sharded") else slow)
        for x in CASES
        if x != "reservoir"
    ],
)
@pytest.mark.first_is_quick
def test_the_same_settings_give_the_same_examples_now_and_later(name):
    kind, sampler, _ = CASES[name]
    source, empty = with_history(name), kind.make(sampler)
    moved, wanted = (future(name, x) for x in (jr.transfer(source, empty), source))
    names = [x for x in wanted if ".index." not in x and "probability" not in x]
    assert_close([moved[x] for x in names], [wanted[x] for x in names])
    assert not any(x.is_deleted() for x in jax.tree.leaves((source, empty)))


PLAIN = Transitions(n_step=1, stack=None, rows=72)
NEXT = Transitions("next_step", final_obs=False, rows=72)
WINDOWS = Sequences(rows=72)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PLAIN, Transitions(rows=72)),
        (WINDOWS, replace(WINDOWS, length=5, period=3, within=True)),
        pytest.param(NEXT, replace(NEXT, n_step=1, stack=4, padding="repeat"), marks=slow),
        pytest.param(replace(WINDOWS, episodes=False), WINDOWS, marks=slow),
    ],
)
@pytest.mark.first_is_quick
def test_other_settings_give_what_they_would_have_given_from_the_start(old, new):
    for seed in range(5):
        source = feed(old, make(old), model := new.model(), seed)
        moved = jr.transfer(source, make(new))
        assert_all(examples(new, moved), model)
        assert_all(examples(new, feed(new, moved, model, 100 + seed)), model)


@pytest.mark.parametrize("kind", [Transitions(rows=72), WINDOWS])
@pytest.mark.first_is_quick
def test_a_smaller_target_keeps_the_newest_with_their_priorities(kind):
    small = replace(kind, rows=10)
    source = feed(kind, make(kind), model := small.model(), 0)
    source = reprioritized(source)
    moved = jr.transfer(source, make(small))
    assert_all(found := examples(small, moved), model)
    assert moved.added == 48
    assert_same_priorities(found, examples(kind, source))


@pytest.mark.parametrize(
    ("kind", "envs", "shards"),
    [
        (Transitions(rows=72), 1, None),
        pytest.param(NEXT, 3, None, marks=slow),
        pytest.param(Transitions(rows=72), 6, 3, marks=slow),
    ],
)
@pytest.mark.slow
def test_other_environments_get_whole_episodes(kind, envs, shards):
    """The source has wrapped, so each lane's oldest episode lacks the frames of its start."""
    old = replace(kind, rows=14)
    for seed in range(8):
        source = feed(old, make(old), model := old.model(), seed)
        source = reprioritized(source)
        model.end(0), model.end(1)
        moved = jr.transfer(source, make(kind, envs, shards))
        for buffer in (moved, jr.transfer(moved, make(kind))):
            assert_all(found := examples(kind, buffer), model)
            assert_same_priorities(found, examples(old, source))


@pytest.mark.parametrize("envs", [1, 2])
def test_longer_stacks_never_pad_where_frames_were_lost(envs):
    old, new = replace(PLAIN, rows=14), Transitions(rows=72)
    for seed in range(8):
        source = feed(old, make(old), model := new.model(), seed)
        model.end(0), model.end(1)
        found = examples(new, jr.transfer(source.end_episodes(), make(new, envs)))
        assert_among(found, model)
        assert len(found) >= source.size - 2 * (new.stack - 1)


@pytest.mark.slow
def test_windows_within_episodes_survive_other_environments():
    kind = Sequences(period=1, within=True, rows=72)
    source = feed(kind, make(kind), model := kind.model(), 0)
    source = reprioritized(source)
    assert_all(found := examples(kind, jr.transfer(source, make(kind, 3))), model)
    assert_same_priorities(found, examples(kind, source))


@slow
def test_windows_keep_their_places_in_their_episodes():
    old, new = Sequences(rows=14), WINDOWS
    for seed in range(8):
        source = feed(old, make(old, align="episode"), old.model(), seed)
        source = reprioritized(source.end_episodes())
        moved = jr.transfer(source, make(new, 1, align="episode"))
        assert_close(examples(new, moved), examples(old, source))


def test_a_target_that_holds_steps_keeps_them_apart():
    target = rollouts.holding(rollouts.steps([1, 2, 3]))
    source = rollouts.holding(rollouts.steps([11, 12, 13]))
    pairs = sorted(pair[:2] for pair in rollouts.pairs(jr.transfer(source, target)))
    assert pairs == [(1, 2), (2, 3), (11, 12), (12, 13)]


def test_final_observations_are_kept_dropped_or_missed():
    rollout = rollouts.steps([1, 2, 11, 12], terminated=[1], final_obs=[2, 3, 12, 13])
    keeping, plain = (rollouts.holding(rollout, keep_final_obs=x) for x in (True, False))
    dummies = rollouts.holding(rollouts.steps([1, 2, 3, 11, 12], terminated=[1]), 20, "next_step")
    for source, like in (keeping, plain), (dummies, keeping), (dummies, plain):
        moved = jr.transfer(source, like.clear())
        assert rollouts.pairs(moved) == rollouts.pairs(like)
    with pytest.raises(ValueError, match="after 1 of its terminations"):
        jr.transfer(plain, keeping.clear())


def test_a_target_that_is_large_enough_loses_nothing_silently():
    rollout = rollouts.steps(list(range(18)), terminated=[5, 11, 17])
    source, example = rollouts.holding(rollout), row(rollout, (0, 0))

    def moved(capacity, envs, **options):
        target = jr.transition_buffer(example, capacity, num_envs=envs, autoreset="same_step")
        return jr.transfer(source, target, **options)

    for envs, lost in (4, 3), (2, 2):
        with pytest.raises(ValueError, match=rf"{lost} rows would be lost.*of 24.*keep_newest"):
            moved(20, envs)
    newest = rollouts.pairs(moved(20, 2, keep_newest=True))
    assert sorted(pair[0] for pair in newest) == list(range(2, 18))
    assert moved(24, 4).size == moved(24, 2).size == 18


@pytest.mark.parametrize("envs", [1, 4, 32])
@pytest.mark.first_is_quick
def test_episodes_are_dealt_across_the_shards(envs):
    """With 32, the lanes could stay as they are, but the episodes are all in the first shard's."""
    rollout = rollouts.steps(list(range(18)), terminated=list(range(2, 18, 3)))
    example, options = row(rollout, (0, 0)), {"autoreset": "same_step"}
    source = jr.transition_buffer(example, 18 * envs, num_envs=envs, **options)
    source = jr.transfer(rollouts.holding(rollout), source)
    options |= {"num_envs": 32, "mesh": make_mesh((4,))}
    moved = jr.transfer(source, jr.sharded(jr.transition_buffer, example, 576, **options))
    batch = jax.device_get(moved.get(moved.epoch(KEY, 576)))
    assert sorted(batch.data.obs[batch.valid]) == list(range(18))
    assert sorted(np.bincount(batch.index.slot[batch.valid] // 144)) == [3, 3, 6, 6]


@slow
def test_running_episodes_stay_in_their_environments_while_others_are_dealt():
    rollout = rollouts.steps(list(range(12)), terminated=[2, 5, 8, 11])
    example, options = row(rollout, (0, 0)), {"num_envs": 4, "autoreset": "same_step"}
    source = jr.transition_buffer(example, 64, **options).add(rollout, envs=[0])
    source = source.add(rollouts.steps([20, 21]), envs=[1])
    target = jr.sharded(jr.transition_buffer, example, 64, mesh=make_mesh((2,)), **options)
    moved = jr.transfer(source, target)
    assert moved.sample(KEY, 8).valid.all()
    batch = jax.device_get(
        (moved := moved.add(rollouts.steps([22]), envs=[1])).get(moved.epoch(KEY, 64))
    )
    pairs = dict(zip(batch.data.obs[batch.valid], batch.data.next_obs[batch.valid], strict=True))
    assert (len(pairs), pairs[20], pairs[21]) == (14, 21, 22)


def held(buffer):
    items, mask = buffer.contents()
    return items[mask].tolist()


@pytest.mark.portable
def test_items_follow_the_targets_eviction_and_sampler():
    source = holding([5, 1, 9, 2, 7, 3], 5)
    assert held(jr.transfer(source, jr.item_buffer(0, 3))) == [3, 4, 5]
    target = jr.item_buffer(0, 3, sampler=jr.RankBased(), evict="lowest_priority")
    best = jr.transfer(source, target)
    assert held(best) == [2, 4, 5] and best.priorities(best.top(3).index).tolist() == [9, 7, 3]
    back = jr.transfer(best, source.clear()).add(6)
    assert back.priorities(back.peek(4).index).tolist() == [9, 7, 3, 9]
    assert back.added == 6 + 6 + 1


@pytest.mark.slow
def test_items_cross_between_any_numbers_of_shards():
    def over(shards, capacity):
        return jr.sharded(jr.item_buffer, 0, capacity, mesh=make_mesh((shards,)), sampler=LINEAR)

    spread = jr.transfer(holding(np.arange(1, 12)), over(4, 12))
    fewer = jr.transfer(spread, over(2, 8))
    single = jr.transfer(fewer, jr.item_buffer(0, 12, sampler=LINEAR))
    assert (spread.size, spread.added, held(single)) == (11, 11, list(range(3, 11)))
    assert single.priorities(single.peek(8).index).tolist() == list(range(4, 12))


@slow
def test_the_newest_masked_items_stay_and_small_transfers_take_turns():
    def over(capacity):
        return jr.sharded(jr.item_buffer, 0, capacity, mesh=make_mesh((4,)))

    source = over(64).add(np.arange(16))
    for first in range(16, 64, 16):  # Only the parts of two shards are kept.
        source = source.add(first + np.arange(16), mask=np.arange(16) < 8)
    assert held(jr.transfer(source, jr.item_buffer(0, 8))) == list(range(48, 56))
    spread = over(8)
    for item in range(4):
        spread = jr.transfer(jr.item_buffer(0, 1).add(item), spread)
    assert spread.sample(KEY, 4).data.tolist() == [0, 1, 2, 3]


def test_items_that_older_releases_gave_to_one_shard_alone_count_as_the_newest():
    sharded = jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh((2,)))
    cursors = {"head": [1, 1], "held": [4, 1], "laps": [1, 0], "added": [5, 5]}
    arrays = {f"storage-{name}": np.array(x) for name, x in cursors.items()}
    _, rows = held_rows(state.config_of(sharded).pools[0], arrays)
    assert rows.tolist() == [4, 1, 2, 3, 0]


def test_a_reservoir_goes_on_as_if_it_had_seen_everything():
    def reservoirs(capacity, seed):
        each = jax.vmap(lambda key: jr.item_buffer(0, capacity, evict="reservoir", key=key))
        return each(keys(500, seed))

    offer = jax.vmap(jr.add, (0, None))
    moved = jr.transfer(offer(reservoirs(8, 0), np.arange(60)), reservoirs(4, 1))
    items, _ = jax.vmap(jr.Buffer.contents)(offer(moved, np.arange(60, 80)))
    assert (items >= 60).mean() == pytest.approx(20 / 80, abs=0.04)


def test_a_reservoir_that_has_let_items_go_cannot_grow():
    small, large = (jr.item_buffer(0, n, evict="reservoir", key=KEY) for n in (4, 8))
    full = small.add(np.arange(4))
    assert held(jr.transfer(full, large)) == [0, 1, 2, 3]
    with pytest.raises(ValueError, match=r"no uniform sample.*at most 4.*contents"):
        jr.transfer(source := full.add(np.arange(4, 8)), large)
    with pytest.raises(ValueError, match=r"no uniform sample.*empty reservoir"):
        jr.transfer(source, small.add(9))
    items, mask = source.contents()
    assert held(large.add(items, mask=mask)) == held(jr.transfer(source, small)) == held(source)


@pytest.mark.parametrize("terminated", [(), (1,)])
def test_a_checkpoints_episodes_end_in_a_memory(terminated, tmp_path):
    """After a termination, the first new step must not be taken for a dummy either."""
    saved = rollouts.holding(rollouts.steps([1, 2], terminated=terminated), 20, "next_step")
    jr.save(tmp_path, saved)
    memory = jr.transfer(tmp_path, jr.ReplayMemory(saved.clear().end_episodes))
    memory.add(rollouts.steps([101, 102]))
    pairs = sorted(pair[:2] for pair in rollouts.pairs(memory))
    assert pairs == [(1, 2), *[(2, 2)] * len(terminated), (101, 102)]


def test_leaves_are_matched_by_path_and_pools_by_name():
    class Item(NamedTuple):
        z: float
        a: int

    def pools(example, names):
        buffers = {name: jr.item_buffer(example, 4) for name in names}
        return jr.mixture(buffers, dict.fromkeys(names, 1))

    source = pools({"a": np.int8(0), "z": 0.0}, "xy").add({"a": 3, "z": 0.5}, pool="y")
    moved = jr.transfer(source, pools(Item(0.0, 0), "wyx"))
    assert [int(pool.size) for pool in moved.pools.values()] == [0, 1, 0]
    assert row(moved.pools["y"].peek(1).data, 0) == Item(0.5, 3)
    with pytest.raises(ValueError, match="no pool 'w'"):
        jr.transfer(moved, source)
    with pytest.raises(TypeError, match=r"mixture.pools\[name\]"):
        jr.transfer(source, source.pools["x"])


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"a": 0.0}, "no place for source.b"),
        ({"a": 0.0, "b": 0, "c": 0}, "nothing for target.c"),
        ({"a": np.zeros(2), "b": 0}, r"source.a has shape \(\), but the target's has \(2,\)"),
        ({"a": 0, "b": 0}, "source.a: expected int32, got float32"),
        ({"a": 0.0, "b": KEY}, "source.b is int32"),
    ],
)
def test_what_cannot_be_carried_over_is_named(target, message):
    source = jr.item_buffer({"a": 0.0, "b": 0}, 4).add({"a": 0.5, "b": 1})
    with pytest.raises((ValueError, TypeError), match=message):
        jr.transfer(source, jr.item_buffer(target, 4))
    assert source.peek(1).data["a"] == 0.5


def test_misuse():
    items, untracked = jr.item_buffer(0, 4), Sequences(episodes=False)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jr.transfer)(items, items)
    with pytest.raises(TypeError, match="holds items, but the target holds sequences"):
        jr.transfer(items, make(WINDOWS))
    with pytest.raises(ValueError, match="vmapped axes"):
        jr.transfer(jax.vmap(items.add)(jnp.arange(2)), items)
    with pytest.raises(ValueError, match="episode_end"):
        jr.transfer(make(untracked), make(untracked, 1))
    assert jr.transfer(make(WINDOWS), make(WINDOWS, 1)).size == jr.transfer(items, items).size == 0
