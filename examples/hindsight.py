"""The bit flipping of Andrychowicz et al. 2017, "Hindsight Experience Replay", inside one `scan`.

The agent has n moves to turn one random string of n bits into another, and each move flips one bit.
It is told only whether the strings match, which by chance they almost never do. `hindsight` lets it
learn from its failures, as if it had wanted a string that it did reach.
"""

import argparse
import dataclasses
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from tqdm import trange

import jaxreplay

Obs = dict[str, Array]
GAMMA, EPSILON, ENVS, BATCH_SIZE = 0.98, 0.2, 16, 128
OPTIMIZER = optax.adam(1e-3)


def reached(achieved: Array, desired: Array) -> Array:
    return (achieved == desired).all(-1)


def reward(achieved: Array, desired: Array) -> Array:
    return jnp.where(reached(achieved, desired), 0.0, -1.0)


def reset(key: Array, games: int, bits: int) -> Obs:
    achieved, desired = jax.random.bernoulli(key, shape=(2, games, bits))
    return {"achieved_goal": achieved, "desired_goal": desired}


def flip(obs: Obs, action: Array) -> Obs:
    string = obs["achieved_goal"]
    return obs | {"achieved_goal": string ^ jax.nn.one_hot(action, string.shape[-1], dtype=bool)}


class Network(nn.Module):
    @nn.compact
    def __call__(self, obs: Obs) -> Array:
        x = 2.0 * jnp.concatenate([obs["achieved_goal"], obs["desired_goal"]], -1) - 1
        return nn.Dense(x.shape[-1] // 2)(nn.relu(nn.Dense(256)(x)))


q_values = Network().apply


class State(NamedTuple):
    buffer: jaxreplay.Buffer
    params: Any
    target: Any
    opt_state: optax.OptState
    obs: Obs
    moves: Array


@dataclasses.dataclass(frozen=True)
class Agent:
    """The settings of a DQN, and pure functions of its `State`."""

    bits: int
    relabelled: float  # the share of each batch that is given a goal in hindsight

    def init(self, key: Array) -> State:
        env_key, net_key = jax.random.split(key)
        obs = reset(env_key, ENVS, self.bits)
        one = jax.tree.map(lambda x: x[0], obs)
        buffer = jaxreplay.transition_buffer(
            jaxreplay.Step(one, 0, 0.0, terminated=False, truncated=False, final_obs=one),
            2**17,
            num_envs=ENVS,
            autoreset="same_step",
            gamma=GAMMA,
            keep_final_obs=True,  # so that the last string of a won game can be a goal
        )
        params = Network().init(net_key, obs)
        return State(buffer, params, params, OPTIMIZER.init(params), obs, jnp.zeros(ENVS, int))

    def act(self, state: State, key: Array) -> State:
        explore_key, action_key, reset_key = jax.random.split(key, 3)
        action = jnp.where(
            jax.random.bernoulli(explore_key, EPSILON, (ENVS,)),
            jax.random.randint(action_key, (ENVS,), 0, self.bits),
            q_values(state.params, state.obs).argmax(-1),
        )
        after, moves = flip(state.obs, action), state.moves + 1
        goals = after["achieved_goal"], after["desired_goal"]
        won, late = reached(*goals), moves == self.bits
        step = jaxreplay.Step(state.obs, action, reward(*goals), won, late, final_obs=after)

        done, fresh = won | late, reset(reset_key, ENVS, self.bits)
        obs = jax.tree.map(lambda new, old: jnp.where(done[:, None], new, old), fresh, after)
        return state._replace(buffer=state.buffer.add(step), obs=obs, moves=moves * ~done)

    def learn(self, state: State, key: Array) -> State:
        sample_key, goal_key = jax.random.split(key)
        batch = state.buffer.sample(sample_key, BATCH_SIZE)
        batch = jaxreplay.hindsight(
            state.buffer, batch, goal_key, reward, terminal_fn=reached, probability=self.relabelled
        )
        t = batch.data
        target = jnp.clip(t.target(q_values(state.target, t.next_obs).max(-1)), -1 / (1 - GAMMA), 0)

        def loss(params: Any) -> Array:
            value = jnp.take_along_axis(q_values(params, t.obs), t.action[:, None], 1)[:, 0]
            return jnp.mean(batch.weight * optax.l2_loss(value, target))

        change, opt_state = OPTIMIZER.update(jax.grad(loss)(state.params), state.opt_state)
        params = optax.apply_updates(state.params, change)
        slow = optax.incremental_update(params, state.target, 0.01)
        return state._replace(params=params, target=slow, opt_state=opt_state)

    def evaluate(self, params: Any, key: Array, games: int = 256) -> Array:
        """The share of new games that the greedy policy wins."""

        def move(obs: Obs, _: None) -> tuple[Obs, Array]:
            obs = flip(obs, q_values(params, obs).argmax(-1))
            return obs, reached(obs["achieved_goal"], obs["desired_goal"])

        return jax.lax.scan(move, reset(key, games, self.bits), length=self.bits)[1].any(0).mean()

    def run(self, key: Array, steps: int, chunks: int) -> Array:
        """The success rate after each of `chunks` parts of the training."""

        def step(state: State, key: Array) -> tuple[State, None]:
            act_key, learn_key = jax.random.split(key)
            return self.learn(self.act(state, act_key), learn_key), None

        def chunk(state: State, key: Array) -> tuple[State, Array]:
            train_key, eval_key = jax.random.split(key)
            state = jax.lax.scan(step, state, jax.random.split(train_key, steps // chunks))[0]
            return state, self.evaluate(state.params, eval_key)

        init_key, key = jax.random.split(key)
        return jax.lax.scan(chunk, self.init(init_key), jax.random.split(key, chunks))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=25)
    parser.add_argument("--steps", type=int, default=15_000, help="gradient steps")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--out", default="hindsight.png", help="where the learning curves go")
    args = parser.parse_args()

    chunks = 20
    env_steps = np.arange(1, chunks + 1) * (args.steps // chunks) * ENVS
    _, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for name, relabelled in {"with hindsight": 0.8, "without": 0.0}.items():
        run = jax.jit(Agent(args.bits, relabelled).run, static_argnums=(1, 2))
        keys = map(jax.random.key, trange(args.seeds, desc=name))
        success = np.stack([np.asarray(run(key, args.steps, chunks)) for key in keys])
        print(f"{name}: final success {', '.join(f'{x:.3f}' for x in success[:, -1])}")
        ax.plot(env_steps, success.mean(0), marker=".", label=f"DQN {name}")
        ax.fill_between(env_steps, success.min(0), success.max(0), alpha=0.2)
    ax.set(xlabel="environment steps", ylabel="share of games won", ylim=(-0.03, 1.03))
    ax.set_title(f"Flipping {args.bits} bits: mean and range of {args.seeds} seeds")
    ax.legend()
    plt.savefig(args.out)
    print(f"learning curves: {args.out}")


if __name__ == "__main__":
    main()
