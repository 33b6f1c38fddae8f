"""Whole Python loops: act, step an environment, store, sample, learn, and update priorities.

Ours store through `record`, and the peers by hand. Every contender has the same environment, actor
and learner, and its buffer starts full.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay
from benchmarks.common import images
from benchmarks.common.peers import ALPHA, BETA, HAS_CPPRB
from benchmarks.common.timing import Contender, looped

CAPACITY, BATCH, OBS, ACTIONS, HIDDEN, GAMMA = 2**20, 256, 16, 4, 64, 0.99
_FILL = 2**14
_SEEN = np.random.default_rng(0).standard_normal((_FILL + 1, OBS), np.float32)
_SEEN[-1] = _SEEN[0]  # One episode goes round and round, so its steps leave no gap.
_ROWS = list(_SEEN)

Add = Callable[[np.ndarray, Any, float, np.ndarray], Any]  # (obs, action, reward, next_obs)


class _Tape(gym.Env):
    """Plays `observations` round and round, at almost no cost. Its episodes have `length` steps."""

    def __init__(self, observations: np.ndarray, length: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, observations.shape[1:], observations.dtype)
        self.action_space = gym.spaces.Discrete(ACTIONS)
        self._observations, self._length, self._t = list(observations), length, 0

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return self._observations[self._t % len(self._observations)], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._t += 1
        return self.reset()[0], 1.0, self._t % self._length == 0, False, {}


def _stepper(env: gym.Env, add: Add | None) -> Callable[[Callable[..., Any]], None]:
    """A function that takes one step under a policy, and resets at an episode's end."""
    obs, _ = env.reset()

    def step(policy: Callable[..., Any]) -> None:
        nonlocal obs
        next_obs, reward, terminated, truncated, _ = env.step(action := policy(obs))
        if add:
            add(obs, action, reward, next_obs)
        obs = env.reset()[0] if terminated or truncated else next_obs

    return step


def _values(params: list[Array], obs: Array) -> Array:
    return jax.nn.relu(obs @ params[0]) @ params[1]


@jax.jit
def _act(params: list[Array], obs: Array) -> Array:
    return _values(params, obs).argmax()


@jax.jit
def _learn(params: list[Array], *batch: Array) -> tuple[list[Array], Array]:
    obs, action, reward, discount, next_obs, weight = batch
    target = reward.ravel() + discount.ravel() * _values(params, next_obs).max(-1)

    def loss(params: list[Array]) -> tuple[Array, Array]:
        error = target - _values(params, obs)[jnp.arange(BATCH), action.ravel()]
        return jnp.mean(weight * error**2), jnp.abs(error)

    grads, errors = jax.grad(loss, has_aux=True)(params)
    return [x - 1e-5 * grad for x, grad in zip(params, grads, strict=True)], errors


def _step(params: list[Array], batch: jaxreplay.Batch) -> tuple[list[Array], Array, None]:
    t = batch.data
    return *_learn(params, t.obs, t.action, t.reward, t.discount, t.next_obs, batch.weight), None


def _loop(into: Add | jaxreplay.ReplayMemory, learn: Callable[..., list[Array]]) -> Contender:
    rng, env = np.random.default_rng(0), _Tape(_SEEN, 1000)
    shapes = (OBS, HIDDEN), (HIDDEN, ACTIONS)
    params = [jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for shape in shapes]
    if isinstance(into, jaxreplay.ReplayMemory):
        step_env = _stepper(jaxreplay.gymnasium.record(env, memory=into)[0], None)
    else:
        step_env = _stepper(env, into)

    def step(_: int) -> Any:
        nonlocal params
        step_env(lambda obs: int(_act(params, obs)))
        params = learn(params)
        return params

    return looped(step)


def _adding(add: Add, finish: Callable[[], Any]) -> Contender:
    def run() -> None:
        for i in range(1024):
            add(_ROWS[i], 1, 1.0, _ROWS[(i + 1) % 1024])
        finish()

    return Contender(run, 1024)


