"""Whole Python loops: act, add one step, sample, call a small jitted learner, update priorities.

Every contender has the same actor and learner, and its buffer starts full.
"""

import itertools
from collections.abc import Callable
from typing import Any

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


def _loop(add: Add, learn: Callable[[list[Array]], list[Array]]) -> Contender:
    rng, rows = np.random.default_rng(0), itertools.cycle(range(_FILL))
    shapes = (OBS, HIDDEN), (HIDDEN, ACTIONS)
    params = [jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for shape in shapes]

    def step(_: int) -> Any:
        nonlocal params
        i = next(rows)
        add(_ROWS[i], int(_act(params, _ROWS[i])), 1.0, _ROWS[i + 1])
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
    (memory, add), (trained, add_to_trained) = _memory(sampler), _memory(sampler)

    def by_hand(params: list[Array]) -> list[Array]:
        batch = memory.sample(BATCH, beta=BETA)
        params, errors, _ = _step(params, batch)
        if not isinstance(sampler, jaxreplay.Uniform):
            memory.update_priorities(batch.index, errors)
        return params

    return {
        "train": _loop(
            add_to_trained, lambda params: trained.train(_step, params, BATCH, beta=BETA)[0]
        ),
        "sample": _loop(add, by_hand),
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


def atari() -> dict[str, Contender]:
    """Add four frames one by one, sample 32 stacks, learn and update, as DQN does."""
    learn = jax.jit(lambda obs, next_obs, w: w * (next_obs / 255 - obs / 255)[:, 0, 0].sum(-1) ** 2)
    memory = jaxreplay.ReplayMemory(images.atari_buffer, images.CAPACITY, store="host")
    for _ in range(images.CAPACITY // 1000):
        memory.add(images.frames(1000, 1))
    new = images.frames(images.STEPS_ADDED)
    steps = [jax.tree.map(lambda x, i=i: x[i], new) for i in range(images.STEPS_ADDED)]

    def ours(_: int) -> Any:
        for step in steps:
            memory.add(step)
        batch = memory.sample(images.BATCH, beta=BETA)
        errors = learn(batch.data.obs, batch.data.next_obs, batch.weight)
        memory.update_priorities(batch.index, errors)
        return errors

    field = {"ours": looped(ours, 10)}
    if HAS_CPPRB:
        buffer, rollout = images.full_cpprb_atari()
        stacks = [{k: x[i] for k, x in rollout.items()} for i in range(images.STEPS_ADDED)]

        def theirs(_: int) -> None:
            for step in stacks:
                buffer.add(**step)
            batch = buffer.sample(images.BATCH, beta=BETA)
            errors = learn(batch["obs"], batch["next_obs"], batch["weights"])
            buffer.update_priorities(batch["indexes"], np.array(errors))

        field["cpprb"] = looped(theirs, 10)
    return field
