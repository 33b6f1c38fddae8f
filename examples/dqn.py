"""Double DQN with prioritized n-step replay on gymnax's CartPole, all inside one `scan`."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import gymnax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from jax import Array
from tqdm import trange

import jaxreplay

SAMPLERS = {
    "uniform": jaxreplay.Uniform(),
    "proportional": jaxreplay.Proportional(alpha=0.6),
    "rank": jaxreplay.RankBased(alpha=0.7),
}


class MLP(nn.Module):
    num_actions: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(64)(x)))
        return nn.Dense(self.num_actions)(x)


class State(NamedTuple):
    buffer: jaxreplay.Buffer
    params: Any
    target: Any
    opt_state: optax.OptState
    obs: Array
    env_state: Any
    key: Array
    updates: Array


@dataclasses.dataclass(frozen=True)
class DQN:
    """The settings, and pure functions of a `State`: jit or vmap any of them."""

    env: Any = gymnax.make("CartPole-v1")[0]
    network: Callable[[int], nn.Module] = MLP
    make_buffer: Callable[..., jaxreplay.Buffer] = jaxreplay.transition_buffer
    steps: int = 30_000  # each steps every environment once, then learns from one batch
    num_envs: int = 16
    capacity: int = 2**17
    batch_size: int = 64
    n_step: int = 5
    learning_rate: float = 1e-3
    target_rate: float = 0.01

    def init(self, key: Array, sampler: Any) -> State:
        key, env_key, net_key = jax.random.split(key, 3)
        obs, env_state = jax.vmap(self.env.reset)(jax.random.split(env_key, self.num_envs))
        template = jaxreplay.Step(
            obs=obs[0], action=0, reward=0.0, terminated=False, truncated=False, final_obs=obs[0]
        )
        buffer = self.make_buffer(
            template,
            self.capacity,
            num_envs=self.num_envs,
            autoreset="same_step",
            n_step=self.n_step,
            gamma=0.99,
            sampler=sampler,
        )
        params = self.net.init(net_key, obs)
        target = jax.tree.map(jnp.copy, params)  # the same array cannot be donated twice
        opt_state = self.optimizer.init(params)
        return State(buffer, params, target, opt_state, obs, env_state, key, jnp.int32(0))

    def act(self, state: State, key: Array) -> State:
        explore_key, action_key, env_key = jax.random.split(key, 3)
        epsilon = optax.linear_schedule(1.0, 0.05, self.steps // 5)(state.updates)
        action = jnp.where(
            jax.random.bernoulli(explore_key, epsilon, (self.num_envs,)),
            jax.random.randint(action_key, (self.num_envs,), 0, self.env.num_actions),
            self.net.apply(state.params, state.obs).argmax(-1),
        )
        obs, env_state, reward, terminated, truncated, info = jax.vmap(self.env.step)(
            jax.random.split(env_key, self.num_envs), state.env_state, action
        )
        step = jaxreplay.Step(
            state.obs, action, reward, terminated, truncated, final_obs=info["final_observation"]
        )
        return state._replace(buffer=state.buffer.add(step), obs=obs, env_state=env_state)

    def learn(self, state: State, key: Array) -> State:
        beta = optax.linear_schedule(0.4, 1.0, self.steps)(state.updates)
        batch = state.buffer.sample(key, self.batch_size, beta=beta)
        t = batch.data

        def value(params: Any, obs: Array, action: Array) -> Array:
            return jnp.take_along_axis(self.net.apply(params, obs), action[:, None], 1)[:, 0]

        def loss(params: Any) -> tuple[Array, Array]:
            best = self.net.apply(state.params, t.next_obs).argmax(-1)
            target = t.target(value(state.target, t.next_obs, best))
            error = target - value(params, t.obs, t.action)
            # Until there is something to draw, the weights are 0.
            return jnp.mean(batch.weight * optax.l2_loss(error)), error

        grads, error = jax.grad(loss, has_aux=True)(state.params)
        change, opt_state = self.optimizer.update(grads, state.opt_state)
        params = optax.apply_updates(state.params, change)
        return state._replace(
            buffer=state.buffer.update_priorities(batch.index, error),
            params=params,
            target=optax.incremental_update(params, state.target, self.target_rate),
            opt_state=opt_state,
            updates=state.updates + 1,
        )

    def train(self, state: State, steps: int) -> State:
        def step(state: State, _: None) -> tuple[State, None]:
            key, act_key, learn_key = jax.random.split(state.key, 3)
            return self.learn(self.act(state, act_key), learn_key)._replace(key=key), None

        return jax.lax.scan(step, state, length=steps)[0]

    def evaluate(self, params: Any, key: Array, episodes: int = 100) -> Array:
        """The greedy policy's mean return."""
        return self.score(lambda obs, _: self.net.apply(params, obs[None]).argmax(), key, episodes)

    def baseline(self, key: Array, episodes: int = 1000) -> Array:
        """A random policy's mean return."""
        actions = self.env.action_space(self.env.default_params)
        return self.score(lambda _, key: actions.sample(key), key, episodes)

    def score(self, policy: Callable[[Array, Array], Array], key: Array, episodes: int) -> Array:
        """The mean return of `policy(obs, key)`."""

        def step(carry: tuple) -> tuple:
            key, obs, env_state, total, _ = carry
            key, action_key, env_key = jax.random.split(key, 3)
            obs, env_state, reward, terminated, truncated, _ = self.env.step(
                env_key, env_state, policy(obs, action_key)
            )
            return key, obs, env_state, total + reward, terminated | truncated

        def play(key: Array) -> Array:
            key, env_key = jax.random.split(key)
            start = key, *self.env.reset(env_key), 0.0, False
            return jax.lax.while_loop(lambda carry: ~carry[-1], step, start)[3]

        return jax.vmap(play)(jax.random.split(key, episodes)).mean()

    @property
    def net(self) -> nn.Module:
        return self.network(self.env.num_actions)

    @property
    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(optax.linear_schedule(self.learning_rate, 0.0, self.steps))


