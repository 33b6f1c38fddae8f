# %% [markdown]
# # Training from a Python loop
#
# Most environments are not written in JAX, and are stepped from Python. `record` wraps one from
# Gymnasium, and stores every step and reset in a `ReplayMemory`. That is a buffer which you change
# in place: it does the `jit`, the donation and the random keys for you.

# %%
import gymnasium as gym
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxreplay
from jaxreplay.gymnasium import record

env, memory = record(gym.make("CartPole-v1"), 10_000, n_step=3)
random_returns = []
for episode in range(100):
    env.reset(seed=episode)
    env.action_space.seed(episode)
    total, done = 0.0, False
    while not done:
        _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        total, done = total + reward, terminated or truncated
    random_returns.append(total)

batch = memory.sample(4)
print(f"{len(memory)} transitions, such as these 3-step rewards: {batch.data.reward}")

# %% [markdown]
# ## The learner
#
# This is double DQN. `update` is a pure function from a state and a batch to the next state, the
# errors that become priorities, and anything that you want to log.

# %%
from plain_mlp import PlainMLP  # noqa: E402

# %%
net = PlainMLP(2)
STEPS, EVERY, UPDATES = 20_000, 16, 8
optimizer = optax.adam(optax.linear_schedule(1e-3, 0.0, STEPS // EVERY * UPDATES))


def value(params: list, obs: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(net.apply(params, obs), action[:, None], 1)[:, 0]


def update(state: tuple, batch: jaxreplay.Batch) -> tuple[tuple, jax.Array, jax.Array]:
    (params, slow, opt_state), t = state, batch.data
    target = t.target(value(slow, t.next_obs, net.apply(params, t.next_obs).argmax(-1)))

    def loss(params: list) -> tuple[jax.Array, jax.Array]:
        error = target - value(params, t.obs, t.action)
        return jnp.mean(batch.weight * optax.l2_loss(error)), error

    (mean_loss, error), grads = jax.value_and_grad(loss, has_aux=True)(params)
    change, opt_state = optimizer.update(grads, opt_state)
    params = optax.apply_updates(params, change)
    return (params, optax.incremental_update(params, slow, 0.01), opt_state), error, mean_loss


@jax.jit
def greedy(params: list, obs: jax.Array) -> jax.Array:
    return net.apply(params, obs).argmax()


# %% [markdown]
# ## The loop
#
# Nothing here adds to the memory, or tells a fallen pole from a time limit: the wrapper does both.
# `memory.train` stores the steps that are waiting, then samples, learns and sets priorities
# 8 times.


# %%
def train(seed: int) -> tuple[list[int], list[float]]:
    """When each episode ended, and its return."""
    sampler = jaxreplay.Proportional(alpha=0.6)
    env, memory = record(gym.make("CartPole-v1"), STEPS, n_step=5, sampler=sampler, seed=seed)
    obs, _ = env.reset(seed=seed)
    params = net.init(jax.random.key(seed), obs)
    state = params, params, optimizer.init(params)

    rng, ends, returns, total = np.random.default_rng(seed), [], [], 0.0
    for step in range(1, STEPS + 1):
        explore = rng.random() < max(0.05, 1 - 5 * step / STEPS)
        action = rng.integers(2) if explore else int(greedy(state[0], obs))
        obs, reward, terminated, truncated, _ = env.step(action)
        total += reward
        if terminated or truncated:
            ends.append(step)
            returns.append(total)
            (obs, _), total = env.reset(), 0.0
        if step % EVERY == 0:
            state, _ = memory.train(update, state, 64, updates=UPDATES, beta=0.5)
    return ends, returns


_, ax = plt.subplots(figsize=(8, 3.5), layout="constrained")
for seed in range(3):
    ends, returns = train(seed)
    ax.plot(ends, returns, label=f"DQN, seed {seed}")
    print(f"seed {seed}: the last 5 episodes average {np.mean(returns[-5:]):.0f}")
ax.axhline(np.mean(random_returns), color="gray", linestyle="--", label="random policy")
ax.set(xlabel="environment steps", ylabel="return of each episode", title="CartPole, 3 seeds")
ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

# %% [markdown]
# These are the returns while exploring, and so short a run differs much from seed to seed.
#
# `record` takes vector environments too. For images that outgrow the device, pass `store="host"`.
