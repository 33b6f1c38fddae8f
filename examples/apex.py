"""Ape-X on CartPole: several actors feed one learner of prioritized double DQN.

From Horgan et al. 2018, "Distributed Prioritized Experience Replay". Each actor has its own rate of
exploration, and gives each step its first priority. Here that is the one-step error, while the
learner's returns have five steps.
"""

import argparse
import functools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxreplay

ENVS, BATCH_SIZE, GAMMA, GOAL = 4, 128, 0.99, 475
OPTIMIZER = optax.adam(1e-3)
Params = list[tuple[Array, Array]]


class Learner(NamedTuple):
    params: Params
    targets: Params
    opt_state: optax.OptState


def initial(seed: int) -> Learner:
    keys, shapes = jax.random.split(jax.random.key(seed), 3), [(4, 64), (64, 64), (64, 2)]
    weights = map(jax.nn.initializers.he_uniform(), keys, shapes)
    params = [(x, jnp.zeros(x.shape[1])) for x in weights]
    return Learner(params, params, OPTIMIZER.init(params))


@jax.jit
def q_values(params: Params, x: Array) -> Array:
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def act(actor: Any, count: int, seed: int, crash_at: int) -> Iterator[Any]:
    epsilon = 0.4 ** (1 + 4 * actor.number / max(count - 1, 1))
    rng = np.random.default_rng([seed, actor.number, actor.restarts])
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", ENVS))
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    values = np.asarray(q_values(actor.weights["params"], obs))
    while True:
        action = np.where(rng.random(ENVS) < epsilon, rng.integers(2, size=ENVS), values.argmax(1))
        next_obs, reward, terminated, truncated, info = envs.step(action)
        next_values = np.asarray(q_values(actor.weights["params"], next_obs))
        errors = reward + GAMMA * ~terminated * next_values.max(1) - values[range(ENVS), action]
        yield actor.prioritized(jaxreplay.Step(obs, action, reward, terminated, truncated), errors)
        obs, values = next_obs, next_values
        if "episode" in info:
            actor.log(info["episode"]["r"][info["_episode"]])
        if (actor.number, actor.restarts) == (0, 0) and 0 < crash_at <= actor.weights["update"]:
            os._exit(1)


def learn(learner: Learner, batch: jaxreplay.Batch) -> tuple[Learner, Array, None]:
    t, rows = batch.data, jnp.arange(BATCH_SIZE)
    best = q_values(learner.params, t.next_obs).argmax(1)
    target = t.target(q_values(learner.targets, t.next_obs)[rows, best])

    def loss(params: Params) -> tuple[Array, Array]:
        errors = target - q_values(params, t.obs)[rows, t.action]
        return jnp.mean(batch.weight * optax.huber_loss(errors)), errors

    grads, errors = jax.grad(loss, has_aux=True)(learner.params)
    change, opt_state = OPTIMIZER.update(grads, learner.opt_state)
    params = optax.apply_updates(learner.params, change)
    targets = optax.incremental_update(params, learner.targets, 0.02)
    return Learner(params, targets, opt_state), errors, None


def score(params: Params, episodes: int = 32) -> float:
    """The mean return without exploration."""
    envs = gym.make_vec("CartPole-v1", episodes)
    (obs, _), total, running = envs.reset(seed=0), 0.0, np.ones(episodes, bool)
    while running.any():
        obs, reward, terminated, truncated, _ = envs.step(
            np.asarray(q_values(params, obs)).argmax(1)
        )
        total += (reward * running).mean()
        running &= ~(terminated | truncated)
    return total


def start_ray(address: str | None) -> None:
    import ray

    if address is not None:
        ray.init(address)
    else:
        no_accelerators = {"num_gpus": 0, "resources": {"TPU": 0}}
        ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **no_accelerators)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["threads", "ray"], default="threads")
    parser.add_argument("--address", help="of a Ray cluster; by default Ray runs on this machine")
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--updates", type=int, default=100_000, help=f"at most, until {GOAL}")
    parser.add_argument(
        "--crash-at", type=int, default=0, help="under Ray, kill an actor at this update"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.crash_at and args.engine != "ray":
        parser.error("--crash-at needs --engine ray")
    if args.engine == "ray":
        start_ray(args.address)

    envs = gym.make_vec("CartPole-v1", args.actors * ENVS)  # only to describe the memory
    options = {"n_step": 5, "gamma": GAMMA, "sampler": jaxreplay.Proportional()}
    memory = jaxreplay.ReplayMemory(jaxreplay.gymnasium.make_buffer, envs, 100_000, **options)
    learner = initial(args.seed)
    with jaxreplay.Actors(
        memory,
        functools.partial(act, count=args.actors, seed=args.seed, crash_at=args.crash_at),
        args.actors,
        weights={"params": learner.params, "update": 0},
        engine=args.engine,
        chunk=16,
        min_size=2000,
        samples_per_step=16,
    ) as actors:
        for update in range(1, args.updates + 1):
            actors.wait(BATCH_SIZE)
            learner, _ = memory.train(learn, learner, BATCH_SIZE, beta=0.4)
            actors.publish({"params": learner.params, "update": update})
            if update % 1000 == 0:
                exploring = np.mean(np.concatenate(actors.logs() or [[np.nan]]))
                greedy, stats = score(learner.params), actors.stats()
                print(
                    f"update {update}, step {stats['steps']}, restarts {stats['restarts']}: "
                    f"actors {exploring:.0f}, return {greedy:.0f}",
                    flush=True,
                )
                if greedy >= GOAL and update > args.crash_at:
                    break


if __name__ == "__main__":
    main()
