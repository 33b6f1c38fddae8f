"""Looking along an episode, and relabelling goals."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.saving.checkpoint_cases import CASES, FIXTURES, with_history
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, row
from tests.support.rollouts import drawable, holding, pairs, steps


def last_observations(buffer, index):
    return buffer.ahead(index, buffer.steps_left(index)).data.obs.tolist()


@pytest.mark.parametrize("autoreset", ["same_step", "manual", "next_step"])
def test_the_observation_after_a_termination_counts_only_if_it_is_kept(autoreset):
    rollout = steps([10, 11, 20, 21], terminated=[1], final_obs=[0, 12, 0, 0])
    if autoreset == "next_step":
        rollout = steps([10, 11, 12, 20, 21], terminated=[1])
    for keep, after, left in [(False, 11, [1, 0, 1]), (True, 12, [2, 1, 1])]:
        buffer = holding(rollout, autoreset=autoreset, keep_final_obs=keep)
        assert pairs(buffer) == [(10, 11, 0.5), (11, after, 0), (20, 21, 0.5)]
        assert buffer.steps_left(drawable(buffer).index).tolist() == left


def test_a_kept_termination_waits_for_the_dummy_step():
    rollout = steps([10, 11], terminated=[0])
    buffer = holding(row(rollout, np.s_[:1]), autoreset="next_step", keep_final_obs=True)
    assert buffer.size == 0
    assert pairs(buffer.add(row(rollout, np.s_[1:]))) == [(10, 11, 0)]


def test_capacity_15_with_two_episodes_of_10():
    """The first episode has lost its start, and the second wraps round the ring."""
    buffer = holding(steps(np.arange(20), terminated=[9, 19]), 15)
    batch = drawable(buffer)
    assert batch.data.obs.tolist() == list(range(5, 20))
    assert buffer.steps_left(batch.index).tolist() == [*range(4, -1, -1), *range(9, -1, -1)]
    ahead = jax.device_get(buffer.ahead(batch.index, np.tile(np.arange(11), (15, 1))))
    for obs, later, valid in zip(range(5, 20), ahead.data.obs, ahead.valid, strict=True):
        wanted = list(range(obs, 10 if obs < 10 else 20))
        assert later.tolist() == wanted + [0] * (11 - len(wanted))
        assert valid.tolist() == [i < len(wanted) for i in range(11)]


@pytest.mark.parametrize("ends", [False, True])
def test_an_episode_far_longer_than_the_ring(ends):
    n, capacity = 100_000, 70_000
    rollout = steps(np.arange(n), terminated=[n - 1] * ends)
    buffer = holding(row(rollout, np.s_[: n // 2]), capacity).add(row(rollout, np.s_[n // 2 :]))
    batch = buffer.sample(KEY, 1000)
    assert (buffer.steps_left(batch.index) == n - 1 - batch.data.obs).all()
    assert last_observations(buffer, batch.index) == [n - 1] * 1000


def test_ahead_gives_single_steps_and_only_an_observation_at_the_end():
    rollout = steps([1, 2, 3], [4, 8, 16], truncated=[1], final_obs=[0, 7, 0])
    buffer = holding(rollout, n_step=2, frame_stack=2)
    first = drawable(buffer).index[:1]
    batch = row(jax.device_get(buffer.ahead(first, [[-1, 0, 1, 2, 3, 2**31 - 1]])), 0)
    assert batch.valid.tolist() == [0, 1, 1, 1, 0, 0]
    assert batch.data.obs.tolist() == [[0, 0], [0, 1], [1, 2], [2, 7], [0, 0], [0, 0]]
    assert batch.data.reward.tolist() == [0, 4, 8, 0, 0, 0]
    assert batch.data.truncated.tolist() == [0, 0, 1, 0, 0, 0]
    assert batch.data.final_obs is None
    assert buffer.get(batch.index).data.reward.tolist() == [0, 8, 8, 0, 0, 0]


@pytest.mark.portable
def test_an_n_step_schedule_compiles_once():
    buffer = holding(steps([1, 2, 3, 4], [1, 2, 4, 8]), n_step=3)
    assert (buffer.n_step, buffer.gamma) == (3, 0.5)
    sample = jax.vmap(lambda n: buffer.sample(KEY, 1, n_step=n).data)
    data = row(sample(jnp.array([1, 2, 3])), np.s_[:, 0])
    assert data.reward.tolist() == [1, 2, 3]
    assert data.discount.tolist() == [0.5, 0.25, 0.125]
    assert data.next_obs.tolist() == [2, 3, 4]


def test_a_format_1_file_can_be_looked_along():
    kind, sampler, _ = CASES["transitions"]
    loaded = jr.load(FIXTURES / "format1" / "transitions", kind.make(sampler))

    def looked_along(buffer):
        index = drawable(buffer).index
        ahead = buffer.ahead(index, np.tile(np.arange(5), (len(index.slot), 1)))
        return buffer.steps_left(index), buffer.age(index), ahead.data, ahead.valid

    seen = looked_along(loaded)
    assert seen[0].max() >= 3
    assert_close(seen, looked_along(with_history("transitions")))


def goal_buffer(achieved="achieved_goal", desired="desired_goal", **options):
    """One episode from 0 that reaches 1, 2, 3 and 4 and there terminates; then one from 10."""
    rollout = steps([0, 1, 2, 3, 10, 11], [-1] * 6, terminated=[3], final_obs=[0, 0, 0, 4, 0, 0])
    obs, final_obs = ({achieved: x, desired: 0 * x + 99} for x in (rollout.obs, rollout.final_obs))
    options = {"keep_final_obs": True, "n_step": 2, **options}
    return holding(rollout.replace(obs=obs, final_obs=final_obs), **options)


def reward_fn(achieved, desired):
    return jnp.where(achieved == desired, 0.0, -1.0)


def relabelled(buffer, start, rows=4000, **options):
    """What `hindsight` makes of many copies of the transition from `start`."""
    batch = buffer.get(drawable(buffer).index[np.full(rows, start)])
    relabel = functools.partial(jr.hindsight, reward_fn=reward_fn, **options)
    return jax.device_get(jax.jit(relabel)(buffer, batch, KEY).data)


@pytest.mark.portable
def test_future_goals_are_uniform_over_what_the_episode_reached_later():
    data = relabelled(goal_buffer(), 1)
    goals = data.obs["desired_goal"]
    assert (data.next_obs["desired_goal"] == goals).all()
    assert_frequencies(np.minimum(goals, 5), [0, 0, 0.8 / 3, 0.8 / 3, 0.8 / 3, 0.2])
    rewards = dict(zip(goals.tolist(), data.reward.tolist(), strict=True))
    assert rewards == {2: -0.5, 3: -1, 4: -1.5, 99: -1.5}
    assert (data.discount == 0.25).all() and (data.next_obs["achieved_goal"] == 3).all()


def test_the_last_state_of_a_successful_episode_is_a_goal_under_any_names():
    names = {"achieved": "at", "desired": "to"}
    data = relabelled(goal_buffer(**names), 3, strategy="final", probability=1.0, **names)
    assert (data.obs["to"] == 4).all() and (data.next_obs["at"] == 4).all()
    assert not data.reward.any() and not data.discount.any()


def test_reaching_a_goal_can_end_the_return():
    data = relabelled(goal_buffer(), 1, probability=1.0, terminal_fn=jnp.equal)
    columns = data.obs["desired_goal"], data.reward, data.discount, data.next_obs["achieved_goal"]
    assert set(zip(*(x.tolist() for x in columns), strict=True)) == {
        (2, 0, 0, 2),
        (3, -1, 0, 3),
        (4, -1.5, 0.25, 3),
    }


def items():
    return jr.item_buffer(0, 4).add(1)


MISTAKES = {
    "keep_final_obs=True": lambda: relabelled(goal_buffer(keep_final_obs=False), 0),
    "final_obs": lambda: holding(steps([1, 2]), keep_final_obs=True),
    "manual.*final_obs|final_obs.*manual": lambda: holding(steps([1, 2]), autoreset="manual"),
    "strategy must be 'future' or 'final'": lambda: relabelled(
        goal_buffer(), 0, strategy="episode"
    ),
    "probability": lambda: relabelled(goal_buffer(), 0, probability=1.5),
    "achieved_goal": lambda: relabelled(goal_buffer("at"), 0),
    "n_step.*got 3": lambda: goal_buffer().sample(KEY, 1, n_step=3),
    "n_step.*got 0": lambda: goal_buffer().sample(KEY, 1, n_step=0),
    "n_step.*transition_buffer": lambda: items().sample(KEY, 1, n_step=1),
    "offset": lambda: goal_buffer().ahead(goal_buffer().top(2).index, np.zeros(3, int)),
    "steps_left.*transition_buffer": lambda: items().steps_left(items().top(1).index),
    "ahead.*transition_buffer": lambda: items().ahead(items().top(1).index, [0]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()


def walk_to_3(discount=None, **options):
    """One episode from 0 to 3, towards 9, and its three transitions."""

    def seen(x):
        return {"achieved_goal": x, "desired_goal": np.full_like(x, 9)}

    x = np.arange(3)[:, None]
    rollout = jr.Step(seen(x), x, 0.0 * x, x < 0, x == 2, seen(x + 1), discount=discount)
    buffer = holding(rollout, keep_final_obs=True, **options)
    return buffer, buffer.get(buffer.index_of(np.arange(3)))


def test_hindsight_ignores_a_nan_reward_behind_a_zero_discount():
    def reward_fn(achieved, desired):
        return jnp.where(achieved == 1, 1.0, jnp.nan)

    buffer, batch = walk_to_3(np.float32([[0], [1], [1]]), n_step=2)
    t = jr.hindsight(buffer, batch, KEY, reward_fn, probability=1).data
    assert (t.reward[0], t.discount[0]) == (1, 0)


@pytest.mark.parametrize(
    ("options", "goals", "next_goals"),
    [
        ({"frame_stack": 2, "padding": "repeat"}, [[3, 3]] * 3, [[3, 3]] * 3),
        ({"frame_stack": 3}, [[0, 0, 3], [0, 3, 3], [3, 3, 3]], [[0, 3, 3], *[[3, 3, 3]] * 2]),
        ({"frame_stack": {"achieved_goal": 2}}, [3] * 3, [3] * 3),
    ],
    ids=["repeat", "zero", "achieved only"],
)
def test_a_new_goal_is_stacked_as_the_actor_would_have_seen_it(options, goals, next_goals):
    def reward_fn(achieved, desired):
        assert achieved.shape == desired.shape == ()
        return achieved - desired

    buffer, batch = walk_to_3(**options)
    t = jr.hindsight(buffer, batch, KEY, reward_fn, strategy="final", probability=1).data
    assert t.obs["desired_goal"].tolist() == goals
    assert t.next_obs["desired_goal"].tolist() == next_goals
    assert t.reward.tolist() == [-2, -1, 0]


def test_hindsight_can_charge_for_the_action():
    def walk(x):
        obs, final_obs = ({"achieved_goal": y, "desired_goal": 0 * y + 9} for y in (x, x + 1))
        return jr.Step(obs, 0 * x + 1, 0.0 * x, x < 0, x == 2, final_obs)

    def reward(achieved, desired, step):
        return jnp.where(achieved == desired, 0.0, -1.0) - 0.5 * step.action

    options = {"num_envs": 1, "autoreset": "manual", "n_step": 2, "gamma": 0.5}
    buffer = jr.transition_buffer(walk(np.int32(0)), 8, keep_final_obs=True, **options)
    buffer = buffer.add(walk(np.arange(3)[:, None]))
    given = buffer, buffer.get(buffer.index_of([0, 1, 2])), jax.random.key(0)
    options = {"strategy": "final", "probability": 1.0}
    relabelled = jr.hindsight(*given, reward, with_step=True, **options)
    assert relabelled.data.reward.tolist() == [-2.25, -1.75, -0.5]
    with pytest.raises(TypeError, match=r"jax\.numpy"):
        jr.hindsight(*given, lambda achieved, desired: np.float32(achieved == desired), **options)
