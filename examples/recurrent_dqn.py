"""A recurrent DQN in flax.nnx, which learns from windows to remember a cue.

An episode shows a cue, 0 or 1, in its first step. After 4 to 9 blank steps it asks for that cue.
The right answer earns 1 and the wrong one -1, so an agent without memory can expect 0. As in R2D2
(Kapturowski et al. 2019), each step is stored with the actor's recurrent state before it.
"""

import argparse
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array, lax

import jaxreplay

ENVS, HIDDEN, LENGTH, BATCH_SIZE, GAMMA = 16, 32, 24, 32, 0.99
OPTIMIZER = optax.adam(3e-3)


class Game(NamedTuple):
    cue: Array
    time: Array
    question_at: Array

    @property
    def obs(self) -> Array:
        shown = jax.nn.one_hot(self.cue, 2) * (self.time == 0)[:, None]
        return jnp.column_stack([shown, self.time == self.question_at])


def new_games(key: Array, count: int) -> Game:
    cue, blanks = jax.random.randint(key, (2, count), jnp.array([[0], [4]]), jnp.array([[2], [10]]))
    return Game(cue, jnp.zeros_like(cue), blanks + 1)


def play(game: Game, action: Array, key: Array) -> tuple[Game, Array, Array]:
    """The next games, the rewards, and which episodes have ended and been reset."""
    done, fresh = game.time == game.question_at, new_games(key, len(action))
    reward = done * jnp.where(action == game.cue, 1.0, -1.0)
    going_on = game._replace(time=game.time + 1)
    return jax.tree.map(functools.partial(jnp.where, done), fresh, going_on), reward, done


class Network(nnx.Module):
    def __init__(self, remembers: bool, rngs: nnx.Rngs) -> None:
        self.cell = nnx.GRUCell(3, HIDDEN, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, 2, rngs=rngs)
        self.remembers = remembers

    def __call__(self, state: Array, obs: Array, starts: Array) -> tuple[Array, Array]:
        """The next recurrent state, and the Q-values. An episode `starts` with a blank state."""
        state, features = self.cell(state * ~starts[:, None] * self.remembers, obs)
        return state, self.head(features)


class Actor(NamedTuple):
    game: Game
    state: Array  # of the network
    starts: Array


class Run(NamedTuple):
    params: Any
    targets: Any
    opt_state: optax.OptState
    actor: Actor
    buffer: jaxreplay.Buffer


def new_actor(key: Array, count: int) -> Actor:
    return Actor(new_games(key, count), jnp.zeros((count, HIDDEN)), jnp.ones(count, bool))


def act(
    network: Network, actor: Actor, key: Array, epsilon: float
) -> tuple[Actor, dict[str, Array]]:
    explore_key, action_key, game_key = jax.random.split(key, 3)
    state, values = network(actor.state, actor.game.obs, actor.starts)
    explores = jax.random.bernoulli(explore_key, epsilon, actor.starts.shape)
    action = jnp.where(
        explores, jax.random.randint(action_key, explores.shape, 0, 2), values.argmax(1)
    )
    game, reward, done = play(actor.game, action, game_key)
    step = {"obs": actor.game.obs, "state": actor.state, "action": action, "reward": reward}
    return Actor(game, state, done), step | {"done": done}


def window_errors(network: Network, target: Network, steps: Any, starts: Array) -> Array:
    """Double Q-learning's error at each step of each window but the last."""

    def values(network: Network) -> Array:
        inputs = steps["obs"].swapaxes(0, 1), starts.T
        unrolled = lax.scan(lambda state, x: network(state, *x), steps["state"][:, 0], inputs)[1]
        return unrolled.swapaxes(0, 1)

    def pick(values: Array, actions: Array) -> Array:
        return jnp.take_along_axis(values, actions[..., None], -1)[..., 0]

    online = values(network)
    next_value = pick(values(target), online.argmax(-1))[:, 1:] * ~steps["done"][:, :-1]
    return steps["reward"][:, :-1] + GAMMA * next_value - pick(online, steps["action"])[:, :-1]


def train(seed: int, updates: int, remembers: bool) -> float:
    """The greedy policy's mean reward for an answer, after training."""
    graph, params, rest = nnx.split(Network(remembers, nnx.Rngs(seed)), nnx.Param, ...)

    def network(params: Any) -> Any:
        return lambda *inputs: nnx.merge(graph, params, rest)(*inputs)

    def update(run: Run, key: Array) -> tuple[Run, None]:
        sample_key, *act_keys = jax.random.split(key, 3)
        policy = functools.partial(act, network(run.params), epsilon=0.2)
        actor, steps = lax.scan(policy, run.actor, jnp.stack(act_keys))
        buffer = run.buffer.add(steps)
        batch = buffer.sample(sample_key, BATCH_SIZE, beta=0.6)
        starts = buffer.episode_starts(batch.index)

        def loss(params: Any) -> tuple[Array, Array]:
            errors = jnp.abs(
                window_errors(network(params), network(run.targets), batch.data, starts)
            )
            priorities = 0.9 * errors.max(1) + 0.1 * errors.mean(1)
            return jnp.mean(batch.weight[:, None] * errors**2), priorities

        grads, priorities = jax.grad(loss, has_aux=True)(run.params)
        change, opt_state = OPTIMIZER.update(grads, run.opt_state)
        params = optax.apply_updates(run.params, change)
        targets = optax.incremental_update(params, run.targets, 0.05)
        return Run(
            params, targets, opt_state, actor, buffer.update_priorities(batch.index, priorities)
        ), None

    start_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    template = {"obs": jnp.zeros(3), "state": jnp.zeros(HIDDEN), "action": 0, "reward": 0.0}
    buffer = jaxreplay.sequence_buffer(
        template | {"done": False},
        20_000,
        num_envs=ENVS,
        length=LENGTH,
        period=LENGTH // 2,
        episode_end="done",
        sampler=jaxreplay.Proportional(0.9),
    )
    targets = jax.tree.map(jnp.copy, params)  # Donation needs each array to appear only once.
    run = Run(params, targets, OPTIMIZER.init(params), new_actor(start_key, ENVS), buffer)
    many_updates = jax.jit(functools.partial(lax.scan, update), donate_argnums=0)
    for keys in jax.random.split(train_key, (updates // 100, 100)):
        run, _ = many_updates(run, keys)

    greedy = functools.partial(act, network(run.params), epsilon=0.0)
    _, steps = lax.scan(greedy, new_actor(test_key, 256), jax.random.split(test_key, 50))
    return float(steps["reward"].sum() / steps["done"].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--updates", type=int, default=1000)
    args = parser.parse_args()
    for name, remembers in ("with memory", True), ("without", False):
        scores = [train(seed, args.updates, remembers) for seed in range(args.seeds)]
        print(f"{name}: {' '.join(f'{x:.2f}' for x in scores)}", flush=True)


if __name__ == "__main__":
    main()
