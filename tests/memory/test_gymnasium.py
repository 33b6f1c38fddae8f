"""`record` agrees with a plain list of what the agent saw."""

import contextlib
import copy
import itertools
import signal
import subprocess
import sys
import warnings

import gymnasium as gym
import jax
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import jaxreplay as jr
from tests.memory.support import signal_at_line

NESTED = spaces.Dict(
    pixels=spaces.Box(1, 255, (8, 8), np.uint8),
    state=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.Box(-1, 1, (2,), np.float64)]),
    switches=spaces.MultiBinary(3),
    dials=spaces.MultiDiscrete([2, 3]),
)


class Random(gym.Env):
    def __init__(self, observation_space=NESTED, action_space=NESTED):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, *ends = self.np_random.random(3)
        return self.observation_space.sample(), reward, *(bool(x < 0.1) for x in ends), {}


def single(name):
    return Random() if name == "random" else gym.make(name, max_episode_steps=12)


def vector(name, mode, kind=gym.vector.SyncVectorEnv, **options):
    return kind([lambda: single(name)] * 3, autoreset_mode=mode, **options)


def flat(*values):
    return tuple(np.concatenate([np.float32(x).ravel() for x in jax.tree.leaves(values)]).tolist())


def play(env, steps=80):
    """Act at random, with some resets in mid-episode, and list `(obs, action, reward, next_obs)`.

    `next_obs` is the agent's next observation, or None after a termination.
    """
    many = isinstance(env, gym.vector.VectorEnv)
    mode = env.unwrapped.autoreset_mode if many else AutoresetMode.DISABLED
    if isinstance(env.env, gym.wrappers.Autoreset):
        mode = AutoresetMode.NEXT_STEP

    def each(tree):
        rows = (jax.tree.map(lambda x, i=i: x[i], tree) for i in range(3))
        return copy.deepcopy(list(rows) if many else [tree])

    def reset(where):
        obs, _ = env.reset(options={"reset_mask": where} if many else None)
        dummy[where] = False
        return each(obs)

    seen, dummy = [], np.zeros(3 if many else 1, bool)
    env.action_space.seed(0)
    before = each(env.reset(seed=0)[0])
    for t in range(1, steps):
        obs, *results, info = env.step(action := env.action_space.sample())
        assert obs in env.observation_space
        after = each(obs)
        for i, (taken, (reward, ended, cut)) in enumerate(
            zip(each(action), each(results), strict=True)
        ):
            last = info["final_obs"][i] if "final_obs" in info and cut else after[i]
            if not dummy[i]:
                seen.append((before[i], taken, reward, None if ended else last))
        done, before = np.atleast_1d(results[1] | results[2]), after
        dummy = done & (mode == AutoresetMode.NEXT_STEP)
        where = done & (mode == AutoresetMode.DISABLED) | (t % 13 == 0) & (
            np.arange(len(done)) != 1
        )
        if where.any():
            before = reset(where)
    reset(np.ones_like(dummy))
    env.close()
    return seen


def stored(memory):
    """The same list, with each entry flat, from a memory."""
    batch = jax.device_get(memory.get(memory.index_of(np.arange(memory.capacity))))
    rows = (jax.tree.map(lambda x, i=i: x[i], batch.data) for i in np.flatnonzero(batch.valid))
    return sorted(flat(t.obs, t.action, t.reward, t.next_obs if t.discount else None) for t in rows)


def case(name, make, *marks, **options):
    return pytest.param(make, options, id=name, marks=marks)


SLOW, PORTABLE = pytest.mark.slow, pytest.mark.portable
NEXT, SAME, MANUAL = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP, AutoresetMode.DISABLED
ASYNC = gym.vector.AsyncVectorEnv


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        case("single", lambda: single("CartPole-v1"), PORTABLE),
        case("box", lambda: single("Pendulum-v1"), SLOW),
        case("tuple", lambda: single("Blackjack-v1"), SLOW),
        case("discrete", lambda: single("FrozenLake-v1"), SLOW, frame_stack=2),
        case("autoreset", lambda: gym.wrappers.Autoreset(single("CartPole-v1")), SLOW),
        *(case(f"sync-{x.name}", lambda x=x: vector("CartPole-v1", x)) for x in AutoresetMode),
        *(
            case(f"async-{x.name}", lambda x=x: vector("CartPole-v1", x, ASYNC))
            for x in AutoresetMode
        ),
        case("reused-arrays", lambda: vector("CartPole-v1", SAME, copy=False)),
        case("nested", lambda: vector("random", SAME), PORTABLE, store="host"),
        case("stacks", lambda: single("random"), frame_stack={"pixels": 3, "state": 2}),
        case("next-stacks", lambda: vector("random", NEXT), SLOW, frame_stack=3, store="host"),
        case(
            "manual-stacks", lambda: vector("random", MANUAL), SLOW, frame_stack=2, padding="repeat"
        ),
    ],
)
@pytest.mark.first_is_quick
def test_it_stores_what_the_agent_saw(make, options):
    env, memory = jr.gymnasium.record(make(), 450, **options)
    seen = sorted(flat(*x) for x in play(env))
    assert len(seen) > 60
    assert stored(memory) == seen


