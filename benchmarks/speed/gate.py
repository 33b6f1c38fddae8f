"""A DQN on CartPole, vmapped over 16 seeds, that learns at every tenth step once it has data.

`lax.cond` skips the learner only if its condition is the same for all seeds, and is known to be.
The whole run is therefore under the `vmap`, the making of the buffer included. Needs gymnax.
"""

import contextlib
import io
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

import jaxreplay
from benchmarks.common.timing import Contender

SEEDS, ENVS, STEPS, EVERY = 16, 8, 500, 10
CAPACITY, WARM_UP, BATCH, GAMMA = 10_000, 256, 128, 0.99


class Replay(NamedTuple):
    """What the agent asks of a library."""

    init: Callable[[jaxreplay.Step], Any]
    add: Callable[[Any, jaxreplay.Step], Any]
    ready: Callable[[Any], Array]
    sample: Callable[[Any, Array], jaxreplay.Transition]


def _ours(ready: Callable[[jaxreplay.Buffer], Array]) -> Replay:
    def init(example: jaxreplay.Step) -> jaxreplay.Buffer:
        return jaxreplay.transition_buffer(
            example, CAPACITY, num_envs=ENVS, autoreset="same_step", gamma=GAMMA
        )

    return Replay(init, jaxreplay.add, ready, lambda buffer, key: buffer.sample(key, BATCH).data)


def _flashbax() -> Replay:
    """It has no place for a final observation, so it takes a time limit for a termination."""
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        buffer = flashbax.make_flat_buffer(CAPACITY, WARM_UP, BATCH, add_batch_size=ENVS)

    def stored(step: jaxreplay.Step) -> tuple[Array, ...]:
        return step.obs, step.action, step.reward, step.terminated | step.truncated

    def sample(state: Any, key: Array) -> jaxreplay.Transition:
        pair = buffer.sample(state, key).experience
        obs, action, reward, done = pair.first
        return jaxreplay.Transition(obs, action, reward, GAMMA * ~done, pair.second[0], None)

    return Replay(
        lambda example: buffer.init(stored(example)),
        lambda state, step: buffer.add(state, stored(step)),
        buffer.can_sample,
        sample,
    )


def _agents(replay: Replay) -> Contender:
    import gymnax

    env, optimizer = gymnax.make("CartPole-v1")[0], optax.adam(1e-3)
    net = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])

    def learn(learner: tuple, buffer: Any, key: Array) -> tuple:
        (params, target, opt_state), t = learner, replay.sample(buffer, key)

        def loss(params: Any) -> Array:
            value = jnp.take_along_axis(net.apply(params, t.obs), t.action[:, None], 1)[:, 0]
            wanted = t.reward + t.discount * net.apply(target, t.next_obs).max(-1)
            return optax.l2_loss(value, wanted).mean()

        change, opt_state = optimizer.update(jax.grad(loss)(params), opt_state)
        params = optax.apply_updates(params, change)
        return params, optax.incremental_update(params, target, 0.01), opt_state

    def step(carry: tuple, inputs: tuple[Array, Array]) -> tuple[tuple, None]:
        (learner, buffer, obs, env_state), (count, key) = carry, inputs
        act_key, env_key, learn_key = jax.random.split(key, 3)
        action = jax.random.categorical(act_key, net.apply(learner[0], obs))
        next_obs, env_state, reward, terminated, truncated, info = jax.vmap(env.step)(
            jax.random.split(env_key, ENVS), env_state, action
        )
        final_obs = info["final_observation"]
        new = jaxreplay.Step(obs, action, reward, terminated, truncated, final_obs)
        buffer = replay.add(buffer, new)
        due = replay.ready(buffer) & (count % EVERY == 0)
        learner = lax.cond(due, lambda: learn(learner, buffer, learn_key), lambda: learner)
        return (learner, buffer, next_obs, env_state), None

    def train(key: Array) -> Any:
        key, env_key, net_key = jax.random.split(key, 3)
        obs, env_state = jax.vmap(env.reset)(jax.random.split(env_key, ENVS))
        params = net.init(net_key, obs)
        example = jax.tree.map(jnp.asarray, jaxreplay.Step(obs[0], 0, 0.0, False, False, obs[0]))
        start = (params, params, optimizer.init(params)), replay.init(example), obs, env_state
        return lax.scan(step, start, (jnp.arange(STEPS), jax.random.split(key, STEPS)))[0][0]

    sweep, keys = jax.jit(jax.vmap(train)), jax.random.split(jax.random.key(0), SEEDS)
    return Contender(lambda: jax.block_until_ready(sweep(keys)), STEPS)


def field() -> dict[str, Contender]:
    return {
        "ours": _agents(_ours(lambda buffer: buffer.added >= WARM_UP)),
        "gated on size": _agents(_ours(lambda buffer: buffer.size >= WARM_UP)),
        "flashbax": _agents(_flashbax()),
    }