def _memory(sampler: jaxreplay.Sampler) -> tuple[jaxreplay.ReplayMemory, Add]:
    """What `record` builds for a single environment."""
    example = jaxreplay.Step(_ROWS[0], 0, 0.0, False, False, _ROWS[0])
    options = {"num_envs": 1, "autoreset": "manual", "gamma": GAMMA, "sampler": sampler}
    memory = jaxreplay.ReplayMemory(jaxreplay.transition_buffer, example, CAPACITY, **options)
    no = np.zeros((_FILL, 1), bool)
    for _ in range(CAPACITY // _FILL):
        memory.add(jaxreplay.Step(_SEEN[:-1, None], no, ~no, no, no, _SEEN[1:, None]))

    def add(obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray) -> None:
        memory.add(jaxreplay.Step(obs, action, reward, False, False, next_obs))

    return memory, add


def _cpprb(prioritized: bool) -> tuple[Any, Add]:
    import cpprb

    fields = {"act": {"dtype": np.int32}, "rew": {}, "discount": {}}
    fields |= {name: {"shape": OBS} for name in ("obs", "next_obs")}
    buffer = cpprb.ReplayBuffer(CAPACITY, fields)
    if prioritized:
        buffer = cpprb.PrioritizedReplayBuffer(CAPACITY, fields, alpha=ALPHA)
    ones = np.ones(_FILL)
    for _ in range(CAPACITY // _FILL):
        buffer.add(
            obs=_SEEN[:-1], act=0 * ones, rew=ones, discount=ones * GAMMA, next_obs=_SEEN[1:]
        )

    def add(obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray) -> None:
        buffer.add(obs=obs, act=action, rew=reward, discount=GAMMA, next_obs=next_obs)

    return buffer, add


def _cpprb_loop(prioritized: bool) -> Contender:
    (buffer, add), ones = _cpprb(prioritized), jnp.ones(BATCH)

    def learn(params: list[Array]) -> list[Array]:
        batch = buffer.sample(BATCH, beta=BETA) if prioritized else buffer.sample(BATCH)
        data = (batch[name] for name in ("obs", "act", "rew", "discount", "next_obs"))
        params, errors = _learn(params, *data, batch.get("weights", ones))
        if prioritized:
            buffer.update_priorities(batch["indexes"], np.array(errors))
        return params

    return _loop(add, learn)


def _numpy_ring() -> Contender:
    obs, next_obs = (np.tile(x, (CAPACITY // _FILL, 1)) for x in (_SEEN[:-1], _SEEN[1:]))
    action, reward = np.full(CAPACITY, 0, np.int32), np.ones(CAPACITY, np.float32)
    columns, head = (obs, action, reward, reward * GAMMA, next_obs), 0
    rng, ones = np.random.default_rng(0), jnp.ones(BATCH)

    def add(obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray) -> None:
        nonlocal head
        for column, value in zip(columns, (obs, action, reward, GAMMA, next_obs), strict=True):
            column[head] = value
        head = (head + 1) % CAPACITY

    def learn(params: list[Array]) -> list[Array]:
        rows = rng.integers(CAPACITY, size=BATCH)
        return _learn(params, *(column[rows] for column in columns), ones)[0]

    return _loop(add, learn)


def _ours(sampler: jaxreplay.Sampler) -> dict[str, Contender]:
    (memory, _), (trained, _) = _memory(sampler), _memory(sampler)

    def by_hand(params: list[Array]) -> list[Array]:
        batch = memory.sample(BATCH, beta=BETA)
        params, errors, _ = _step(params, batch)
        if not isinstance(sampler, jaxreplay.Uniform):
            memory.update_priorities(batch.index, errors)
        return params

    return {
        "train": _loop(trained, lambda params: trained.train(_step, params, BATCH, beta=BETA)[0]),
        "sample": _loop(memory, by_hand),
    }


def prioritized() -> dict[str, Contender]:
    theirs = {"cpprb": _cpprb_loop(True)} if HAS_CPPRB else {}
    return _ours(jaxreplay.Proportional(ALPHA)) | theirs


def uniform() -> dict[str, Contender]:
    theirs = {"cpprb": _cpprb_loop(False)} if HAS_CPPRB else {}
    return _ours(jaxreplay.Uniform()) | theirs | {"a NumPy ring": _numpy_ring()}


def adds() -> dict[str, Contender]:
    """`len` waits until the device has made every add."""
    field = {}
    for name, sampler in (
        ("uniform", jaxreplay.Uniform()),
        ("prioritized", jaxreplay.Proportional()),
    ):
        memory, add = _memory(sampler)
        field[f"ours {name}"] = _adding(add, memory.__len__)
        if HAS_CPPRB:
            field[f"cpprb {name}"] = _adding(_cpprb(name == "prioritized")[1], lambda: None)
    return field


def cartpole() -> dict[str, Contender]:
    """One CartPole in a vector environment, and a uniform batch of 128 at every tenth step."""
    capacity, total = 10_000, jax.jit(lambda *columns: sum(x.sum() for x in columns))
    actions = list(np.random.default_rng(0).integers(2, size=(1000, 1)))

    def contender(envs: Any, add: Any, sample: Callable[[], Any]) -> Contender:
        obs, _ = envs.reset(seed=0)

        def step(i: int) -> Any:
            nonlocal obs
            next_obs, reward, terminated, _, _ = envs.step(actions[i])
            if add:
                add(obs, actions[i], reward, terminated, next_obs)
            obs = next_obs
            return total(*sample()) if i % 10 == 9 else None

        for _ in range(capacity // len(actions)):
            (loop := looped(step, len(actions))).run()
        return loop

    def make() -> Any:
        return gym.make_vec("CartPole-v1", 1, vectorization_mode="sync")

    def ours() -> tuple[Array, ...]:
        t = memory.sample(128).data
        return t.obs, t.action, t.reward, t.discount, t.next_obs

    def add(*values: np.ndarray) -> None:
        nonlocal head
        for column, value in zip(ring, values, strict=True):
            column[head] = value[0]
        head = (head + 1) % capacity

    def theirs() -> list[np.ndarray]:
        rows = rng.integers(capacity, size=128)
        return [column[rows] for column in ring]

    recorded, memory = jaxreplay.gymnasium.record(make(), capacity)
    ring = [np.zeros((capacity, *shape), np.float32) for shape in ((4,), (), (), (), (4,))]
    rng, head = np.random.default_rng(0), 0
    return {"ours": contender(recorded, None, ours), "a NumPy ring": contender(make(), add, theirs)}


def atari() -> dict[str, Contender]:
    """Four steps, and then 32 stacks and their update, as in DQN. cpprb has one-step returns."""
    learn = jax.jit(lambda obs, next_obs, w: w * (next_obs / 255 - obs / 255)[:, 0, 0].sum(-1) ** 2)
    frames, options = images.frames(1000).obs, {"n_step": images.N_STEP, "store": "host"}
    options |= {"frame_stack": images.STACK, "sampler": jaxreplay.Proportional(ALPHA)}
    recorded, memory = jaxreplay.gymnasium.record(_Tape(frames, 1000), images.CAPACITY, **options)
    no, later = np.zeros((1000, 1), bool), np.roll(frames, -1, 0)
    for _ in range(images.CAPACITY // 1000):
        memory.add(jaxreplay.Step(frames[:, None], no, no, no, no, later[:, None]))
    memory.end_episodes()

    def contender(env: gym.Env, add: Any, update: Callable[[], Any]) -> Contender:
        step_env = _stepper(env, add)

        def step(_: int) -> Any:
            for _ in range(images.STEPS_ADDED):
                step_env(lambda obs: 1)
            return update()

        return looped(step, 10)

    def ours() -> Array:
        batch = memory.sample(images.BATCH, beta=BETA)
        errors = learn(batch.data.obs, batch.data.next_obs, batch.weight)
        memory.update_priorities(batch.index, errors)
        return errors

    field = {"ours": contender(recorded, None, ours)}
    if HAS_CPPRB:
        buffer = images.full_cpprb_atari()

        def add(obs: np.ndarray, action: Any, reward: float, next_obs: np.ndarray) -> None:
            obs, next_obs = (np.moveaxis(x, 0, -1) for x in (obs, next_obs))  # as it compresses
            buffer.add(obs=obs, act=action, rew=reward, done=0, next_obs=next_obs)

        def theirs() -> None:
            batch = buffer.sample(images.BATCH, beta=BETA)
            errors = learn(batch["obs"], batch["next_obs"], batch["weights"])
            buffer.update_priorities(batch["indexes"], np.array(errors))

        stacked = gym.wrappers.FrameStackObservation(_Tape(frames, 1000), images.STACK)
        field["cpprb"] = contender(stacked, add, theirs)
    return field
