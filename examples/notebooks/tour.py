# %% [markdown]
# # A tour of jaxreplay
#
# A buffer is an immutable pytree. Its methods return new buffers, so they work under `jit`, `scan`
# and `vmap`.
#
# ## Add, sample, update
#
# A buffer takes its structure, shapes and dtypes from a template, which is one item.

# %%
import functools
import time

import gymnasium as gym
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxreplay

key = jax.random.key(0)
template = {"obs": jnp.zeros(3), "reward": 0.0}
buffer = jaxreplay.item_buffer(template, capacity=1000, sampler=jaxreplay.Proportional(alpha=0.6))
buffer = buffer.add({"obs": jnp.ones((8, 3)), "reward": jnp.arange(8.0)})  # keep the result
print(f"{buffer.size} of {buffer.capacity} items, on {jax.devices()[0]}")

# %% [markdown]
# A batch has the data, the importance weights to multiply the loss by, and an index. Hand the index
# back with the errors, and the examples with large errors are drawn more often.

# %%
batch = buffer.sample(key, 4, beta=0.4)
print("rewards:", batch.data["reward"], "weights:", batch.weight)

errors = batch.data["reward"] - 2.5
buffer = buffer.update_priorities(batch.index, errors)
print("priorities:", buffer.priorities(batch.index))
print("the first in line:", buffer.top(1).data["reward"])

# %% [markdown]
# ## What each sampler draws
#
# Here item `i` has priority `i + 1`, except for one outlier. Proportional sampling follows the size
# of a priority, so the outlier takes over. Rank-based sampling sees only the order.

# %%
items = jnp.arange(30)
priorities = (items + 1.0).at[10].set(1000.0)
samplers = {
    "Uniform()": jaxreplay.Uniform(),
    "Proportional(0.7)": jaxreplay.Proportional(0.7),
    "RankBased(0.7)": jaxreplay.RankBased(0.7),
}
buffers = {
    name: jaxreplay.item_buffer(0, len(items), sampler=sampler).add(items, priority=priorities)
    for name, sampler in samplers.items()
}

_, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
for ax, (name, filled) in zip(axes, buffers.items(), strict=True):
    batch = filled.sample(key, 20_000)
    drawn, first, counts = np.unique(batch.data, return_index=True, return_counts=True)
    ax.bar(drawn, counts / counts.sum(), label="share of the draws")
    ax.plot(drawn, np.asarray(batch.probability)[first], "k.", label="batch.probability")
    ax.set(title=name, xlabel="item")
axes[0].legend()
plt.show()

# %% [markdown]
# ## The bias that weights remove
#
# A mean over a prioritized batch leans towards the items of high priority. The weights are
# `(size * probability) ** -beta`: at `beta=1` they undo the bias in full, and the price is more
# variance. Below, many batches estimate the mean of the stored items, whose priorities grow with
# their values.

# %%
values = jax.random.uniform(jax.random.key(1), (1000,))
skewed = jaxreplay.item_buffer(0.0, len(values), sampler=jaxreplay.Proportional(1.0))
skewed = skewed.add(values, priority=values + 0.1)


def estimate(key: jax.Array, beta: float) -> jax.Array:
    batch = skewed.sample(key, 256, beta=beta, normalize=None)
    return jnp.average(batch.data, weights=batch.weight)


_, ax = plt.subplots(figsize=(7, 3), layout="constrained")
for beta in 0.0, 0.5, 1.0:
    estimates = jax.vmap(estimate, (0, None))(jax.random.split(key, 2000), beta)
    ax.hist(estimates, bins=np.linspace(0.4, 0.7, 90), alpha=0.7, label=f"beta = {beta}")
ax.axvline(values.mean(), color="black", linestyle="--", label="true mean")
ax.set(xlabel="weighted mean of a batch of 256", ylabel="batches")
ax.legend()
plt.show()

# %% [markdown]
# ## A real environment
#
# A `transition_buffer` takes what `env.step` returned, as a `Step`, and works out n-step returns.
# Here CartPole is played at random, with a time limit of 20 steps. `autoreset` says how the
# environment starts its next episode, and `extras` carries anything that you want back.

# %%
envs = gym.make_vec("CartPole-v1", num_envs=1, vectorization_mode="sync", max_episode_steps=20)
obs, _ = envs.reset(seed=1)
envs.action_space.seed(1)

template = jaxreplay.Step(obs[0], action=0, reward=0.0, terminated=False, truncated=False, extras=0)
replay = jaxreplay.transition_buffer(
    template, 100, num_envs=1, autoreset=envs.metadata["autoreset_mode"], n_step=5, gamma=0.9
)
ends = {}
for t in range(75):
    action = envs.action_space.sample()
    next_obs, reward, terminated, truncated, _ = envs.step(action)
    replay = replay.add(jaxreplay.Step(obs, action, reward, terminated, truncated, extras=[t]))
    obs = next_obs
    if terminated[0] or truncated[0]:
        ends[t] = "terminated" if terminated[0] else "truncated"
print(f"{replay.added} steps gave {replay.size} transitions; the episodes ended at {ends}")

