"""`record` on robots and simulators: executed actions, copies, pauses, and unusual ends."""

import itertools
import re
import runpy
import signal
import sys

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import jaxreplay as jr
from jaxreplay.gymnasium import make_buffer, record
from tests.memory.support import signal_at_line
from tests.support.pages import ROOT

NEXT, SAME, MANUAL = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
OPTIONS = {"n_step": 2, "gamma": 0.5}


class Assisted(gym.Env):
    """Shows ever larger numbers. A person sometimes takes over, and `episodes` has the truth."""

    observation_space = gym.spaces.Discrete(10**6)
    action_space = gym.spaces.Dict(arm=gym.spaces.Box(-9, 9, (1,)), grip=gym.spaces.Discrete(9))

    def __init__(self, seed=0, chance=0.6):
        self.rng, self.n, self.chance = np.random.default_rng(seed), 10**5 * seed, chance
        self.episodes = []

    def reset(self, *, seed=None, options=None):
        self.n += 10
        self.episodes.append([])
        return self.n, {"executed": {"arm": np.float32([-1]), "grip": 8}, "helped": True}

    def step(self, action):
        self.n += 1
        is_helped, terminated, truncated = (self.rng.random(3) < [self.chance, 0.1, 0.1]).tolist()
        info = {"helped": is_helped}
        if is_helped:
            action = info["executed"] = {"arm": np.float32([7.5]), "grip": 0}
        self.episodes[-1].append((self.n - 1, float(action["arm"][0]), terminated, is_helped))
        return self.n, 1.0, terminated, truncated, info


def expected(episodes):
    """`(obs, action, reward, discount, next_obs)` of each two-step transition."""
    for steps in episodes:
        for t, (obs, action, *_) in enumerate(steps):
            m = len(own := steps[t : t + 2])
            ends = own[-1][2]
            yield obs, action, 2 - 0.5 ** (m - 1), 0 if ends else 0.5**m, obs + m - ends


def helped_runs(episodes):
    runs = (itertools.groupby(steps, lambda step: step[3]) for steps in episodes)
    return [list(run) for is_helped, run in itertools.chain(*runs) if is_helped]


def held(memory, pool=None):
    batch = jax.device_get(memory.get(memory.index_of(np.arange(300), pool=pool)))
    t = jax.tree.map(lambda x: x[batch.valid], batch.data)
    columns = t.obs, t.action["arm"][:, 0], t.reward, t.discount, t.next_obs
    return sorted(zip(*(x.tolist() for x in columns), strict=True))


def made(mode, **options):
    """An environment, and those that it consists of."""
    parts = [Assisted(seed, **options) for seed in range(1 if mode is None else 2)]
    makers = [lambda x=x: x for x in parts]
    return parts[0] if mode is None else SyncVectorEnv(makers, autoreset_mode=mode), parts


def two_pools(env, **options):
    pools = {name: make_buffer(env, 300, **OPTIONS, **options) for name in ("demos", "own")}
    return jr.ReplayMemory(jr.mixture, pools, {"demos": 1, "own": 1})


def play(env, mode, steps):
    """The arm's action is a whole number, which must not round the one that was executed."""
    envs = () if mode is None else (2,)
    action = {"arm": np.ones((*envs, 1), int), "grip": np.ones(envs, int)}
    for _ in range(steps):
        done = np.logical_or(*env.step(action)[2:4])
        if mode in (None, MANUAL) and done.any():
            env.reset(options=mode and {"reset_mask": done})


