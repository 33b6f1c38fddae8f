"""The Blind Cliffwalk of Schaul et al. 2016, "Prioritized Experience Replay".

A chain has n states and two actions. The wrong action ends the episode with no reward, and the
last right one pays 1. Memory holds the transitions of all 2**n action sequences, so just one of
them is rewarded. How many Q-learning updates does each sampler need to find the true values?
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax import Array

import jaxreplay

MAX_UPDATES = 10_000_000


class Move(NamedTuple):
    state: Array
    action: Array
    reward: Array
    discount: Array


def memory_size(n: Any) -> Any:
    return 2 ** (n + 1) - 2


def all_moves(n: Array, longest: int) -> tuple[Move, Array]:
    """Rows for a chain of `longest` states, and which of them a chain of `n` states has."""
    # Each action is taken 2**k times in the state that lies k before the last.
    before_last = np.repeat(np.arange(longest), 2 ** np.arange(1, longest + 1))
    state, action = n - 1 - before_last, jnp.arange(memory_size(longest)) % 2
    right, last = action == state % 2, before_last == 0
    return Move(state, action, 1.0 * (right & last), (1 - 1 / n) * (right & ~last)), state >= 0


def true_values(n: Array, longest: int) -> Array:
    state, action = jnp.arange(longest)[:, None], jnp.arange(2)[None, :]
    return jnp.where(action == state % 2, (1 - 1 / n) ** (n - 1 - state), 0)


def updates_needed(key: Array, sampler: Any, n: Array, bias: Array, longest: int) -> Array:
    """Updates until the mean squared error is below 1e-3. With `bias` 0, Q is a plain table.

    The arrays are sized for `longest`, so that one compiled program serves every `n`.
    """
    order_key, table_key, offset_key, key = jax.random.split(key, 4)
    order = jax.random.permutation(order_key, memory_size(longest))
    moves, present = jax.tree.map(lambda x: x[order], all_moves(n, longest))
    buffer = jaxreplay.item_buffer(Move(0, 0, 0.0, 0.0), memory_size(longest), sampler=sampler)
    buffer = buffer.add(moves, mask=present)

    def converged(q: Array) -> Array:
        in_chain = jnp.arange(longest)[:, None] < n
        return jnp.mean((q - true_values(n, longest)) ** 2, where=in_chain) < 1e-3

    def update(carry: tuple, key: Array) -> tuple[tuple, Array]:
        buffer, q = carry
        batch = buffer.sample(key, 1)
        state, action, reward, discount = jax.tree.map(lambda x: x[0], batch.data)
        error = reward + discount * q[state + 1].max() - q[state, action]
        # A step on one-hot features and a bias moves one value, and then all of them.
        q = q.at[state, action].add(error / 4) + bias * error / 4
        return (buffer.update_priorities(batch.index, error[None]), q), converged(q)

    def several_updates(loop: tuple) -> tuple:
        # Under vmap, every turn of a while_loop copies its carry, so each turn does many updates.
        carry, count, _ = loop
        keys = jax.random.split(jax.random.fold_in(key, count), 256)
        carry, done = jax.lax.scan(update, carry, keys)
        return carry, count + jnp.where(done.any(), done.argmax() + 1, len(keys)), done.any()

    q = 0.1 * (jax.random.normal(table_key, (longest, 2)) + bias * jax.random.normal(offset_key))
    return jax.lax.while_loop(
        lambda loop: ~loop[2] & (loop[1] < MAX_UPDATES), several_updates, ((buffer, q), 0, False)
    )[1]


@functools.partial(jax.jit, static_argnums=4)
def for_each_seed(keys: Array, sampler: Any, n: Array, bias: Array, longest: int) -> Array:
    return jax.vmap(lambda key: updates_needed(key, sampler, n, bias, longest))(keys)


def experiment(longest: int, seeds: int, alpha: float, bias: bool) -> dict[str, np.ndarray]:
    """For each sampler, the updates needed: `[n - 2, seed]`, for n from 2 to `longest`."""
    samplers = {
        "uniform": jaxreplay.Uniform(),
        "proportional": jaxreplay.Proportional(alpha),
        "rank-based": jaxreplay.RankBased(alpha),
    }
    keys = jax.random.split(jax.random.key(0), seeds)
    lengths = range(2, longest + 1)
    return {
        name: np.stack([for_each_seed(keys, sampler, n, float(bias), longest) for n in lengths])
        for name, sampler in samplers.items()
    }


def report(results: dict[str, np.ndarray], title: str, ax: plt.Axes) -> None:
    """Plot the median and the range over seeds, and print them for the longest chain."""
    for name, updates in results.items():
        sizes = memory_size(np.arange(2, len(updates) + 2))
        median, low, high = np.median(updates, 1), updates.min(1), updates.max(1)
        ax.loglog(sizes, median, marker=".", label=name)
        ax.fill_between(sizes, low, high, alpha=0.2)
        print(
            f"{title}, {name}, {sizes[-1]:,} transitions: "
            f"median {median[-1]:,.0f} updates, range {low[-1]:,} to {high[-1]:,}"
        )
    ax.set(xlabel="transitions in memory", ylabel="updates to converge")
    ax.set_title(f"{title}: median and range of {updates.shape[1]} seeds")
    ax.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest", type=int, default=11, help="states in the longest chain")
    parser.add_argument("--seeds", type=int, default=11)
    parser.add_argument("--alpha", type=float, default=1.0)
    parser.add_argument("--out", default="blind_cliffwalk.png")
    args = parser.parse_args()

    _, axes = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
    for ax, (title, bias) in zip(axes, {"tabular": False, "linear": True}.items(), strict=True):
        report(experiment(args.longest, args.seeds, args.alpha, bias), title, ax)
    plt.savefig(args.out)
    print(f"plot: {args.out}")


if __name__ == "__main__":
    main()
