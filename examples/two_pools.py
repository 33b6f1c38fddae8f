"""Two-pool replay against one uniform pool, on the sparse reward of gymnax's DeepSea.

Every transition goes to an ordinary pool. An episode that ties the best score so far is also
copied whole into an elite pool, which a new best score empties first. A fixed share of each batch
comes from the elite pool. All of it happens in one jitted step, vmapped over seeds.
"""

import argparse
import functools
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

import jaxreplay

SIZE = 6  # an episode takes this many steps, and only one sequence of actions finds the treasure
EPSILON, BATCH_SIZE, LEARNING_RATE = 0.5, 10, 0.1
env, _ = gymnax.make("DeepSea-bsuite", size=SIZE)


class Move(NamedTuple):
    cell: Array
    action: Array
    reward: Array
    discount: Array
    next_cell: Array


def remember(
    memory: jaxreplay.Mixture, best: Array, episode: Move
) -> tuple[jaxreplay.Mixture, Array]:
    """The elite-episode recipe. For episodes of varying length, mask out the padding too."""
    score = episode.reward.sum()
    memory = memory.add(episode, pool="all")
    memory = memory.clear(pool="elite", where=score > best)
    memory = memory.add(episode, pool="elite", mask=score >= best)
    return memory, jnp.maximum(best, score)


def play(q: Array, key: Array, epsilon: float) -> Move:
    def step(carry: tuple, key: Array) -> tuple[tuple, Move]:
        obs, state = carry
        explore_key, action_key, env_key = jax.random.split(key, 3)
        explore = jax.random.bernoulli(explore_key, epsilon)
        cell = obs.argmax()
        action = jnp.where(explore, jax.random.randint(action_key, (), 0, 2), q[cell].argmax())
        obs, state, reward, terminated, _, _ = env.step(env_key, state, action)
        return (obs, state), Move(cell, action, reward, 0.99 * ~terminated, obs.argmax())

    reset_key, key = jax.random.split(key)
    return jax.lax.scan(step, env.reset(reset_key), jax.random.split(key, SIZE))[1]


def learn(q: Array, moves: Move) -> Array:
    target = moves.reward + moves.discount * q[moves.next_cell].max(-1)
    chosen = moves.cell, moves.action
    return q.at[chosen].add(LEARNING_RATE * (target - q[chosen]))


def train(key: Array, elite_share: Array, episodes: int) -> Array:
    """The greedy policy's score after each episode."""
    template = Move(0, 0, 0.0, 0.0, 0)
    pools = {
        "all": jaxreplay.item_buffer(template, 20_000),
        "elite": jaxreplay.item_buffer(template, 50 * SIZE),
    }
    memory = jaxreplay.mixture(pools, {"all": 1 - elite_share, "elite": elite_share})

    def step(carry: tuple, key: Array) -> tuple[tuple, Array]:
        q, memory, best = carry
        play_key, sample_key, eval_key = jax.random.split(key, 3)
        memory, best = remember(memory, best, play(q, play_key, EPSILON))
        q = learn(q, memory.sample(sample_key, BATCH_SIZE).data)
        return (q, memory, best), play(q, eval_key, 0.0).reward.sum()

    start = jnp.zeros((SIZE * SIZE, 2)), memory, -jnp.inf
    return jax.lax.scan(step, start, jax.random.split(key, episodes))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.4, help="of each batch, for the elite")
    parser.add_argument("--episodes", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=64)
    parser.add_argument("--out", default="two_pools.png")
    args = parser.parse_args()

    keys = jax.random.split(jax.random.key(0), args.seeds)
    train_all = jax.jit(jax.vmap(functools.partial(train, episodes=args.episodes), (0, None)))
    _, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    # With a share of 0, every row comes from the ordinary pool.
    for name, share in {"one uniform pool": 0.0, "two pools": args.share}.items():
        solved = np.asarray(train_all(keys, share)) > 0.5
        ax.plot(solved.mean(0), label=name)
        print(f"{name}: {solved[:, -1].sum()} of {args.seeds} seeds reach the treasure")
    ax.set(xlabel="episodes", ylabel="share of seeds that reach the treasure", ylim=(0, 1.02))
    ax.set_title(f"DeepSea of size {SIZE}, greedy policy, {args.seeds} seeds")
    ax.legend()
    plt.savefig(args.out)
    print(f"plot: {args.out}")


if __name__ == "__main__":
    main()
