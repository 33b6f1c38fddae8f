"""Two actors that feed one learner, with chunks of 64 steps and 8 rows drawn for each step.

The learner draws prioritized batches of 256 and updates them. Neither side computes anything else.
Ray takes part only under `.ci/loopback`.
"""

import atexit
import functools
import importlib.util
import multiprocessing
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay
from benchmarks.common.peers import ALPHA, BETA, HAS_CPPRB
from benchmarks.common.timing import Contender, looped

ACTORS, CHUNK, BATCH, RATIO, CAPACITY, CHUNKS_IN_A_TURN = 2, 64, 256, 8, 2**15, 64
SMALL, FRAME = np.ones(22, np.float32), np.ones((84, 84), np.uint8)


def _memory(obs: np.ndarray, envs: int) -> jaxreplay.ReplayMemory:
    options = {"num_envs": envs, "autoreset": "next_step", "sampler": jaxreplay.Proportional(ALPHA)}
    example = jaxreplay.Step(obs, 0, 0.0, False, False)
    return jaxreplay.ReplayMemory(jaxreplay.transition_buffer, example, CAPACITY, **options)


def _act(obs: np.ndarray, actor: Any) -> Iterator[jaxreplay.Step]:
    while True:
        yield jaxreplay.Step(obs, 1, 1.0, False, False)


def _ours(obs: np.ndarray, engine: str) -> Contender:
    options = {"engine": engine, "chunk": CHUNK, "samples_per_step": RATIO, "min_size": CAPACITY}
    memory = _memory(obs, ACTORS)
    actors = jaxreplay.Actors(memory, functools.partial(_act, obs), ACTORS, **options)
    atexit.register(actors.close)

    def run() -> None:
        for _ in range(CHUNKS_IN_A_TURN * CHUNK * RATIO // BATCH):
            actors.wait(BATCH)
            batch = memory.sample(BATCH, beta=BETA)
            memory.update_priorities(batch.index, batch.data.reward)
        jax.block_until_ready(batch)

    return Contender(run, CHUNKS_IN_A_TURN * CHUNK)


def _cpprb_actor(shared: Any, fields: Any, obs: np.ndarray, asked: Any, sent: Any) -> None:
    """As cpprb's manual advises, it gathers steps in a buffer of its own."""
    import cpprb

    own = cpprb.ReplayBuffer(CHUNK, fields)
    while asked.acquire():
        for _ in range(CHUNK):
            own.add(obs=obs, act=1, rew=1.0, next_obs=obs, done=False)
        shared.add(**own.get_all_transitions())
        own.clear()
        sent.release()


def _cpprb(obs: np.ndarray) -> Contender:
    import cpprb

    context = multiprocessing.get_context("spawn")
    fields = {x: {"shape": obs.shape, "dtype": obs.dtype} for x in ("obs", "next_obs")}
    fields |= {"act": {"dtype": np.int32}, "rew": {}, "done": {}}
    shared = cpprb.MPPrioritizedReplayBuffer(CAPACITY, fields, alpha=ALPHA, ctx=context)
    asked, sent = context.Semaphore(2 * ACTORS), context.Semaphore(0)
    for _ in range(ACTORS):
        args = shared, fields, obs, asked, sent
        context.Process(target=_cpprb_actor, args=args, daemon=True).start()

    def run(chunks: int = CHUNKS_IN_A_TURN) -> None:
        for _ in range(chunks):
            sent.acquire(), asked.release()
            for _ in range(CHUNK * RATIO // BATCH):
                batch = shared.sample(BATCH, beta=BETA)
                shared.update_priorities(batch["indexes"], batch["rew"].ravel())

    run(CAPACITY // CHUNK)
    return Contender(run, CHUNKS_IN_A_TURN * CHUNK)


def _start_ray() -> bool:
    is_cut_off = [name for _, name in socket.if_nameindex()] == ["lo"]
    if not (
        is_cut_off and "RAY_USAGE_STATS_ENABLED" in os.environ and importlib.util.find_spec("ray")
    ):
        return False
    import ray

    if not ray.is_initialized():
        os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])  # Workers import `_act`.
        no_accelerators = {"num_gpus": 0, "resources": {"TPU": 0}}
        ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **no_accelerators)
    return True


def feeding(obs: np.ndarray) -> dict[str, Contender]:
    field = {x: _ours(obs, x) for x in ["threads", *["ray"] * _start_ray()]}
    return field | ({"cpprb": _cpprb(obs)} if HAS_CPPRB else {})


def one_of_many() -> dict[str, Contender]:
    """An add of 64 frames to one environment."""

    def contender(envs: int) -> Contender:
        memory, no = _memory(FRAME, envs), np.zeros((CHUNK, 1), bool)
        chunk = jaxreplay.Step(np.tile(FRAME, (CHUNK, 1, 1, 1)), no, no, no, no)
        chosen = None if envs == 1 else [3]

        def run() -> None:
            for _ in range(50):
                memory.add(chunk, envs=chosen)
            len(memory)

        return Contender(run, 50)

    return {"one of 64": contender(64), "the only one": contender(1)}


def publishing() -> dict[str, Contender]:
    """A learner whose network is 10 MB, with and without `publish` at every update."""

    def learn(params: list[jax.Array], batch: jaxreplay.Batch) -> Any:
        def loss(params: list[jax.Array]) -> jax.Array:
            hidden = jax.nn.relu(batch.data.obs @ params[0])
            return jnp.mean(jax.nn.relu(hidden @ params[1]) ** 2)

        grads = jax.grad(loss)(params)
        return [x - 1e-9 * grad for x, grad in zip(params, grads, strict=True)], None, None

    def act(actor: Any) -> Iterator[jaxreplay.Step]:
        while actor.weights:
            yield jaxreplay.Step(SMALL, 1, 1.0, False, False)

    def contender(engine: str, publishes: bool) -> Contender:
        memory, params = (
            _memory(SMALL, ACTORS),
            [jnp.full(x, 0.01) for x in ((22, 1570), (1570, 1570))],
        )
        actors = jaxreplay.Actors(
            memory, act, ACTORS, weights=params, engine=engine, samples_per_step=RATIO
        )
        atexit.register(actors.close)

        def step(_: int) -> Any:
            nonlocal params
            actors.wait(BATCH)
            params, _ = memory.train(learn, params, BATCH)
            if publishes:
                actors.publish(params)
            return params

        return looped(step, 16)

    return {
        f"{name} {engine}": contender(engine, name == "publishing")
        for engine in ["threads", *["ray"] * _start_ray()]
        for name in ("publishing", "silent")
    }