@pytest.mark.parametrize(
    ("mode", "key", "as_list"),
    [
        (None, "executed", False),
        (NEXT, "helped", False),
        (SAME, "executed", False),
        (SAME, "helped", True),
        pytest.param(MANUAL, "executed", False, marks=pytest.mark.slow),
    ],
)
def test_interventions_and_pauses_agree_with_the_environments_own_log(mode, key, as_list):
    inner, parts = made(mode)
    inner = gym.wrappers.vector.DictInfoToList(inner) if as_list else inner
    options = {"pool": "own", "action_key": "executed", "copy_to": {"demos": key}}
    env, memory = record(inner, memory=two_pools(inner), **options)
    episodes = []
    for steps in 31, 17, 12:
        env.reset()
        play(env, mode, steps)
        with env.paused():
            episodes += [list(x) for part in parts for x in part.episodes]
            play(env, mode, 3)
            env.reset()
            with env.paused():
                play(env, mode, 1)
            play(env, mode, 3)
        with pytest.raises(gym.error.ResetNeeded, match="after a pause"):
            play(env, mode, 1)
        for part in parts:
            part.episodes.clear()
    assert held(memory, "own") == sorted(expected(episodes))
    assert held(memory, "demos") == sorted(expected(runs := helped_runs(episodes)))
    assert {1, 2, 3} <= set(map(len, runs))


def test_frames_are_stacked_in_a_pause():
    env, memory = record(Assisted(), 300, frame_stack=2)
    with env.paused():
        assert env.reset()[0].tolist() == [0, 10]
        assert env.step(env.action_space.sample())[0].tolist() == [10, 11]
    assert memory.added == 0


@pytest.mark.slow
def test_an_interrupt_at_any_line_invents_no_copy():
    env = Assisted(chance=1)
    pools = {name: make_buffer(env, 8000) for name in ("demos", "own")}
    memory = jr.ReplayMemory(jr.mixture, pools, {"demos": 1, "own": 1})
    env, _ = record(env, memory=memory, pool="own", copy_to={"demos": "helped"})
    for line in itertools.count(1):
        env.reset()
        play(env, None, 1)
        with signal_at_line(line, signal.default_int_handler) as outcome:
            env.step(env.action_space.sample())
        if not outcome.was_sent:
            break
    env.reset()
    for name in pools:
        batch = jax.device_get(memory.get(memory.index_of(np.arange(8000), pool=name)))
        t = jax.tree.map(lambda x, valid=batch.valid: x[valid], batch.data)
        assert len(t.obs) >= line and (t.next_obs == t.obs + (t.discount > 0)).all()


class WithoutFinals(VectorWrapper):
    """As in Isaac Lab, an end leaves no `final_obs`, and `info` is that of the step itself."""

    def step(self, action):
        *result, info = self.env.step(action)
        helped = info["helped"].copy()
        if "final_info" in info:
            helped[info["_final_info"]] = info["final_info"]["helped"][info["_final_info"]]
        return *result, {"helped": helped}


def without_truncated_steps(episodes):
    """Such a step's observation is only bootstrapped from."""
    return [steps if steps[-1][2] else steps[:-1] for steps in episodes if steps]


def test_a_simulator_without_final_observations():
    inner, parts = made(SAME)
    options = {"pool": "own", "copy_to": {"demos": "helped"}}
    env, memory = record(WithoutFinals(inner), memory=two_pools(inner), **options)
    env.reset()
    play(env, SAME, 60)
    env.reset()
    ended = [x for part in parts for x in part.episodes[:-2]]
    episodes = without_truncated_steps(ended) + [part.episodes[-2] for part in parts]
    assert sum(not x[-1][2] for x in ended) > 3
    wanted = sorted((obs, 1, *rest) for obs, _, *rest in expected(episodes))
    assert held(memory, "own") == wanted
    wanted = sorted((obs, 1, *rest) for obs, _, *rest in expected(helped_runs(episodes)))
    assert held(memory, "demos") == wanted

    env, _ = record(WithoutFinals(inner), 300, keep_final_obs=True)
    env.reset()
    with pytest.raises(ValueError, match="keep_final_obs=True needs info"):
        play(env, SAME, 60)


@pytest.mark.slow
def test_a_memory_without_final_observations():
    inner, parts = made(SAME, chance=0)
    example = jr.Step(0, inner.single_action_space.sample(), 0.0, False, False)
    options = {"num_envs": 2, "autoreset": SAME, **OPTIONS}
    memory = jr.ReplayMemory(jr.transition_buffer, example, 300, **options)
    env, _ = record(WithoutFinals(inner), memory=memory)
    env.reset()
    play(env, SAME, 60)
    env.reset()
    episodes = without_truncated_steps([x for part in parts for x in part.episodes[:-2]])
    assert held(memory) == sorted(expected(episodes + [part.episodes[-2] for part in parts]))


