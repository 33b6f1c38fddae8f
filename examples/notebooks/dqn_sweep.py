# %% [markdown]
# # DQN with prioritized replay, and a sweep in one `vmap`
#
# Double DQN learns CartPole from 16 vmapped environments. The buffer shows in three places:
#
# - `init` makes a `transition_buffer` from a template `Step`.
# - `act` adds what `env.step` returned. The buffer works out the 5-step returns, and tells a fallen
#   pole from a time limit.
# - `learn` samples, weighs the loss, and hands the errors back as priorities.

# %%
from dqn import DQN

# %%
from plain_mlp import PlainMLP

# %% [markdown]
# ## The sweep
#
# A whole run is a pure function of a key and of alpha, the strength of prioritization, where 0 is
# uniform. So one `vmap` trains every agent at once, each with its own environments and buffer.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxreplay

ALPHAS, SEEDS, CHUNKS = (0.0, 0.5, 1.0), 4, 16
agent = DQN(network=PlainMLP, steps=12_000, capacity=2**16)


def learning_curve(seed: jax.Array, alpha: jax.Array) -> jax.Array:
    key, eval_key = jax.random.split(jax.random.key(seed))

    def chunk(state: tuple, eval_key: jax.Array) -> tuple[tuple, jax.Array]:
        state = agent.train(state, agent.steps // CHUNKS)
        return state, agent.evaluate(state.params, eval_key, episodes=10)

    state = agent.init(key, jaxreplay.Proportional(alpha))
    return jax.lax.scan(chunk, state, jax.random.split(eval_key, CHUNKS))[1]


seeds, alphas = jnp.meshgrid(jnp.arange(SEEDS), jnp.array(ALPHAS))
returns = jax.jit(jax.vmap(learning_curve))(seeds.ravel(), alphas.ravel())
returns = np.asarray(returns).reshape(len(ALPHAS), SEEDS, CHUNKS)
print(f"trained {seeds.size} agents on {jax.devices()[0]}")

# %% [markdown]
# Each line is a mean over seeds, and its band is their range. CartPole pays at every step and is
# easy under any alpha. For a task where the sampler decides, see `blind_cliffwalk.ipynb`.

# %%
env_steps = np.arange(1, CHUNKS + 1) * (agent.steps // CHUNKS) * agent.num_envs
_, ax = plt.subplots(figsize=(7, 4), layout="constrained")
for alpha, curves in zip(ALPHAS, returns, strict=True):
    ax.plot(env_steps, curves.mean(0), label=f"alpha = {alpha}" if alpha else "uniform")
    ax.fill_between(env_steps, curves.min(0), curves.max(0), alpha=0.15)
    print(f"alpha {alpha}: final returns {curves[:, -1].round()}")
ax.axhline(agent.baseline(jax.random.key(0)), color="gray", linestyle="--", label="random policy")
ax.set_title(f"CartPole: mean and range of {SEEDS} seeds")
ax.set(xlabel="environment steps", ylabel="mean evaluation return", ylim=(0, 520))
ax.legend()
plt.show()
