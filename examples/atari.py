"""DQN on real Atari frames, in a Python loop that records them in a `ReplayMemory`.

The memory stores each 84x84 frame once, as uint8 on the host, and stacks four when it samples. The
actor gets the very same stacks from the environment. The default capacity takes 0.7 GB.
"""

import argparse
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ale_py.vector_env import AtariVectorEnv
from gymnasium.wrappers.vector import ClipReward, RecordEpisodeStatistics
from jax import Array
from tqdm import trange

import jaxreplay

NUM_ENVS, BATCH_SIZE = 4, 32
OPTIMIZER = optax.adam(1e-4, eps=1.5e-4)


class Network(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, frames: Array) -> Array:
        x = frames[:, 0] / 255
        for features, size, stride in (32, 8, 4), (64, 4, 2), (64, 3, 1):
            x = nn.relu(nn.Conv(features, (size, size), stride, padding="VALID")(x))
        x = nn.relu(nn.Dense(512)(x.reshape(len(x), -1)))
        return nn.Dense(self.num_actions)(x)


class Learner(NamedTuple):
    params: Any
    target: Any
    opt_state: optax.OptState


@functools.partial(jax.jit, static_argnums=0)
def act(net: Network, params: Any, frames: Array, key: Array, epsilon: Array) -> Array:
    explore_key, action_key = jax.random.split(key)
    return jnp.where(
        jax.random.bernoulli(explore_key, epsilon, (NUM_ENVS,)),
        jax.random.randint(action_key, (NUM_ENVS,), 0, net.num_actions),
        net.apply(params, frames).argmax(-1),
    )


def learn(net: Network, learner: Learner, batch: jaxreplay.Batch) -> tuple[Learner, Array, Array]:
    t, rows = batch.data, jnp.arange(BATCH_SIZE)
    best = net.apply(learner.params, t.next_obs).argmax(-1)
    target = t.target(net.apply(learner.target, t.next_obs)[rows, best])

    def loss(params: Any) -> tuple[Array, Array]:
        error = target - net.apply(params, t.obs)[rows, t.action]
        return jnp.mean(batch.weight * optax.huber_loss(error)), error

    (value, error), grads = jax.value_and_grad(loss, has_aux=True)(learner.params)
    change, opt_state = OPTIMIZER.update(grads, learner.opt_state)
    params = optax.apply_updates(learner.params, change)
    learner = Learner(params, optax.incremental_update(params, learner.target, 0.002), opt_state)
    return learner, error, value


def train(game: str, steps: int, warmup: int, capacity: int, seed: int) -> tuple[int, Any, float]:
    """Returns how many transitions are stored, the last episodes' scores and the last loss."""
    # Ask for single frames, [env, 1, 84, 84]: storing stacks would take four times the memory.
    ale = AtariVectorEnv(game, num_envs=NUM_ENVS, stack_num=1, reward_clipping=False)
    scored = RecordEpisodeStatistics(ale, buffer_length=20)
    options = {"n_step": 3, "frame_stack": 4, "sampler": jaxreplay.Proportional(alpha=0.5)}
    envs, memory = jaxreplay.gymnasium.record(
        ClipReward(scored, -1, 1), capacity, store="host", seed=seed, **options
    )
    obs, _ = envs.reset(seed=seed)
    key, net_key = jax.random.split(jax.random.key(seed))
    net = Network(int(envs.single_action_space.n))
    params = jax.jit(net.init)(net_key, obs)
    learner, loss = Learner(params, params, jax.jit(OPTIMIZER.init)(params)), [np.nan]

    for i in (bar := trange(steps, desc=game)):
        epsilon = np.interp(i, [warmup, warmup + steps / 10], [1.0, 0.01])
        action = act(net, learner.params, obs, jax.random.fold_in(key, i), epsilon)
        obs, *_, info = envs.step(np.asarray(action))
        if i >= warmup:
            step, beta = functools.partial(learn, net), 0.4 + 0.6 * i / steps
            learner, loss = memory.train(step, learner, BATCH_SIZE, beta=beta)
        if "episode" in info:
            bar.set_postfix(score=np.mean(scored.return_queue))
    envs.close()
    return len(memory), scored.return_queue, float(loss[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--steps", type=int, default=500_000, help="of each environment")
    parser.add_argument("--capacity", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="300 steps, to see that it runs")
    args = parser.parse_args()

    steps, warmup, capacity = (300, 297, 1000) if args.quick else (args.steps, 5000, args.capacity)
    size, scores, loss = train(args.game, steps, warmup, capacity, args.seed)
    print(f"{size} transitions stored, last loss {loss:.4f}")
    if scores:
        print(f"mean score of the last {len(scores)} episodes: {np.mean(scores):.1f}")


if __name__ == "__main__":
    main()
