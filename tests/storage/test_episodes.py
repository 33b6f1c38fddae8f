"""Faults that replay buffers have had with episodes, stacks and windows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import many, row
from tests.support.items import LINEAR
from tests.support.rollouts import drawable, holding, pairs, steps


def test_truncation_bootstraps_from_the_final_observation_in_every_mode():
    whole = [(10, 11, 0.5), (11, 12, 0.5), (20, 21, 0.5)]
    assert (
        pairs(holding(steps([10, 11, 12, 20, 21], truncated=[1]), autoreset="next_step")) == whole
    )
    assert pairs(holding(steps([10, 11, 20, 21], truncated=[1], final_obs=[0, 12, 0, 0]))) == whole
    assert pairs(holding(steps([10, 11, 20, 21], truncated=[1]))) == [whole[0], whole[2]]


@pytest.mark.parametrize(
    ("terminated", "truncated", "discount"), [([1], [], 0), ([], [1], 0.25), ([1], [1], 0)]
)
def test_returns_stop_at_the_end(terminated, truncated, discount):
    rollout = steps([1, 2, 3], [1, 2, np.nan], terminated, truncated, final_obs=[0, 9, 0])
    data = drawable(holding(rollout, n_step=3)).data
    assert data.reward.tolist() == [2, 2]
    assert data.discount.tolist() == [discount, 2 * discount]


def test_gamma_can_be_traced_for_one_call():
    buffer = holding(steps([1, 2, 3], [1, 2, 4]), n_step=2)
    sample = jax.vmap(lambda gamma: buffer.sample(jax.random.key(0), 1, gamma=gamma).data)
    data = sample(jnp.array([0.0, 0.25, 1.0]))
    assert data.reward.ravel().tolist() == [1, 1.5, 3]
    assert data.discount.ravel().tolist() == [0, 0.0625, 1]


def test_vector_rewards():
    data = drawable(holding(steps([1, 2, 3], [[1, 0], [2, 8], [4, 4]]), n_step=2)).data
    assert data.reward.tolist() == [[2, 4]]


@pytest.mark.parametrize(("padding", "pad"), [("zero", 0), ("repeat", 2)])
def test_stacks_do_not_cross_episodes(padding, pad):
    rollout = steps([1, 2, 3], truncated=[0], final_obs=[7, 0, 0])
    assert pairs(holding(rollout, frame_stack=2, padding=padding))[1:] == [([pad, 2], [2, 3], 0.5)]


def test_a_step_whose_past_is_overwritten_is_not_drawn():
    assert pairs(holding(steps([1, 2, 3, 4, 5]), 4, frame_stack=2)) == [
        ([2, 3], [3, 4], 0.5),
        ([3, 4], [4, 5], 0.5),
    ]


def test_only_named_leaves_are_stacked():
    obs = {"view": {"pixels": np.uint8([[1, 1], [2, 2]])}, "legal": [[True, False], [False, True]]}
    rollout = steps([0, 0]).replace(obs=steps([0, 0], extras=obs).extras)
    data = drawable(holding(rollout, frame_stack={"view": 3})).data
    assert data.next_obs["view"]["pixels"].tolist() == [[[0, 1, 2], [0, 1, 2]]]
    assert data.next_obs["view"]["pixels"].dtype == np.uint8
    assert data.next_obs["legal"].tolist() == [[False, True]]


def test_each_observation_is_stored_once_and_capacity_is_rounded_up():
    frame = jax.ShapeDtypeStruct((50, 50), np.uint8)
    example = jr.Step(frame, 0, 0, 0, 0, final_obs=frame)
    buffer = jr.transition_buffer(example, 97, num_envs=4, autoreset="same_step", frame_stack=4)
    assert buffer.capacity == 100
    assert sum(x.nbytes for x in jax.tree.leaves(buffer)) < 100 * 1.05 * 2500  # with padding


def test_a_priority_holds_until_its_step_can_be_drawn():
    rollout = steps([1, 2, 3, 4])
    buffer = holding(row(rollout, np.s_[:2]), n_step=2, sampler=LINEAR, priority=[[0.5], [3.0]])
    assert buffer.size == 0
    buffer = buffer.add(row(rollout, np.s_[2:]))
    assert buffer.priorities(drawable(buffer).index).tolist() == [0.5, 3]


def windows(values, capacity, priority=None, **options):
    example = {"x": 0, "state": 0.0}
    buffer = jr.sequence_buffer(example, capacity, num_envs=1, length=3, **options)
    x = np.array(values)[:, None]
    return buffer.add({"x": x, "state": 0.0 * x}, priority=priority)


@pytest.mark.parametrize("sampler", [jr.Uniform(), LINEAR], ids=repr)
def test_windows_do_not_cross_the_seam(sampler):
    batches = many(windows(range(8), 6, sampler=sampler), 1, 2000)
    assert (np.diff(batches.data["x"]) == 1).all()
    assert_frequencies(batches.data["x"][..., 0], [0, 0, 0.25, 0.25, 0.25, 0.25])
    assert_close(batches.probability, np.full((2000, 1), 0.25))


def test_a_window_takes_the_largest_of_its_steps_priorities():
    buffer = windows(range(5), 8, np.float32([[0.1], [-4], [0.2], [0.5], [0.3]]), sampler=LINEAR)
    top = buffer.top(3)
    assert buffer.priorities(top.index).tolist() == [4, 4, 0.5]
    assert top.data["x"][2].tolist() == [2, 3, 4]


def test_written_back_steps_skip_stale_windows_and_the_last_row_wins():
    buffer = windows(range(6), 6)
    index = row(buffer.top(4).index, np.array([1, 0, 3, 2]))
    assert buffer.get(index).data["x"][:, 0].tolist() == [2, 3, 0, 1]
    buffer = buffer.add({"x": [6], "state": [0.0]})  # evicts the window at 0
    states = np.float32([[10], [20], [30], [40]]) + np.arange(3)
    data = buffer.update_data(index, {"state": states}).top(4).data
    assert dict(zip(data["x"].ravel().tolist(), data["state"].ravel().tolist(), strict=True)) == {
        1: 40, 2: 41, 3: 42, 4: 21, 5: 22, 6: 0,
    }  # fmt: skip


def test_the_actors_history_can_skip_and_reset_environments():
    history = jr.frame_history(np.array([1, 1]), 2, autoreset="next_step", padding="repeat")
    history = history.push([2, 2], done=[True, True])
    history = history.push([3, 3], done=False, mask=[True, False])
    assert history.stack.tolist() == [[3, 3], [1, 2]]
    history = history.reset([7, 7], where=[False, True]).push([8, 8], done=False)
    assert history.stack.tolist() == [[3, 8], [7, 8]]
