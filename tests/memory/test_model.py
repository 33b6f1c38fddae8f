"""A memory follows the naive model, and leaves what the same calls leave in a pure buffer."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxreplay as jr
from tests.memory.support import STORES, Remembered, assert_same
from tests.support.driver import follow_the_model
from tests.support.kinds import ALL, KINDS, SAMPLERS, Items

QUICK = {
    ("items", "rank", "device"),
    ("transitions", "proportional", "files"),
    ("mixture", "uniform", "host"),
}
CASES = [
    # The engine's own tests have every variant. These are the ones that a memory treats otherwise.
    *((kind, "stored", "device") for kind in (*KINDS, "lowest", "goals", "team", "dummies")),
    *((f"sharded_{kind}", "stored", "device") for kind in ("items", "transitions")),
    ("mixed_episodes", "stored", "device"),
    ("transitions", "uniform", "device"),
    *(("items", sampler, "device") for sampler in ("distinct", "rank")),
    ("transitions", "custom_blend", "host"),
    ("sequences", "blend", "files"),
    ("transitions", "proportional", "compressed"),
    ("reservoir", "uniform", "compressed"),
    ("scored", "custom", "device"),
    *((kind, "uniform", "host") for kind in ("items", "sequences", "mixture")),
    *((kind, "proportional", "files") for kind in ("transitions", "mixed_transitions")),
]


@pytest.mark.parametrize(
    ("kind", "sampler", "store"),
    [pytest.param(*case, marks=[] if case in QUICK else [pytest.mark.slow]) for case in CASES],
)
@pytest.mark.first_is_quick
def test_it_follows_the_model(kind, sampler, store, stores, all_large):
    kind = ALL[kind]
    if getattr(kind, "autoreset", None) == "manual":  # The driver's final_obs would be gaps.
        kind = dataclasses.replace(kind, autoreset="same_step")
    remembered = Remembered(kind, functools.partial(stores, store))
    follow_the_model(remembered, SAMPLERS[sampler], examples=2)


def held(buffer):
    """Every example in its slot, with its priority and age, and the counts."""
    index = buffer.index_of(np.arange(buffer.capacity))
    counts = np.int32([buffer.size, buffer.added, buffer.rejected_priorities])
    return buffer.get(index), buffer.priorities(index), buffer.age(index), counts


def evicting(evict):
    constructor, example, capacity, _ = Items().recipe()
    key = jax.random.key(3) if evict == "reservoir" else None
    return lambda sampler: constructor(example, capacity, sampler=sampler, evict=evict, key=key)


def grouping(kind, sampler, store, evict=None, slow=True):
    make = evicting(evict) if evict else ALL[kind].make
    name, marks = f"{evict or kind}-{sampler}-{store}", [pytest.mark.slow] * slow
    return pytest.param(ALL[kind], make, SAMPLERS[sampler], store, id=name, marks=marks)


@pytest.mark.parametrize(
    ("kind", "make", "sampler", "store"),
    [
        grouping("items", "proportional", "device", slow=False),
        grouping("items", "stored", "host", "lowest_priority", slow=False),
        grouping("items", "uniform", "files", "reservoir"),
        grouping("items", "proportional", "device", "lowest_priority"),
        grouping("transitions", "proportional", "host"),
        grouping("transitions", "stored", "device"),
        grouping("transitions", "rank", "device"),
        grouping("sequences", "proportional", "device"),
        grouping("sharded_items", "proportional", "device"),
    ],
)
@pytest.mark.first_is_quick
def test_grouping_and_padding_never_show(kind, make, sampler, store, stores, all_large):
    rng, add = np.random.default_rng(0), jax.jit(jr.add)
    memory, buffer = jr.ReplayMemory(make, sampler, store=stores(store)), make(sampler)
    # The first run is long enough to fill a block. The others wait in twos and threes.
    for calls, time, given in [(300, 1, False), *[(3, 3, True), (2, 1, False), (2, 3, False)] * 2]:
        for _ in range(calls):
            shape = (time, kind.envs)
            steps, options = kind.inputs(rng, shape), {"mask": rng.random(shape) < 0.9}
            if given:
                options["priority"] = rng.choice(np.float32([0.5, 2, 9, np.nan]), shape)
            memory.add(steps, **options)
            buffer = add(buffer, steps, **options)
        assert memory.added == buffer.added
        assert_same(held(memory), held(buffer))
    key = jax.random.key(0)
    assert_same(memory.snapshot().sample(key, 8), buffer.sample(key, 8))


def test_a_default_priority_does_not_see_a_later_add():
    memory = jr.ReplayMemory(jr.item_buffer, 0, 8, sampler=jr.Proportional())
    memory.add(1, priority=np.nan)
    memory.add(2, priority=100)
    memory.add(3)
    assert memory.priorities(memory.peek(3).index).tolist() == [1, 100, 100]


def goal_steps(rng, shape):
    def obs():
        goals = {x: np.float32(rng.integers(3, size=(*shape, 20))) for x in ("achieved", "desired")}
        return {"pixels": rng.integers(256, size=(*shape, 8, 8), dtype=np.uint8), **goals}

    ends = rng.random((2, *shape)) < 0.1
    reward = np.float32(rng.normal(size=shape))
    return jr.Step(obs(), np.float32(rng.normal(size=(*shape, 16))), reward, *ends, obs())


def closeness(achieved, desired):
    return (achieved == desired).mean()


def goal_buffer():
    options = {"n_step": 2, "frame_stack": {"pixels": 3}, "keep_final_obs": True}
    example = goal_steps(np.random.default_rng(0), ())
    return jr.transition_buffer(example, 40, num_envs=2, autoreset="same_step", **options)


@pytest.mark.parametrize("store", ["device", "host"])
@pytest.mark.slow
def test_episodes_goals_and_data(store):
    rng = np.random.default_rng(1)
    memory, steps = jr.ReplayMemory(goal_buffer, store=store), goal_steps(rng, (30, 2))
    memory.add(steps)
    buffer, index = goal_buffer().add(steps), memory.sample(8, n_step=1, gamma=0.5).index
    values, mask = {"action": rng.normal(size=(8, 16)), "reward": [1] * 8}, np.arange(8) < 6
    assert memory.update_data(index, values, mask=mask) is None
    buffer = buffer.update_data(index, values, mask=mask)

    def read(x):
        return x.steps_left(index), x.ahead(index, np.arange(8) % 3), x.contents(), x.stats()

    assert_same(read(memory), read(buffer))
    assert (memory.gamma, memory.n_step, memory.capacity) == (pytest.approx(0.99), 2, 40)

    def relabel(buffer, batch, key):
        names = {"achieved": "achieved", "desired": "desired", "probability": 1}
        return jr.hindsight(buffer, batch, key, closeness, strategy="final", **names)

    batch = memory.sample(8, transform=relabel)
    wanted = jax.jit(relabel)(buffer, buffer.get(batch.index), jax.random.key(0))
    assert_same(batch.data, wanted.data)


@pytest.mark.slow
@pytest.mark.parametrize("store", STORES[:2])
def test_whole_episodes(store, all_large):
    options = {"num_envs": 1, "length": 3, "period": 3, "episode_end": "end", "align": "episode"}
    memory = jr.ReplayMemory(jr.sequence_buffer, {"x": 0, "end": False}, 12, store=store, **options)
    for x in range(1, 6):
        memory.add({"x": x, "end": x in (2, 5)})
    batch = memory.get(memory.epoch(12)[0])
    assert sorted(batch.data["x"][batch.valid].tolist()) == [[1, 2, 0], [3, 4, 5]]
    assert memory.episode_starts(batch.index)[batch.valid].tolist() == [[True, False, False]] * 2