def test_same_step_stacks_are_those_acted_on():
    env, memory = jr.gymnasium.record(vector("CartPole-v1", SAME), 450, frame_stack=3)
    seen = sorted(flat(*x[:3]) for x in play(env))
    assert [x[: len(seen[0])] for x in stored(memory)] == seen


def test_each_vector_keeps_its_own_mode():
    first, _ = vector("CartPole-v1", SAME), vector("CartPole-v1", NEXT)
    env, memory = jr.gymnasium.record(first, 450)
    assert sorted(flat(*x) for x in play(env)) == stored(memory)


@pytest.mark.parametrize("reset_first", [False, True])
def test_a_resumed_run_starts_a_new_episode(tmp_path, reset_first):
    env, memory = jr.gymnasium.record(single("CartPole-v1"), 450)
    seen = [env.reset(seed=0)[0], *(env.step(0)[0] for _ in range(3))]
    memory.save(tmp_path)
    env, memory = jr.gymnasium.record(single("CartPole-v1"), 450)
    start = env.reset(seed=1)[0] if reset_first else None
    memory.load(tmp_path, continue_episodes=True)
    start = start if reset_first else env.reset(seed=1)[0]
    pairs = [seen[:2], seen[1:3], (start, env.step(0)[0])]
    env.reset()
    assert stored(memory) == sorted(flat(obs, 0, 1, next_obs) for obs, next_obs in pairs)


def test_mistakes_cost_no_step():
    env, memory = jr.gymnasium.record(single("CartPole-v1"), 450)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset(seed=0)
    for action in (0.5, [0, 1]):
        with pytest.raises(ValueError, match="action"):
            env.step(action)
    while not any(env.step(np.int8(0))[2:4]):
        pass
    with pytest.raises(gym.error.ResetNeeded, match="has ended"):
        env.step(0)
    assert len(memory) == memory.added > 5


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(5),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.Graph(spaces.Discrete(2), None),
        spaces.OneOf([spaces.Discrete(2)]),
    ],
    ids=lambda space: type(space).__name__,
)
def test_other_spaces_are_refused_by_name(space):
    with pytest.raises(TypeError, match=rf"obs\.mission has a {type(space).__name__} space"):
        jr.gymnasium.record(Random(spaces.Dict(mission=space)), 10)


def test_a_mode_that_is_not_the_environments_is_refused():
    with pytest.raises(ValueError, match="mode is 'same_step'"):
        jr.gymnasium.record(vector("CartPole-v1", SAME), 450, autoreset="next_step")


