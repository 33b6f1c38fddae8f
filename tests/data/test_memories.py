"""Data sets and transfers into and out of a `ReplayMemory`."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.memory import host_table
from jaxreplay._src.moving import moves
from tests.data.test_datasets import d4rl, everything, observed, wanted
from tests.support.checks import assert_close
from tests.support.items import LINEAR
from tests.support.kinds import FOUR_USES, Sequences, filled


@pytest.fixture(autouse=True)
def small_chunks_and_leaves_on_the_host(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_ROWS", 12)
    monkeypatch.setattr(host_table, "LARGE", 8)


def online(capacity=60, num_envs=3):
    example = jr.Step(observed(0), 0, 0.0, False, False)
    options = {"num_envs": num_envs, "autoreset": "next_step", "n_step": 3, "gamma": 0.5}
    return jr.transition_buffer(example, capacity, sampler=LINEAR, **options)


def pools():
    return jr.mixture({"demos": online(), "own": online()}, {"demos": 1, "own": 1})


def held(buffer):
    t = everything(buffer)
    return sorted(zip(t.obs[:, 0], t.reward, t.discount, t.next_obs[:, 0], strict=True))


@pytest.mark.parametrize("store", ["device", "files"])
@pytest.mark.first_is_quick
def test_a_data_set_goes_into_a_memory_and_on_from_there(store, tmp_path):
    memory = jr.ReplayMemory(online, store=tmp_path if store == "files" else store)
    assert jr.from_dataset(d4rl(), into=memory) is memory
    assert held(memory) == wanted(3) and memory.added == 26
    index = memory.index_of(np.arange(60))
    memory.update_priorities(index, memory.get(index).data.action + 1.0)

    mixed = jr.ReplayMemory(pools, store="host")
    assert jr.transfer(memory, mixed, pool="own") is mixed
    back = jr.transfer(mixed, pools())
    assert held(back.pools["own"]) == held(memory) == wanted(3) and back.size == mixed.added == 26
    best = back.top(26)
    assert (back.priorities(best.index) == best.data.action + 1).all()


def test_a_pool_takes_a_data_set_or_a_plain_buffer():
    memory = jr.from_dataset(d4rl(), into=jr.ReplayMemory(pools), pool="demos")
    pure = jr.transfer(jr.from_dataset(d4rl()), pools(), pool="demos")
    assert held(memory.pools["demos"]) == held(pure.pools["demos"]) == wanted(3)
    assert len(memory) == pure.size == 26


def test_a_smaller_memory_keeps_the_newest_only_if_told_to():
    memory = jr.ReplayMemory(online, 10, 1)
    with pytest.raises(ValueError, match=r"capacity 10 is too small.*keep_newest=True"):
        jr.from_dataset(d4rl(), into=memory)
    assert memory.added == 0
    jr.from_dataset(d4rl(), into=memory, keep_newest=True)
    assert held(memory) == wanted(3)[-8:]


def test_a_failure_on_the_way_says_what_has_arrived_and_joins_nothing():
    data = d4rl()
    data["actions"] = np.where(np.arange(26) == 20, 2**40, data["actions"].astype(np.int64))
    memory = jr.ReplayMemory(online, num_envs=1, store="host")
    with pytest.raises(ValueError, match="fit int32") as error:
        jr.from_dataset(data, into=memory)
    assert "usable. It has taken the first 22 rows" in error.value.__notes__[0]
    assert memory.added == 22  # two of three equal chunks
    for _ in range(4):
        memory.add(jr.Step(observed(9000), 9000, 0.0, False, False))
    t = everything(memory)
    assert (t.obs[:, 0] // 100 == t.next_obs[:, 0] // 100).all() and len(memory) == 20


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("jr.from_dataset(d4rl(), into=memory, n_step=2, capacity=9)", "own n_step, capacity"),
        ("jr.from_dataset(d4rl(), into=online())", "must be a ReplayMemory"),
        ("jr.from_dataset(d4rl(), into=jr.ReplayMemory(jr.item_buffer, 0, 4))", "holds items"),
        ("jr.from_dataset(d4rl(), into=memory, extras='actions')", "no place for source.extras"),
        ("jr.transfer(memory, memory)", "same memory"),
        ("jr.transfer(memory, pools())", "pool="),
        ("jr.transfer(pools(), pools(), pool='own')", "Leave out pool="),
    ],
)
def test_mistakes_leave_the_memory_alone(code, message):
    memory = jr.ReplayMemory(online)
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, globals(), {"memory": memory})
    assert memory.added == 0


def test_states_of_another_structure_start_from_the_priorities():
    kind = Sequences()
    source = filled(kind, kind.make(FOUR_USES))
    doubled = jr.Custom(lambda priority: 2 * priority, lambda x, *_: x, lambda x, _: x)
    moved = jr.transfer(source, kind.make(doubled))
    best, before = moved.top(6), source.top(6)
    assert_close(best.data, jax.device_get(before.data))
    assert_close(moved.sampler_state(best.index), 2 * source.priorities(before.index))
