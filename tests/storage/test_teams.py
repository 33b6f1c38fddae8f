"""Rewards and discounts for each agent, and the targets made from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.rollouts import drawable, holding, steps


def transition(reward, discount):
    as_arrays = jax.tree.map(jnp.float32, (reward, discount), is_leaf=lambda x: type(x) is list)
    return jr.Transition(None, None, *as_arrays, None, None)


@pytest.mark.parametrize("team", [lambda x: x, lambda x: {"a": x[..., 0], "b": x[..., 1]}])
def test_two_agents_of_which_one_dies_early(team):
    rewards, discounts = [[1, 1], [2, 2], [4, 4], [0, 0]], [[1, 1], [1, 0], [1, 1], [1, 1]]
    rollout = steps([1, 2, 3, 4], rewards, discount=np.float32(discounts))
    rollout = rollout.replace(reward=team(rollout.reward), discount=team(rollout.discount))
    data = drawable(holding(rollout, n_step=3)).data
    found = data.reward, data.discount, data.target(team(np.float32([[8, 8]])))
    wanted = tuple(team(np.array([x])) for x in ([3, 2], [0.125, 0], [4, 2]))
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("reward", "discount", "shape", "wanted"),
    [
        ([1, 2], [0.5, 0], (2,), [5, 2]),
        ([1, 2], [0.5, 0], (2, 1), [[5], [2]]),
        ([1, 2], [0.5, 0], (2, 2), [[5, 5], [2, 2]]),
        ([[0, 0], [0, 0]], [0.5, 0], (2, 2), [[4, 4], [0, 0]]),
        ([[1, 2], [3, 4]], [[0.5, 0], [0, 1]], (2, 2, 1), [[[5], [2]], [[3], [12]]]),
    ],
)
def test_a_target_lines_up_with_the_leading_axes(reward, discount, shape, wanted, strict):
    target = jax.jit(jr.Transition.target)(transition(reward, discount), jnp.full(shape, 8.0))
    assert target.tolist() == wanted


def test_one_discount_serves_a_tree_of_rewards():
    data = transition({"a": [1, 2], "b": [[0, 1], [2, 3]]}, [0.5, 0])
    target = data.target({"a": jnp.full(2, 8.0), "b": jnp.full((2, 2), 8.0)})
    assert (target["a"].tolist(), target["b"].tolist()) == ([5, 2], [[4, 5], [2, 3]])


@pytest.mark.parametrize(
    ("reward", "shape"),
    [([1, 2], ()), ([1, 2], (1,)), ([1, 2], (3, 2)), ([[1, 2]] * 2, (2,)), ([[1, 2]] * 2, (2, 1))],
)
def test_a_target_of_any_other_shape_is_refused(reward, shape):
    with pytest.raises(ValueError, match="next_value"):
        transition(reward, [0.5, 0]).target(jnp.ones(shape))


def test_a_discount_is_a_scalar_or_shaped_like_the_reward():
    with pytest.raises(ValueError, match=r"discount.*reward"):
        holding(steps([1], [[1, 1]], discount=np.ones((1, 3), np.float32)))
