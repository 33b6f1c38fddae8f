"""Against real environments, the drawable transitions are those in the environment's own log."""

import functools

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import jaxreplay as jr
from tests.support.checks import assert_close
from tests.support.draws import row
from tests.support.kinds import SAMPLERS

ENVS, ROWS, GAMMA, STEPS = 3, 13, 0.9, 60
SETTINGS = pytest.mark.parametrize(
    ("n_step", "stack", "sampler"),
    [(1, 1, "uniform"), pytest.param(3, 1, "rank", marks=pytest.mark.slow), (3, 3, "proportional")],
)


class Episode:
    def __init__(self, obs):
        self.obs, self.actions, self.rewards = [obs], [], []
        self.terminated = self.truncated = False

    def record(self, action, obs, reward, terminated, truncated):
        self.obs.append(obs), self.actions.append(action), self.rewards.append(reward)
        self.terminated, self.truncated = bool(terminated), bool(truncated and not terminated)


class Logged(gym.Env):
    """Short random episodes, which it logs itself."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,), np.float32), gym.spaces.Discrete(9)

    def __init__(self, log):
        self.log = log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.limit = self.np_random.integers(1, 8)
        self.log.append(Episode(self.np_random.random(1, np.float32)))
        return self.log[-1].obs[0], {}

    def step(self, action):
        episode, rng = self.log[-1], self.np_random
        truncated = len(episode.obs) == self.limit
        result = rng.random(1, np.float32), rng.normal(), rng.random() < 0.15, truncated
        episode.record(action, *result)
        return *result, {}


def expected(log, n_step, stack, mode, dummy_due):
    """The transitions of one environment whose rows are all among the last ROWS."""
    found, first_row = [], 0
    for episode in log:
        n, due = len(episode.actions), dummy_due and episode is log[-1]
        # How many of the episode's observations the buffer has been given, and so its rows.
        if mode == "next_step":
            known = n + ((episode.terminated or episode.truncated) and not due)
        else:
            known = n + (episode.truncated and mode == "final_obs")
        over = episode.truncated and not due
        frames = [np.zeros_like(episode.obs[0])] * (stack - 1) + episode.obs
        for t in range(n):
            dies = episode.terminated and t + n_step >= n
            end = min(t + n_step, n if dies else known - 1 if over else t + n_step)
            if dies or t < end < known:
                reward = sum(GAMMA**i * r for i, r in enumerate(episode.rewards[t:end]))
                obs, next_obs = (np.stack(frames[i : i + stack], -1) for i in (t, end - dies))
                discount = 0.0 if dies else GAMMA ** (end - t)
                # The actor's stack was stored as extras, and must be the same.
                transition = jr.Transition(obs, episode.actions[t], reward, discount, next_obs, obs)
                found.append((first_row + max(0, t - stack + 1), transition))
        first_row += known
    return [transition for oldest, transition in found if oldest >= first_row - ROWS]


def check(buffer, logs, n_step, stack, mode, dummy_due=(False,) * ENVS):
    wanted = [
        t
        for log, due in zip(logs, dummy_due, strict=True)
        for t in expected(log, n_step, stack, mode, due)
    ]
    top = jax.device_get(buffer.top(buffer.capacity))
    held = [row(top.data, i) for i in np.flatnonzero(top.valid)]
    assert buffer.size == len(wanted)
    by_obs = functools.partial(sorted, key=lambda t: t.obs[..., -1].tolist())
    assert_close(by_obs(held), by_obs(wanted))


def make(obs, mode, n_step, stack, sampler):
    history = jr.frame_history(
        obs, stack, autoreset=(autoreset := "same_step" if mode != "next_step" else mode)
    )
    final_obs = obs[0] if mode == "final_obs" else None
    buffer = jr.transition_buffer(
        jr.Step(obs[0], 0, 0.0, False, False, final_obs, extras=history.stack[0]),
        ENVS * ROWS,
        num_envs=ENVS,
        autoreset=autoreset,
        n_step=n_step,
        gamma=GAMMA,
        frame_stack=stack,
        sampler=SAMPLERS[sampler],
    )
    return buffer, history


push = jax.jit(jr.FrameHistory.push)


@SETTINGS
@pytest.mark.parametrize(
    ("reset", "mode"),
    [
        (AutoresetMode.NEXT_STEP, "next_step"),
        (AutoresetMode.SAME_STEP, "final_obs"),
        (AutoresetMode.SAME_STEP, "no_final_obs"),
        (AutoresetMode.DISABLED, "final_obs"),
    ],
)
@pytest.mark.first_is_quick
def test_gymnasium(reset, mode, n_step, stack, sampler):
    logs, rng = [[] for _ in range(ENVS)], np.random.default_rng(0)
    makers = [functools.partial(Logged, log) for log in logs]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=reset)
    obs, _ = envs.reset(seed=0)
    buffer, history = make(obs, mode, n_step, stack, sampler)
    for _ in range(STEPS):
        action = rng.integers(9, size=ENVS)
        next_obs, reward, terminated, truncated, info = envs.step(action)
        done, final_obs = terminated | truncated, None
        if mode == "final_obs":
            finals = info.get("final_obs", next_obs)
            final_obs = np.stack([finals[i] if done[i] else next_obs[i] for i in range(ENVS)])
        if reset == AutoresetMode.DISABLED and done.any():
            next_obs, _ = envs.reset(options={"reset_mask": done})
        step = jr.Step(obs, action, reward, terminated, truncated, final_obs, history.stack)
        buffer, history, obs = buffer.add(step), push(history, next_obs, done), next_obs
        check(buffer, logs, n_step, stack, mode, done & (mode == "next_step"))
    assert all(any(getattr(e, end) for e in logs[0]) for end in ("terminated", "truncated"))


@SETTINGS
@pytest.mark.first_is_quick
def test_gymnax(n_step, stack, sampler):
    gymnax = pytest.importorskip("gymnax", reason="needs gymnax, which caps the version of JAX")
    env, params = gymnax.make("CartPole-v1")
    params = params.replace(max_steps_in_episode=5, theta_threshold_radians=0.05)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(0), ENVS), params)
    buffer, history = make(obs, "final_obs", n_step, stack, sampler)
    logs = [[Episode(x)] for x in np.asarray(obs)]

    def act(carry, key):
        obs, state, history = carry
        action = jax.random.randint(key, (ENVS,), 0, 2)
        obs_next, state, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(
            jax.random.split(key, ENVS), state, action, params
        )
        final_obs = info["final_observation"]
        step = jr.Step(obs, action, reward, terminated, truncated, final_obs, history.stack)
        history = history.push(obs_next, terminated | truncated)
        return (obs_next, state, history), (step, obs_next)

    rollout, carry = jax.jit(functools.partial(jax.lax.scan, act)), (obs, state, history)
    for key in jax.random.split(jax.random.key(1), (STEPS // 4, 4)):
        carry, (steps, following) = rollout(carry, key)
        buffer = buffer.add(steps)
        steps, following = jax.device_get((steps, following))
        for at in np.ndindex(4, ENVS):
            s, log = row(steps, at), logs[at[1]]
            log[-1].record(s.action, s.final_obs, s.reward, s.terminated, s.truncated)
            if s.terminated or s.truncated:
                log.append(Episode(following[at]))
        check(buffer, logs, n_step, stack, "final_obs")
    episodes = [episode for log in logs for episode in log]
    assert any(e.terminated for e in episodes) and any(e.truncated for e in episodes)
