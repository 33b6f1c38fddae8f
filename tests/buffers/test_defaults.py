"""Ordinary uses with default arguments give the right training data."""

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.draws import KEY

SIZE = 1000
AS_GIVEN = jr.Custom(lambda priority: priority, lambda _, priority, n: priority, lambda x, _: x)


def items(sampler, priority=None):
    return jr.item_buffer(0, SIZE, sampler=sampler).add(np.arange(SIZE), priority=priority)


def test_the_weights_leave_a_blends_members_their_shares():
    batch = items(jr.Blend([(1, jr.Uniform()), (1, jr.Recent(10))])).sample(KEY, 64, normalize=None)
    assert (batch.data >= SIZE - 10).sum() >= 32 and (batch.weight == 1).all()


def test_the_weights_are_1_without_replacement():
    few = jr.item_buffer(0, SIZE, sampler=jr.Uniform(replace=False)).add(np.arange(3))
    assert few.sample(KEY, 64, normalize=None).weight.tolist() == [1] * 3 + [0] * 61


@pytest.mark.parametrize("sampler", [AS_GIVEN, jr.Recent(100)], ids=["custom", "recent"])
def test_the_weights_leave_a_mixtures_pools_their_shares(sampler):
    few = items(sampler, np.float32(np.arange(SIZE) >= 900))
    mixed = jr.mixture({"all": items(jr.Uniform()), "few": few}, {"all": 1, "few": 1})
    batch = mixed.sample(KEY, 64)
    assert batch.weight[batch.index.pool == 1].sum() / batch.weight.sum() == pytest.approx(0.5)


def test_no_window_holds_a_dummy_step_of_gymnasium():
    envs = gym.make_vec("CartPole-v1", num_envs=4, vectorization_mode="sync")
    (obs, _), steps = envs.reset(seed=0), []
    envs.action_space.seed(0)
    for _ in range(200):
        after, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        steps.append({"obs": obs, "reward": reward, "done": terminated | truncated})
        obs = after
    steps = jax.tree.map(lambda *xs: np.stack(xs), *steps)
    options = {"length": 99, "period": 99, "episode_end": "done", "align": "episode"}
    empty = jr.sequence_buffer(
        jax.tree.map(lambda x: x[0, 0], steps),
        800,
        num_envs=4,
        **options,
        autoreset=envs.metadata["autoreset_mode"],
    )
    buffer = empty.add(steps)
    batch = jax.device_get(buffer.top(int(steps["done"].sum())))
    assert batch.valid.all() and np.abs(batch.data["obs"][:, 0]).max() <= 0.05  # as after a reset
    assert (batch.data["reward"] == batch.in_episode).all()

    items, mask = buffer.contents()
    again = jax.device_get(empty.add(items, mask=mask).top(len(batch.valid)))
    jax.tree.map(np.testing.assert_array_equal, again.data, batch.data)


def test_hindsight_follows_the_gamma_and_n_step_of_the_draw():
    def at(x):
        return {"achieved_goal": x, "desired_goal": 0 * x - 1}

    def make():
        example = jr.Step(at(0), 0, 0.0, False, False, at(0))
        return jr.transition_buffer(
            example, 32, num_envs=1, autoreset="same_step", n_step=3, keep_final_obs=True
        )

    def relabel(buffer, batch, key):
        return jr.hindsight(buffer, batch, key, jnp.equal, terminal_fn=jnp.equal)

    t = np.arange(20)[:, None]
    memory = jr.ReplayMemory(make)
    memory.add(jr.Step(at(t), t, 0.0 * t, t < 0, t == 19, at(t + 1)))
    batch = jax.device_get(memory.sample(64, gamma=0.5, n_step=1, transform=relabel))
    assert set(batch.data.discount) == {0, 0.5} and set(batch.gamma) == {0.5}
    assert (batch.data.next_obs["achieved_goal"] == batch.data.obs["achieved_goal"] + 1).all()


def test_contents_show_nothing_of_the_next_episode():
    obs = np.int32([[1], [2], [101], [102]])
    steps = jr.Step(obs, obs, 0.0 * obs, obs == 2, obs < 0, final_obs=obs + 1)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    held, mask = (
        jr.transition_buffer(example, 8, num_envs=1, autoreset="manual").add(steps).contents()
    )
    assert held.final_obs[mask].tolist() == [2, 0, 102, 0]


def test_the_hint_for_is_full_is_right_after_masked_adds():
    buffer = jr.item_buffer(0, 4).add(np.arange(4), mask=np.arange(4) == 0)
    with pytest.raises(AttributeError) as error:
        _ = buffer.is_full
    hint = str(error.value).split("`")[1]
    assert not eval(hint) and eval(hint, {"buffer": buffer.add(np.arange(4))})


def test_map_data_sees_what_its_function_has_captured_by_now():
    scale = [2]

    def scaled(items):
        return items * scale[0]

    buffer = jr.item_buffer(0, 9000).add(np.arange(8999)).map_data(scaled)  # in several chunks
    scale[0] = 3
    assert buffer.map_data(scaled).contents()[0].tolist() == [*range(0, 6 * 8999, 6), 0]


def test_map_data_leaves_invalid_rows_zero_though_its_last_chunk_passes_the_end():
    buffer = jr.item_buffer(0, 4097).add(5).map_data(lambda items: items + 1)
    assert buffer.peek(2).data.tolist() == [6, 0] and buffer.contents()[0].sum() == 6


def test_map_data_refuses_statistics_of_a_chunk():
    buffer = jr.item_buffer(np.zeros(2, np.float32), 8).add(np.float32([[1, 2], [3, 4]]))
    for fn in lambda x: (x - x.mean()) / x.std(), lambda x: x / jnp.abs(x).max(0):
        with pytest.raises(ValueError, match="only a chunk"):
            buffer.map_data(fn)
    slope = jax.grad(lambda x: (x**2).sum())  # Its sum over the rows mixes none of them.
    assert buffer.map_data(lambda x: slope(x) - x.mean(1, keepdims=True)).peek(1).data.tolist() == [
        [0.5, 2.5]
    ]


def test_map_data_takes_the_steps_back_with_some_leaves_replaced():
    step = jr.Step(0, 0, 0.0, False, False)
    buffer = jr.transition_buffer(step, 8, num_envs=1, autoreset="same_step")
    buffer = buffer.add(jr.Step([5], [0], [1.0], [True], [False]))
    assert buffer.map_data(lambda x: x.replace(reward=x.reward + x.obs)).top(1).data.reward == 6