def test_gymnasium_is_optional():
    code = (
        "import sys; sys.modules['gymnasium'] = None; import jaxreplay; jaxreplay.gymnasium.record"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_old_gymnasium_is_told_which_is_needed(monkeypatch):
    monkeypatch.setattr(gym, "__version__", "0.29.1")
    with pytest.raises(ImportError, match=r"needs Gymnasium 1\.0 or later, but this is 0\.29\.1"):
        jr.gymnasium.record(single("CartPole-v1"), 10)


@pytest.mark.parametrize("option", ["length", "num_envs"])
def test_an_unknown_option_is_records_own_error(option):
    with pytest.raises(TypeError, match=f"record has no option '{option}'"):
        jr.gymnasium.record(single("CartPole-v1"), 10, **{option: 4})


class Counter(gym.Env):
    """Every true transition is from n to n + 1. Episodes start at 100, 200 and so on."""

    observation_space, action_space = spaces.Box(0, 1e7, (1,)), spaces.Discrete(2)

    def __init__(self, length=5, reuses=False):
        self.length, self.reuses, self.episodes, self.obs = length, reuses, 0, np.zeros(1, "f4")

    def show(self, n):
        self.obs = self.obs if self.reuses else self.obs.copy()
        self.n = self.obs[0] = n
        return self.obs

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        return self.show(100 * self.episodes), {}

    def step(self, action):
        obs = self.show(self.n + 1)
        if action == 1:
            raise OSError("after it has advanced")
        return obs, 1.0, False, self.n % 100 == self.length, {}


def moves(memory):
    """`(obs, next_obs)` of every transition. Of stacks, the newest frames."""
    batch = jax.device_get(memory.get(memory.index_of(np.arange(memory.capacity))))
    t = jax.tree.map(lambda x: x[batch.valid], batch.data)
    return [
        (int(a.ravel()[-1]), int(b.ravel()[-1])) for a, b in zip(t.obs, t.next_obs, strict=True)
    ]


def test_a_step_that_raises_needs_a_reset_and_loses_no_earlier_one():
    env, memory = jr.gymnasium.record(Counter(), 450)
    env.reset()
    env.step(0)
    with pytest.raises(OSError):
        env.step(1)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    env.step(0)
    env.reset()
    assert moves(memory) == [(100, 101), (200, 201)]


@pytest.mark.parametrize("mode", [None, NEXT, SAME])
@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.first_is_quick
def test_an_interrupt_at_any_line_invents_nothing_and_loses_nothing(call, mode):
    inner = gym.vector.SyncVectorEnv([Counter], autoreset_mode=mode) if mode else Counter()
    env, memory = jr.gymnasium.record(inner, 4000, frame_stack=2)
    action, returned = np.zeros(1, int) if mode else 0, []
    for line in itertools.count(1):
        start = int(env.reset()[0].max())
        env.step(action)
        returned.append((start, start + 1))
        with signal_at_line(line, signal.default_int_handler) as outcome:
            env.step(action) if call == "step" else env.reset()
        if not outcome.was_sent:
            break
        with contextlib.suppress(gym.error.ResetNeeded):
            env.step(action)
    env.reset()
    found = moves(memory)
    assert line > 30 and set(returned) <= set(found)
    assert all(after == before + 1 for before, after in found)


def test_a_reset_mask_that_is_ignored_joins_no_episodes():
    env, memory = jr.gymnasium.record(gym.make_vec("CartPole-v1", 2), 450)
    seen = [env.reset(seed=0)[0].copy(), env.step(np.zeros(2, int))[0].copy()]
    seen.append(env.reset(options={"reset_mask": np.array([True, False])})[0].copy())
    seen.append(env.step(np.zeros(2, int))[0].copy())
    env.reset()
    wanted = [flat(seen[t][i], 0, 1, seen[t + 1][i]) for t in (0, 2) for i in range(2)]
    assert stored(memory) == sorted(wanted)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_that_resets_again_stores_no_dummy_step():
    env, memory = jr.gymnasium.record(ASYNC([lambda: Counter(1)], shared_memory=False), 450)
    for steps in 1, 2:
        env.reset()
        for _ in range(steps):
            env.step(np.zeros(1, int))
    env.reset()
    env.close()
    assert moves(memory)[0] == (100, 101) and len(moves(memory)) == 2
    assert all(after == before + 1 for before, after in moves(memory))


@pytest.mark.parametrize("reuses", [False, True])
def test_a_final_observation_that_was_overwritten_is_not_stored(reuses):
    inner = gym.vector.SyncVectorEnv([lambda: Counter(2, reuses)], autoreset_mode=SAME)
    env, memory = jr.gymnasium.record(inner, 450)
    env.reset()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(20):
            env.step(np.zeros(1, int))
    assert sum("refills one array" in str(x.message) for x in caught) == reuses
    starts = [100 * episode + t for episode in range(1, 11) for t in range(2 - reuses)]
    assert moves(memory) == [(x, x + 1) for x in starts]


def test_a_wrapper_that_changes_all_observations_at_a_partial_reset_is_no_gap():
    noise = itertools.count()
    inner = gym.vector.SyncVectorEnv([Counter] * 2, autoreset_mode=MANUAL)
    inner.reset = lambda reset=inner.reset, **options: (reset(**options)[0] + next(noise) / 4, {})
    env, memory = jr.gymnasium.record(inner, 450)
    for mask in [True, True], [True, False], [True, True]:
        env.reset(options={"reset_mask": np.array(mask)})
        env.step(np.zeros(2, int))
    assert moves(memory) == [(100, 101), (200, 201), (100, 101), (101, 102)]


def test_stacking_frames_does_not_use_the_device():
    env, _ = jr.gymnasium.record(Counter(), 450, frame_stack=3)
    with jax.transfer_guard("disallow_explicit"):
        env.reset()
        assert env.step(0)[0].tolist() == [[0, 100, 101]]