# %% [markdown]
# ## What episode ends do
#
# The target is always `reward + discount * value(next_obs)`, which `batch.data.target` computes.
# Near either kind of end, fewer rewards are left to sum. If the pole fell, nothing follows, and the
# discount is 0. If time ran out, the last observation still has a value, and the discount rises as
# that comes closer. The gap after each end is Gymnasium's dummy step, which is never drawn.

# %%
everything = replay.top(int(replay.size)).data
_, axes = plt.subplots(3, 1, figsize=(9, 5), sharex=True, layout="constrained")
axes[0].plot(everything.extras, np.degrees(everything.obs[:, 2]), ".")
axes[1].bar(everything.extras, everything.reward)
axes[2].bar(everything.extras, everything.discount)
for ax, label in zip(axes, ["pole angle, degrees", "5-step reward", "discount"], strict=True):
    ax.set_ylabel(label)
    for t, kind in ends.items():
        ax.axvline(t + 1, color="C3" if kind == "terminated" else "C2", linestyle="--")
for t, kind in ends.items():
    axes[0].text(t + 1, 1.05, kind, ha="center", transform=axes[0].get_xaxis_transform())
axes[2].set_xlabel("the step at which the transition starts")
plt.show()

# %% [markdown]
# ## The steps around a transition
#
# `around` gives the single steps from a transition's first on, such as a chunk of actions to go
# with its 5-step return. `in_episode` marks where the episode ends within the chunk.

# %%
near_the_end = replay.index_of(min(ends) - jnp.array([4, 2, 0]))
chunks = replay.around(near_the_end, 5)
print("steps:", chunks.data.extras, "in_episode:", chunks.in_episode.astype(int), sep="\n")

# %% [markdown]
# ## Several samplers at once
#
# A `Blend` gives each of its samplers a share of every batch, over the same data. Here a quarter
# is drawn among the 20 newest items. Each reported probability counts all the ways to be drawn.

# %%
blend = jaxreplay.Blend([(0.75, jaxreplay.Proportional(0.6)), (0.25, jaxreplay.Recent(20))])
blended = jaxreplay.item_buffer(0, len(items), sampler=blend).add(items, priority=priorities)
plt.figure(figsize=(9, 2.5), layout="constrained")
plt.plot(blended.peek(len(items)).probability, ".")
plt.gca().set(xlabel="item, from the oldest", ylabel="probability", yscale="log")
plt.show()

# %% [markdown]
# ## Look inside
#
# Here Q-learning crosses a frozen lake, from a memory that `record` fills. Printing a buffer or a
# memory shows its settings. `plot` shows how full it is, which ages and priorities the learner
# gets, and whether the episodes improve.

# %%
lake = gym.make("FrozenLake-v1", is_slippery=False)
lake, memory = jaxreplay.gymnasium.record(lake, 6000, gamma=0.9, sampler=jaxreplay.Proportional())
q, rng, (cell, _) = np.zeros((16, 4)), np.random.default_rng(0), lake.reset(seed=0)
for t in range(5000):
    explores = rng.random() < 1 - t / 5500
    cell, _, *ended, _ = lake.step(int(rng.integers(4) if explores else q[cell].argmax()))
    if any(ended):
        cell, _ = lake.reset()
    if t % 4 == 3:
        batch = jax.device_get(memory.sample(16))
        seen = batch.data
        errors = seen.reward + seen.discount * q[seen.next_obs].max(1) - q[seen.obs, seen.action]
        q[seen.obs, seen.action] += 0.1 * errors
        memory.update_priorities(batch.index, errors)

print(memory)
jaxreplay.plot(memory).set_dpi(80)
plt.show()

# %% [markdown]
# ## jit and donation
#
# Inside one jitted function or `scan`, a buffer is updated in place. When you call from Python,
# donate the buffer, or every add has to copy it. The donated buffer is gone afterwards, so always
# keep the result.

# %%
rows = jnp.ones((16, 32))
for name, add in {
    "copied": jax.jit(jaxreplay.add),
    "donated": jax.jit(jaxreplay.add, donate_argnums=0),
}.items():
    large = jax.block_until_ready(add(jaxreplay.item_buffer(rows[0], 2**19), rows))
    start = time.perf_counter()
    for _ in range(20):
        large = jax.block_until_ready(add(large, rows))
    print(f"{name}: {(time.perf_counter() - start) / 20 * 1e3:.3f} ms for each add")

# %% [markdown]
# ## vmap
#
# Build the buffer inside `vmap` to get one for each seed or setting. Alpha may be traced.


# %%
@functools.partial(jax.vmap, in_axes=(None, 0))
def share_of_outlier(key: jax.Array, alpha: jax.Array) -> jax.Array:
    buffer = jaxreplay.item_buffer(0, len(items), sampler=jaxreplay.Proportional(alpha))
    batch = buffer.add(items, priority=priorities).sample(key, 1000)
    return jnp.mean(batch.data == priorities.argmax())


alphas = jnp.linspace(0, 1, 5)
for alpha, share in zip(alphas, jax.jit(share_of_outlier)(key, alphas), strict=True):
    print(f"alpha {alpha:.2f}: the outlier is {share:.0%} of the batch")

# %% [markdown]
# Next, `python_loop.ipynb` trains an agent from an ordinary Gymnasium loop, and `dqn_sweep.ipynb`
# trains twelve in one compiled call.