def breakout(**options):
    make = pytest.importorskip("ale_py.vector_env").AtariVectorEnv
    options = {"stack_num": 1, "img_height": 8, "img_width": 8} | options
    return make("breakout", 2, num_threads=1, **options)


@pytest.mark.parametrize(
    ("mode", "life"), [(NEXT, "life_loss_info"), (NEXT, "episodic_life"), (SAME, "life_loss_info")]
)
@pytest.mark.first_is_quick
def test_the_step_after_a_lost_life_is_kept(mode, life):
    inner = breakout(autoreset_mode=mode, **{life: True})
    options = {"frame_stack": 2, "keep_final_obs": True}
    env, memory = record(inner, 1000, **options)
    obs, _ = env.reset(seed=0)
    seen, resets, lost = [], np.zeros(2, bool), 0
    for action in np.random.default_rng(0).integers(4, size=(300, 2)):
        after, _, terminated, _, info = env.step(action)
        for i in np.flatnonzero(~resets):
            is_new_game = terminated[i] and info["lives"][i] == 5
            frame = info["final_obs"][i] if is_new_game else after[i, ..., -1]
            seen.append((obs[i].tobytes(), frame.tobytes(), action[i], terminated[i]))
        resets = terminated & (mode == NEXT) & ((info["lives"] == 0) | (life == "episodic_life"))
        obs, lost = after, lost + terminated.sum()
    env.reset()
    batch = jax.device_get(memory.get(memory.index_of(np.arange(1000))))
    t = jax.tree.map(lambda x: x[batch.valid], batch.data)
    frames = (map(np.ndarray.tobytes, x) for x in (t.obs, t.next_obs[..., -1]))
    stored = zip(*frames, t.action, t.discount == 0, strict=True)
    assert lost > 10 and sorted(stored) == sorted(seen)


def test_frames_are_not_stacked_twice():
    def stacked():
        return gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)

    for env in stacked(), SyncVectorEnv([stacked]), breakout(stack_num=4):
        with pytest.raises(ValueError, match="stacks frames itself"):
            record(env, 100, frame_stack=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_key": 3}, "action_key must be a key"),
        ({"copy_to": "demos"}, "must map pools to keys"),
        ({"copy_to": {"own": "helped"}}, "other pools"),
        ({"copy_to": {"demo": "helped"}}, "demo"),
        ({"copy_to": {"demos": "helped"}, "memory": None, "capacity": 8}, "mixture"),
        ({"action_key": "helped"}, r"info\['helped'\] lacks the part 'arm'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        options = {"memory": two_pools(Assisted()), "pool": "own"} | options
        env, _ = record(Assisted(), **options)
        env.reset()
        play(env, None, 1)


def test_copies_are_refused_with_frame_stack():
    memory = two_pools(Assisted(), frame_stack=2)
    with pytest.raises(ValueError, match="copy_to does not work with frame_stack"):
        record(Assisted(), memory=memory, pool="own", copy_to={"demos": "helped"})


@pytest.mark.slow
def test_the_example_saves_its_interventions_beside_the_demonstrations(
    monkeypatch, capsys, tmp_path
):
    flags = f"--folder={tmp_path}", "--steps=200", "--hz=50", "--every=50"
    monkeypatch.setattr(sys, "argv", ["interventions", *flags])
    runpy.run_path(str(ROOT / "examples" / "interventions.py"), run_name="__main__")
    output = capsys.readouterr().out
    helped = int(re.findall(r"200 steps, (\d+) interventions", output)[0])
    assert "so far" in output and "longest stall" in output
    pools = jr.load(tmp_path).pools
    own, demos = (pools[name].top(1000) for name in ("own", "demos"))
    own, demos = ({tuple(x) for x in t.data.action[t.valid].tolist()} for t in (own, demos))
    assert pools["own"].size == 200 and len(own & demos) == helped > 20 and len(demos) > helped + 20
