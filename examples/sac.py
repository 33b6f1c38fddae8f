"""Soft actor-critic on Pendulum, in a plain Gymnasium loop. It saves on SIGTERM, and resumes.

From Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications". The lines about replay
are those that mention `memory`.
"""

import argparse
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from jax import Array

import jaxreplay

BATCH_SIZE, TORQUE, TARGET_ENTROPY = 256, 2.0, -1.0
OPTIMIZER = optax.adam(1e-3)


class Network(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(self.outputs)(x)


ACTOR, CRITIC = Network(2), Network(1)


class Learner(NamedTuple):
    params: dict[str, Any]  # of the actor, both critics and the temperature
    targets: Any  # the critics' slow copies
    opt_state: optax.OptState
    key: Array


@jax.jit
def initial(seed: int) -> Learner:
    key, actor_key, *critic_keys = jax.random.split(jax.random.PRNGKey(seed), 4)
    critics = [CRITIC.init(x, jnp.zeros(4)) for x in critic_keys]
    params = {"actor": ACTOR.init(actor_key, jnp.zeros(3)), "critics": critics}
    params["log_temperature"] = jnp.zeros(())
    return Learner(params, critics, OPTIMIZER.init(params), key)


@jax.jit
def policy(actor: Any, obs: Array, noise: Array) -> tuple[Array, Array]:
    """The action for this standard normal `noise`, and its log density."""
    mean, log_std = jnp.split(ACTOR.apply(actor, obs), 2, -1)
    log_std = jnp.clip(log_std, -5, 2)
    squashed = jnp.tanh(mean + jnp.exp(log_std) * noise)
    log_density = jax.scipy.stats.norm.logpdf(noise) - log_std - jnp.log(1 - squashed**2 + 1e-6)
    return TORQUE * squashed, log_density.sum(-1)


def values(critics: Any, obs: Array, action: Array) -> Array:
    return jnp.stack([CRITIC.apply(x, jnp.concatenate([obs, action], -1))[:, 0] for x in critics])


def learn(learner: Learner, batch: jaxreplay.Batch) -> tuple[Learner, None, None]:
    t, fixed = batch.data, learner.params
    key, noise_key = jax.random.split(learner.key)
    noise, next_noise = jax.random.normal(noise_key, (2, *t.action.shape))
    temperature = jnp.exp(fixed["log_temperature"])
    action, log_density = policy(fixed["actor"], t.next_obs, next_noise)
    soft_value = values(learner.targets, t.next_obs, action).min(0) - temperature * log_density

    def loss(params: dict[str, Any]) -> Array:
        critics = (values(params["critics"], t.obs, t.action) - t.target(soft_value)) ** 2
        action, log_density = policy(params["actor"], t.obs, noise)
        actor = temperature * log_density - values(fixed["critics"], t.obs, action).min(0)
        surplus = jax.lax.stop_gradient(-log_density - TARGET_ENTROPY)
        return jnp.mean(critics.sum(0) + actor + params["log_temperature"] * surplus)

    change, opt_state = OPTIMIZER.update(jax.grad(loss)(fixed), learner.opt_state)
    params = optax.apply_updates(fixed, change)
    targets = optax.incremental_update(params["critics"], learner.targets, 0.005)
    return Learner(params, targets, opt_state, key), None, None


def score(actor: Any, episodes: int) -> float:
    """The mean return without exploration, from the same starts each time."""
    envs = gym.make_vec("Pendulum-v1", episodes)
    (obs, _), total = envs.reset(seed=1000), 0.0
    for _ in range(200):
        obs, reward, *_ = envs.step(np.asarray(policy(actor, obs, np.zeros((episodes, 1)))[0]))
        total += reward.mean()
    return total


def save(folder: Path, memory: jaxreplay.ReplayMemory, learner: Learner, step: int) -> None:
    """Each is replaced at once. A kill between them only leaves more steps to replay."""
    memory.save(folder / "replay")
    (folder / "draft").write_bytes(serialization.to_bytes((learner, step)))
    (folder / "draft").replace(folder / "learner.msgpack")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="in all, over every run")
    parser.add_argument("--warmup", type=int, default=1000)
    parser.add_argument("--every", type=int, default=2000, help="steps between checkpoints")
    parser.add_argument("--folder", type=Path, default=Path("checkpoints/sac"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    env, memory = jaxreplay.gymnasium.record(gym.make("Pendulum-v1"), 100_000, seed=args.seed)
    learner, start, file = initial(args.seed), 0, args.folder / "learner.msgpack"
    if file.exists():
        learner, start = serialization.from_bytes((learner, start), file.read_bytes())
        memory.load(args.folder / "replay")
        print(f"resumed at step {start}, with {len(memory)} transitions")

    def on_preemption(*_: Any) -> None:
        save(args.folder, memory, learner, step)
        sys.exit(f"preempted, and saved at step {step}")

    step, rng = start, np.random.default_rng([args.seed, start])
    signal.signal(signal.SIGTERM, on_preemption)  # which is how a cluster stops a job
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    for step in range(start + 1, args.steps + 1):
        action, _ = policy(learner.params["actor"], obs, rng.standard_normal(1, np.float32))
        obs, _, terminated, truncated, _ = env.step(np.asarray(action))
        if terminated or truncated:
            obs, _ = env.reset()
        if step > args.warmup:
            learner, _ = memory.train(learn, learner, BATCH_SIZE)
        if step % args.every == 0:
            save(args.folder, memory, learner, step)
            print(f"step {step}: return {score(learner.params['actor'], 50):.0f}", flush=True)


if __name__ == "__main__":
    main()
