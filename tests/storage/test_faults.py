"""Gradients, resets by hand, and rings too short for their windows."""

import re
import warnings

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import jaxreplay as jr
from tests.support.rollouts import holding, steps

KEY = jax.random.key(0)


def as_items(x):
    return jr.item_buffer(x[0], 8).add(x).sample(KEY, 8).data


def as_windows(x):
    return jr.sequence_buffer(x[0], 8, num_envs=1, length=2).add(x[:, None]).sample(KEY, 8).data


def as_transitions(x):
    flags = jnp.zeros((len(x), 1), bool)
    steps = jr.Step(x[:, None], flags, flags, flags, flags)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    buffer = jr.transition_buffer(example, 8, num_envs=1, autoreset="same_step", frame_stack=2)
    return buffer.add(steps).sample(KEY, 8).data.next_obs


REPLAYS = pytest.mark.parametrize("replay", [as_items, as_windows, as_transitions])
NARROW = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


@REPLAYS
@NARROW
@pytest.mark.portable
def test_a_gradient_through_a_narrow_float_is_refused(replay, dtype):
    def loss(x):
        return replay(x).astype(jnp.float32).sum()

    with pytest.raises(TypeError, match=r"(?s)(?=.*float32)(?=.*stop_gradient)"):
        jax.eval_shape(jax.grad(loss), jnp.ones(4, dtype))


@REPLAYS
def test_the_repairs_for_a_narrow_float_work(replay):
    def loss(x):
        drawn, narrow = replay(x), replay(jax.lax.stop_gradient(x).astype(jnp.bfloat16))
        return (drawn * narrow.astype(jnp.float32)).sum(), drawn

    grads, drawn = jax.jit(jax.grad(loss, has_aux=True))(jnp.arange(1.0, 5.0))
    assert grads.tolist() == [value * (drawn == value).sum() for value in range(1, 5)]
    assert grads.any()


class Counter(gym.Env):
    """Shows 1, 2, 3 in its first episode, and 101, 102, 103 in its second."""

    observation_space, action_space = gym.spaces.Discrete(1000), gym.spaces.Discrete(1)
    count = -100

    def reset(self, *, seed=None, options=None):
        self.count = self.count // 100 * 100 + 101
        return self.count, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, False, False, {}


def pairs(buffer):
    batch = jax.device_get(buffer.top(16))
    return sorted(zip(batch.data.obs[batch.valid], batch.data.next_obs[batch.valid], strict=True))


@pytest.mark.parametrize("autoreset", ["manual", AutoresetMode.DISABLED])
def test_a_plain_loop_never_joins_two_episodes(autoreset):
    env = gym.wrappers.TimeLimit(Counter(), 2)
    example = jr.Step(0, 0, 0.0, False, False, final_obs=0)
    buffer = jr.transition_buffer(example, 16, num_envs=1, autoreset=autoreset)
    obs, _ = env.reset()
    for _ in range(4):
        next_obs, reward, terminated, truncated, _ = env.step(0)
        buffer = buffer.add(jr.Step([obs], [0], [reward], [terminated], [truncated], [next_obs]))
        obs = env.reset()[0] if truncated else next_obs
    assert pairs(buffer) == [(1, 2), (2, 3), (101, 102), (102, 103)]


@pytest.mark.parametrize(
    ("mode", "name"),
    [(AutoresetMode.NEXT_STEP, "next_step"), (AutoresetMode.SAME_STEP, "same_step")],
)
def test_the_modes_of_gymnasium_mean_what_our_names_do(mode, name):
    def made(autoreset):
        example = jr.Step(0, 0, 0.0, False, False)
        buffer = jr.transition_buffer(example, 16, num_envs=1, autoreset=autoreset)
        return jax.tree.structure((buffer, jr.frame_history(np.zeros(1), 2, autoreset=autoreset)))

    assert made(mode) == made(name)


def test_a_manual_history_restarts_only_at_reset():
    history = jr.frame_history(np.array([1]), 3, autoreset="manual").push(np.array([2]), True)
    assert history.stack.tolist() == [[0, 1, 2]]
    history = history.reset(np.array([101])).push(np.array([102]), False)
    assert history.stack.tolist() == [[0, 101, 102]]


@pytest.mark.parametrize("autoreset", ["same_step", "next_step"])
def test_no_truncated_flag_is_a_flag_that_is_never_set(autoreset):
    obs = np.arange(6)[:, None]

    def filled(truncated):
        steps = jr.Step(obs, obs, obs, obs == 2, truncated)
        example = jax.tree.map(lambda x: x[0, 0], steps)
        return jr.transition_buffer(example, 16, num_envs=1, autoreset=autoreset).add(steps)

    assert pairs(filled(None)) == pairs(filled(obs < 0)) != []


@pytest.mark.parametrize(
    ("num_envs", "length", "period", "short", "enough"),
    [(1, 4, 4, 4, 8), (3, 4, 4, 12, 24), (1, 6, 3, 6, 9), (2, 10, 4, 24, 32)],
)
def test_a_ring_that_may_hold_no_window_names_one_that_does(
    num_envs, length, period, short, enough
):
    def make(capacity):
        return jr.sequence_buffer(0, capacity, num_envs=num_envs, length=length, period=period)

    with pytest.warns(UserWarning, match="capacity") as caught:
        make(short)
    named = max(map(int, re.findall(r"\d+", str(caught[0].message))))
    with warnings.catch_warnings(action="error"):
        buffer = make(named)
    assert buffer.capacity == enough

    def add(buffer, step):
        buffer = buffer.add(step)
        return buffer, buffer.size

    sizes = jax.lax.scan(add, buffer, jnp.zeros((40, num_envs), int))[1]
    assert (sizes[length - 1 :] >= num_envs).all()


@pytest.mark.parametrize(("length", "period"), [(4, 1), (5, 4)])
def test_the_shortest_ring_that_always_holds_a_window_is_not_warned_of(length, period):
    with warnings.catch_warnings(action="error"):
        jr.sequence_buffer(0, length + period - 1, num_envs=1, length=length, period=period)


def after_a_death(**later):
    """The agent earns 2 and 4, and dies. All that it shows afterwards is `later`."""
    given = {"obs": [1.0, 2, 3, 4, 5], "reward": [2.0, 4, 0, 0, 0], "discount": [1.0, 0, 1, 1, 1]}
    given |= {name: given[name][:2] + [value] * 3 for name, value in later.items()}
    buffer = holding(steps(**given), n_step=3)
    return buffer.get(buffer.index_of(np.arange(2))).data


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("names", [["obs"], ["obs", "reward", "discount"]])
def test_nothing_behind_a_zero_discount_reaches_the_target(names, junk):
    t = after_a_death(**dict.fromkeys(names, junk))
    assert t.target(2 * t.next_obs).tolist() == [4, 4]
    assert jax.grad(lambda value: t.target(value).sum())(t.next_obs).tolist() == [0, 0]


def test_a_gamma_of_zero_hides_later_rewards():
    buffer = holding(steps([1, 2, 3], [5, np.nan, 0]), n_step=2, gamma=0.0)
    assert buffer.get(buffer.index_of(np.arange(1))).data.reward.tolist() == [5]


def test_a_nan_value_that_counts_still_shows():
    t = jr.Transition(None, None, np.ones(2), np.array([0.5, 0]), None, None)
    assert np.isnan(t.target(np.full(2, np.nan))).tolist() == [True, False]
