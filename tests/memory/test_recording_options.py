"""`record` into a memory that exists, with extras from `info`, and with rewards of any form."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import jaxreplay as jr
from jaxreplay.gymnasium import make_buffer, record
from tests.data.test_datasets import everything


class Walk(gym.Env):
    """Shows `start` and the three numbers after it. An info has some keys only at some steps."""

    observation_space, action_space = gym.spaces.Discrete(1000), gym.spaces.Discrete(1)

    def __init__(self, start=0, reward=1.0):
        self.start, self.reward = start, reward

    def reset(self, *, seed=None, options=None):
        self.t = self.start
        return self.t, {"cost": [-1.0, -1.0]}

    def step(self, action):
        self.t += 1
        done, info = self.t == self.start + 3, {"cost": np.array([self.t, 0.5])}
        info |= {"stats": {"even": self.t}} if self.t % 2 == 0 else {}
        return self.t, self.reward, done, False, info | ({"won": True} if done else {})


def play(env, steps):
    env.reset()
    for _ in range(steps):
        env.step(env.action_space.sample())


def vector(mode, **options):
    return SyncVectorEnv([lambda x=x: Walk(x, **options) for x in (10, 21)], autoreset_mode=mode)


@pytest.mark.portable
@pytest.mark.parametrize(
    "make",
    [
        Walk,
        lambda: vector(AutoresetMode.NEXT_STEP),
        lambda: vector(AutoresetMode.SAME_STEP),
        lambda: gym.wrappers.vector.DictInfoToList(vector(AutoresetMode.SAME_STEP)),
    ],
)
def test_extras_come_from_each_steps_own_info(make):
    extras = {"cost": [0.0, 0.0], "won": False, "stats": {"even": 0}}
    env, memory = record(make(), 32, extras=extras)
    play(env, 3 if make is Walk else 8)
    t = everything(memory)
    after = t.obs + 1
    assert t.extras["cost"].tolist() == [[x, 0.5] for x in after] and len(after) >= 3
    assert (t.extras["won"] == (t.discount == 0)).all() and t.extras["won"].any()
    assert (t.extras["stats"]["even"] == after * (after % 2 == 0)).all()


def test_a_key_that_never_comes_draws_one_warning():
    env, _ = record(vector(AutoresetMode.NEXT_STEP), 32, extras={"won": False, "sucess": False})
    with pytest.warns(UserWarning, match=r"names info\['sucess'\], which") as caught:
        play(env, 12)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=r"info\['cost'\] has shape \(2,\)"):
        play(record(Walk(), 8, extras={"cost": 0.0})[0], 1)


@pytest.mark.parametrize(
    ("reward", "returns"),
    [
        (np.array([2, -4]), [[3, -6], [3, -6], [2, -4]]),
        ([2], [[3], [3], [2]]),
        ({"speed": 2}, {"speed": [3, 3, 2]}),
    ],
)
def test_a_reward_that_is_no_scalar(reward, returns):
    with pytest.raises(ValueError, match="reward="):
        play(record(Walk(reward=reward), 8)[0], 1)
    env, memory = record(Walk(reward=reward), 8, reward=reward, n_step=2, gamma=0.5)
    play(env, 3)
    assert jax.tree.map(np.ndarray.tolist, everything(memory).reward) == returns


def test_recorded_steps_get_a_discount_of_one_beside_those_of_other_data():
    memory = jr.ReplayMemory(make_buffer, Walk(), 8, discount=True, gamma=0.5)
    memory.add(jr.Step(500, 0, 0.0, False, True, 501, discount=0.5))
    play(record(Walk(), memory=memory, discount=True)[0], 3)
    assert everything(memory).discount.tolist() == [0.25, 0.5, 0.5, 0]


def test_recording_goes_on_from_what_a_pool_holds_and_ends_its_episodes():
    def pools():
        running = make_buffer(Walk(), 16).add(jr.Step([500], [0], [0], [False], [False], [501]))
        return jr.mixture({"demos": running, "own": running}, {"demos": 1, "own": 1})

    memory = jr.ReplayMemory(pools)
    env, same = record(Walk(), memory=memory, pool="own")
    play(env, 1)
    data = {"observations": [7, 8], "actions": [0, 0], "rewards": [0, 0], "terminals": [0, 1]}
    jr.from_dataset(data | {"timeouts": [0, 0]}, into=memory, pool="demos")
    env.step(0), env.step(0)
    found = {name: everything(pool) for name, pool in same.pools.items()}
    pairs = {name: list(zip(t.obs, t.next_obs, strict=True)) for name, t in found.items()}
    assert pairs == {"demos": [(7, 8), (8, 8)], "own": [(0, 1), (1, 2), (2, 2)]}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("record(Walk())", "a capacity"),
        ("record(Walk(), 8, memory=memory)", "not both"),
        ("record(Walk(), memory=memory, n_step=3)", "its own n_step"),
        ("record(Walk(), memory=memory, extras={'won': False})", "make_buffer"),
        ("record(Walk(), memory=make_buffer(Walk(), 8))", "must be a ReplayMemory"),
        ("record(vector(AutoresetMode.DISABLED), memory=memory)", "num_envs: 2.*has 1"),
        ("record(gym.wrappers.Autoreset(Walk()), memory=memory)", "autoreset: next_step"),
        ("record(gym.make('CartPole-v1'), memory=memory)", r"obs: shape \(4,\)"),
        ("record(Walk(), memory=memory, discount=True)", "make_buffer"),
        ("record(Walk(), 8, discount=0.9)", "gamma=0.9"),
        ("make_buffer(Walk(), 8, extras=['won'])", "must map keys"),
    ],
)
def test_mistakes(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, globals(), {"memory": jr.ReplayMemory(make_buffer, Walk(), 8)})


def pairs(memory):
    t = everything(memory)
    return list(zip(t.obs.tolist(), t.next_obs.tolist(), strict=True))


@pytest.mark.parametrize("by_hand", [False, True])
def test_another_writer_joins_no_recorded_episode(by_hand):
    env, memory = record(Walk(), 8)
    other, _ = record(Walk(500), memory=memory)
    other.reset()
    play(env, 2)
    memory.add(jr.Step(500, 0, 1.0, False, False, 501)) if by_hand else other.step(0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"vector environment.*its own pool"):
            env.step(0)
    assert env.unwrapped.t == 2
    env.reset()  # It must not end the other's episode, at its own observation.
    memory.add(jr.Step(501, 0, 1.0, False, False, 502)) if by_hand else other.step(0)
    for _ in range(3):
        env.step(0)
    assert pairs(memory) == [(0, 1), (500, 501), (0, 1), (1, 2), (2, 2)]


def test_a_data_set_may_arrive_in_a_recorded_episode():
    env, memory = record(Walk(), 8)
    play(env, 1)
    data = {"observations": [7, 8], "actions": [0, 0], "rewards": [0, 0], "terminals": [0, 1]}
    jr.from_dataset(data | {"timeouts": [0, 0]}, into=memory)
    env.step(0), env.step(0)
    assert pairs(memory) == [(7, 8), (8, 8), (1, 2), (2, 2)]


class Informed(Walk):
    def __init__(self, info, shape=()):
        super().__init__()
        self.info, self.action_space = info, gym.spaces.Box(-1, 1, shape)

    def step(self, action):
        return *super().step(action)[:4], self.info


def copies(env, **options):
    """How many of two steps go to the other pool."""
    pools = {name: make_buffer(env, 16) for name in ("demos", "own")}
    memory = jr.ReplayMemory(jr.mixture, pools, {"demos": 1, "own": 1})
    play(record(env, memory=memory, pool="own", copy_to={"demos": "helped"}, **options)[0], 2)
    return memory.added - 2


def test_a_zero_is_copied_only_if_it_is_an_action():
    for no in np.array([False]), [False], 0, np.zeros(1):
        assert copies(Informed({"helped": no}, (2,))) == 0
    for yes in np.array([True]), 1, np.zeros(2):
        assert copies(Informed({"helped": yes}, (2,))) == 2
    assert copies(Informed({"helped": np.zeros(1)}, (1,))) == 2
    assert copies(Informed({"helped": 0.0}), action_key="helped") == 2
    for unclear in 0, 0.0, np.zeros(1):
        with pytest.raises(ValueError, match=r"make it a bool.*action_key='helped'"):
            copies(Informed({"helped": unclear}))


def test_a_misspelled_key_is_refused_and_an_absent_one_is_not():
    with pytest.raises(ValueError, match=r"names 'helped'.*has 'Helped'"):
        copies(Informed({"Helped": True}))
    with pytest.raises(ValueError, match=r"names 'human_actions'.*has 'human_action'"):
        copies(Informed({"human_action": 0.5}), action_key="human_actions")
    assert copies(Informed({"Helped": True, "helped": None})) == 0
    assert copies(Informed({"is_helped": 1, "human_action_2": 0}), action_key="human_action_1") == 0
