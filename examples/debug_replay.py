"""Three runs of dqn.py, one healthy and two faulty, as `jaxreplay.plot` shows them."""

import argparse
import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
from dqn import DQN, State
from jax import Array

import jaxreplay


@dataclasses.dataclass(frozen=True)
class FaultyDQN(DQN):
    fault: str = "healthy"

    def act(self, state: State, key: Array) -> State:
        faulty = types.SimpleNamespace(add=functools.partial(self.store, state))
        return super().act(state._replace(buffer=faulty), key)

    def store(self, state: State, step: jaxreplay.Step) -> jaxreplay.Buffer:
        if self.fault == "spike":  # Late in the run, a glitch gives one huge reward.
            glitch = (state.updates == self.steps * 9 // 10) & (jnp.arange(self.num_envs) == 0)
            return state.buffer.add(step.replace(reward=jnp.where(glitch, 1e9, step.reward)))
        if self.fault == "stale":  # The actor passes 0 where it should pass no priority.
            return state.buffer.add(step, priority=0.0)
        return state.buffer.add(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4000, help="gradient steps")
    args = parser.parse_args()

    for fault in "healthy", "spike", "stale":
        agent = FaultyDQN(steps=args.steps, capacity=80_000, fault=fault)
        state = jax.jit(agent.init)(jax.random.key(0), jaxreplay.Proportional(alpha=0.6))
        buffer = jax.jit(agent.train, static_argnums=1)(state, agent.steps).buffer
        print(fault, *(f"{name}={x:,.1f}" for name, x in buffer.stats().items()))
        jaxreplay.plot(buffer).savefig(f"replay_{fault}.png", dpi=80)


if __name__ == "__main__":
    main()
