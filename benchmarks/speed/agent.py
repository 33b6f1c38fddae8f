"""The DQN example, end to end."""

from typing import Any

import jax

from benchmarks.common.timing import Contender

STEPS = 200


def dqn(sampler: str) -> Contender:
    """With a full buffer of 2^20 slots. A step is 16 environment steps and a batch of 64."""
    from examples import dqn  # needs gymnax

    agent = dqn.DQN(capacity=2**20)

    def fill(state: Any) -> Any:
        keys = jax.random.split(state.key, agent.capacity // agent.num_envs)
        return jax.lax.scan(lambda state, key: (agent.act(state, key), None), state, keys)[0]

    state = jax.jit(agent.init)(jax.random.key(0), dqn.SAMPLERS[sampler])
    state = jax.jit(fill, donate_argnums=0)(state)
    train = jax.jit(lambda state: agent.train(state, STEPS), donate_argnums=0)

    def run() -> None:
        nonlocal state
        state = jax.block_until_ready(train(state))

    return Contender(run, STEPS)
