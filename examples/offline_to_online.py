"""CartPole from a middling policy's Minari data set: half of each batch is offline, half fresh."""

import argparse
import dataclasses
import os
import tempfile
import warnings
from typing import Any

import gymnasium
import jax
import matplotlib.pyplot as plt
import minari
import numpy as np
from dqn import DQN, State
from tqdm import trange

import jaxreplay

DATASET = "cartpole/middling-v0"


def write_dataset(episodes: int) -> minari.MinariDataset:
    """Record a policy that pushes towards the pole's fall, but acts at random half of the time."""
    env, rng = minari.DataCollector(gymnasium.make("CartPole-v1")), np.random.default_rng(0)
    for episode in trange(episodes, desc="recording"):
        (obs, _), done = env.reset(seed=episode), False
        while not done:
            action = int(obs[2] + 0.5 * obs[3] > 0 if rng.random() < 0.45 else rng.integers(2))
            obs, _, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
    with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and a link
        env.create_dataset(DATASET, algorithm_name="a noisy rule")
    return minari.load_dataset(DATASET)


@dataclasses.dataclass(frozen=True)
class Mixing(DQN):
    """The agent of dqn.py. It adds to one pool of a mixture, and learns from all of them."""

    def act(self, state: State, key: jax.Array) -> State:
        memory: Any = state.buffer
        state = super().act(state._replace(buffer=memory.pools["online"]), key)
        return state._replace(buffer=memory.with_pool("online", state.buffer))


def run(agent: Mixing, offline: jaxreplay.Buffer, share: float, seeds: int) -> np.ndarray:
    """The mean return of each seed, after each twentieth of the training."""

    def train(key: jax.Array, offline: jaxreplay.Buffer) -> jax.Array:
        def chunk(state: State, key: jax.Array) -> tuple[State, jax.Array]:
            state = agent.train(state, agent.steps // 20)
            return state, agent.evaluate(state.params, key, episodes=20)

        key, eval_key = jax.random.split(key)
        state = agent.init(key, jaxreplay.Uniform())
        memory = jaxreplay.mixture(
            {"offline": offline, "online": state.buffer}, {"offline": share, "online": 1 - share}
        )
        return jax.lax.scan(chunk, state._replace(buffer=memory), jax.random.split(eval_key, 20))[1]

    train = jax.jit(train)
    bar = trange(seeds, desc=f"{share:.0%} offline")
    return np.stack([np.asarray(train(jax.random.key(seed), offline)) for seed in bar])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100, help="in the data set")
    parser.add_argument("--steps", type=int, default=4000, help="fresh steps, and gradient steps")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--out", default="offline_to_online.png", help="where the plot goes")
    args = parser.parse_args()

    agent = Mixing(steps=args.steps, num_envs=1, capacity=2 * args.steps)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder  # in place of ~/.minari
        dataset = write_dataset(args.episodes)
        offline = jaxreplay.from_dataset(dataset, n_step=agent.n_step)
    behaviour = dataset.total_steps / args.episodes  # CartPole pays 1 for each step
    print(f"{int(offline.size):,} offline transitions, with a mean return of {behaviour:.0f}")

    _, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    steps = np.arange(1, 21) * (args.steps // 20)
    # Even at share 0, a pool that holds data would fill the first batches.
    for name, pool, share in ("half offline", offline, 0.5), ("from scratch", offline.clear(), 0.0):
        returns = run(agent, pool, share, args.seeds)
        print(f"{name}: mean return {returns.mean():.0f} overall, {returns[:, -1].mean():.0f} last")
        ax.plot(steps, returns.mean(0), label=name)
        ax.fill_between(steps, *np.percentile(returns, [25, 75], axis=0), alpha=0.2)
    ax.axhline(behaviour, color="gray", linestyle="--", label="the data's policy")
    ax.set(xlabel="fresh environment steps", ylabel="evaluation return", ylim=(0, 520))
    ax.set_title(f"CartPole: mean and middle half of {args.seeds} seeds")
    ax.legend()
    plt.savefig(args.out)
    print(f"learning curves: {args.out}")


if __name__ == "__main__":
    main()