def run(agent: DQN, sampler: Any, seed: int, chunks: int = 20) -> tuple[list[int], list[float]]:
    """Train in chunks. Returns the environment steps and the mean return after each."""
    key, eval_key = jax.random.split(jax.random.key(seed))
    state = jax.jit(agent.init)(key, sampler)
    # Donation lets XLA update the buffer in place.
    train = jax.jit(agent.train, static_argnums=1, donate_argnums=0)
    evaluate = jax.jit(agent.evaluate)
    env_steps, returns = [], []
    for chunk in (bar := trange(chunks, desc=agent.env.name)):
        state = train(state, max(agent.steps // chunks, 1))
        env_steps.append(int(state.updates) * agent.num_envs)
        returns.append(float(evaluate(state.params, jax.random.fold_in(eval_key, chunk))))
        bar.set_postfix(mean_return=returns[-1])
    return env_steps, returns


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sampler", choices=SAMPLERS, default="proportional")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=DQN.steps, help="gradient steps")
    parser.add_argument("--capacity", type=int, default=DQN.capacity)
    parser.add_argument("--out", default="dqn.png", help="where the learning curve goes")
    args = parser.parse_args()

    agent = DQN(steps=args.steps, capacity=args.capacity)
    env_steps, returns = run(agent, SAMPLERS[args.sampler], args.seed)
    print(f"final mean return over 100 episodes: {returns[-1]:.1f}")

    _, ax = plt.subplots(figsize=(6, 3.5), layout="constrained")
    ax.plot(env_steps, returns, marker=".", label=f"DQN, {args.sampler} replay")
    baseline = agent.baseline(jax.random.key(args.seed))
    ax.axhline(baseline, color="gray", linestyle="--", label="random policy")
    ax.set(xlabel="environment steps", ylabel="mean evaluation return", ylim=(0, 520))
    ax.set_title(f"CartPole, one run with seed {args.seed}")
    ax.legend()
    plt.savefig(args.out)
    print(f"learning curve: {args.out}")


if __name__ == "__main__":
    main()
