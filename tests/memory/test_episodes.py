"""No gap, resume or long run leaves a memory with a transition that never happened."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from tests.memory.support import STORES, assert_same
from tests.memory.test_memory import EXAMPLE, ids, item
from tests.support.meshes import make_mesh


def step(obs, final=None, ends=False):
    return jr.Step(obs, None, 1.0, False, ends, final)


def make(autoreset="manual", **options):
    example = step(0, 0 if autoreset == "manual" else None)
    options = {"num_envs": 1, "autoreset": autoreset} | options
    return jr.ReplayMemory(jr.transition_buffer, example, 16, **options)


def pairs(memory):
    batch = jax.device_get(memory.get(memory.index_of(np.arange(16))))
    found = zip(batch.data.obs[batch.valid], batch.data.next_obs[batch.valid], strict=True)
    return sorted(found)


@pytest.mark.parametrize("by_mask", [False, True])
def test_a_gap_is_refused_and_each_repair_works(by_mask):
    memory = make()
    for obs in 1, 2, 3, 4:
        if by_mask or obs < 3:
            memory.add(step(obs, obs + 1), mask=obs < 3 if by_mask else None)
    before = memory.added
    for _ in range(2):
        with pytest.raises(ValueError, match=r"end_episodes\(final_obs=.*truncated.*same_step"):
            memory.add(step(5, 6))
    assert memory.added == before
    memory.end_episodes(final_obs=3)
    memory.add(step(5, 6, ends=True))
    memory.add(step(9, 10, ends=True))
    assert pairs(memory) == [(1, 2), (2, 3), (5, 6), (9, 10)]


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.first_is_quick
def test_gaps_are_found_exactly_where_a_plain_loop_finds_them(store):
    def observed(numbers):
        """One bit of the number in each way that a leaf can travel. NaN must equal NaN."""
        floats = np.where(numbers[..., None] & 1, np.nan, np.zeros(2)).astype(np.float32)
        pixels = (numbers[..., None] & 2) * np.ones(64, int)
        return {"floats": floats, "pixels": pixels.astype(np.uint8), "flag": numbers & 4 > 0}

    def steps(obs, final, ends):
        return jr.Step(observed(obs), None, 0.0 * obs, ends == 1, ends == 2, observed(final))

    rng, last, refused = np.random.default_rng(0), {}, 0
    example, options = steps(*np.zeros((3,), int)), {"num_envs": 3, "autoreset": "manual"}
    memory = jr.ReplayMemory(jr.transition_buffer, example, 30, store=store, **options)
    memory._owner._relieve = lambda: None  # Only the host's check is tested, so nothing compiles.
    for _ in range(1500):
        envs = [None, None, [0], [1], [2], [2, 0]][rng.integers(6)]
        shape = rng.choice([1, 1, 1, 3]), len(envs or range(3))
        obs, final = rng.integers(8, size=(2, *shape))
        ends, mask = rng.integers(15, size=shape), (rng.random(shape) < 0.6) | (rng.random() < 0.7)
        after, has_gap = dict(last), False
        for (t, column), env in zip(np.ndindex(shape), [*(envs or range(3))] * 3, strict=False):
            if mask[t, column]:
                if after.get(env) is not None:
                    flipped = 1 << rng.integers(3) if rng.random() < 0.1 else 0
                    obs[t, column], has_gap = after[env] ^ flipped, has_gap or flipped
                after[env] = None if ends[t, column] in (1, 2) else final[t, column]
        try:
            memory.add(steps(obs, final, ends), mask=None if mask.all() else mask, envs=envs)
        except ValueError as error:
            assert has_gap and "final_obs of its last step" in str(error)
            refused += 1
        else:
            assert not has_gap
            last = after
        if rng.random() < 0.03:
            memory.end_episodes(where=(where := rng.random(3) < 0.5))
            last = {env: x for env, x in last.items() if not where[env]}
    assert 100 < refused < 700


@pytest.mark.parametrize("call", ["clear", "load", "transfer"])
@pytest.mark.first_is_quick
def test_the_first_step_after_new_contents_is_not_checked(call, tmp_path):
    memory = make()
    memory.add(step(1, 2))
    memory.save(tmp_path)
    {
        "load": lambda: memory.load(tmp_path, continue_episodes=True),
        "clear": memory.clear,
        "transfer": lambda: jr.transfer(jr.load(tmp_path), memory),
    }[call]()
    memory.add(step(7, 8))
    with pytest.raises(ValueError, match="final_obs"):
        memory.add(step(9, 10))


def test_a_resume_joins_no_episodes_unless_told_to(tmp_path):
    def resumed(ends, **options):
        memory, new = make("next_step", n_step=3), make("next_step", n_step=3)
        memory.add(step(1))
        memory.add(step(2, ends=ends))
        memory.save(tmp_path)
        new.load(tmp_path, **options)
        for obs in range(101, 105):
            new.add(step(obs))
        return pairs(new)

    assert resumed(False) == resumed(True) == [(1, 2), (101, 104)]
    assert resumed(False, continue_episodes=True) == [(1, 102), (2, 103), (101, 104)]


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.first_is_quick
def test_a_resume_refuses_another_gamma_and_open_takes_the_files(store, tmp_path):
    memory, other = make(gamma=0.9), make(gamma=0.999, store=store)
    for each in memory, other:
        each.add(step(1, 2))
        each.add(step(2, 3))
    memory.sample(4)
    memory.save(tmp_path)
    with pytest.raises(ValueError, match=r"0\.9 .* 0\.999.*transfer"):
        other.load(tmp_path)
    assert other.gamma == pytest.approx(0.999) and pairs(other) == [(1, 2)]
    opened = jr.ReplayMemory.open(tmp_path, store=store)
    assert opened.settings == memory.settings and opened.gamma == pytest.approx(0.9)
    assert_same(opened.sample(4), memory.sample(4))
    opened.add(step(7, 8, ends=True))
    assert pairs(opened) == [(1, 2), (7, 8)]


def test_added_goes_on_past_the_devices_limit_and_is_saved(tmp_path):
    def nearly_there():
        buffer = jr.item_buffer(EXAMPLE, 64)
        arrays = jr._src.state.to_arrays(buffer) | {"storage-added": np.int32(2**31 - 2)}
        return jr._src.state.from_arrays(buffer, arrays)

    memory, resumed = jr.ReplayMemory(nearly_there), jr.ReplayMemory(jr.item_buffer, EXAMPLE, 64)
    for id in range(6):
        memory.add(item(id))
    assert (memory.added, len(memory), memory.added) == (2**31 + 4, 6, 2**31 + 4)
    memory.save(tmp_path)
    resumed.load(tmp_path)
    resumed.add(item(6))
    assert resumed.added == 2**31 + 5


def test_a_sharded_memory_takes_any_count_of_items():
    memory = jr.ReplayMemory(jr.sharded, jr.item_buffer, EXAMPLE, 64, mesh=make_mesh((4,)))
    memory.add(item(0))
    memory.add(item(np.arange(1, 7)))
    for first in range(7, 64, 3):
        memory.add(item(first + np.arange(8)), mask=np.arange(8) < 3)
    assert sorted(ids(memory)) == list(range(64))
