"""Workloads with image observations: flashbax's published set-up, and Atari transitions."""

from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay
from benchmarks import peers
from benchmarks.peers import ALPHA, BETA
from benchmarks.timing import Contender, looped, scanned

CAPACITY = 100_000
STACK, N_STEP, GAMMA, BATCH, STEPS_ADDED = 4, 3, 0.99, 32, 4


def _single_calls(state: Any, add: Any, add_many: Any, sample: Any) -> dict[str, Contender]:
    obs = np.random.default_rng(0).random((1000, 32, 32, 3), np.float32)
    add, add_many = (jax.jit(f, donate_argnums=0) for f in (add, add_many))
    for _ in range(CAPACITY // len(obs)):
        state = add_many(state, obs)
    sample, one, keys = (
        jax.jit(sample),
        jnp.asarray(obs[0]),
        list(jax.random.split(jax.random.key(0), 50)),
    )

    def add_one(_: int) -> Any:
        nonlocal state
        state = add(state, one)
        return state

    return {"add": looped(add_one), "sample": looped(lambda i: sample(state, keys[i]))}


def published() -> dict[str, Contender]:
    """Add one 32x32x3 observation, or sample 256, uniformly, in a jitted call each."""
    example = jnp.zeros((32, 32, 3))
    one, many = (flashbax.make_item_buffer(CAPACITY, 1, 256, add_batches=x) for x in (False, True))
    ours = jaxreplay.item_buffer(example, CAPACITY)
    libraries = {
        "ours": _single_calls(
            ours, jaxreplay.add, jaxreplay.add, lambda b, k: b.sample(k, 256).data
        ),
        "flashbax": _single_calls(one.init(example), one.add, many.add, one.sample),
    }
    return {f"{name} {op}": x for name, ops in libraries.items() for op, x in ops.items()}


def frames(*shape: int) -> jaxreplay.Step:
    rng = np.random.default_rng(0)
    return jaxreplay.Step(
        obs=rng.integers(0, 256, (*shape, 84, 84), np.uint8),
        action=rng.integers(0, 4, shape, np.int32),
        reward=rng.standard_normal(shape, np.float32),
        terminated=np.asarray(rng.random(shape) < 0.002),
        truncated=np.zeros(shape, bool),
    )


def atari_buffer(capacity: int, num_envs: int = 1) -> jaxreplay.Buffer:
    return jaxreplay.transition_buffer(
        frames(),
        capacity,
        num_envs=num_envs,
        autoreset="same_step",
        n_step=N_STEP,
        frame_stack=STACK,
        sampler=jaxreplay.Proportional(ALPHA),
    )


def _filled(add: Any, state: Any, steps: jaxreplay.Step) -> Any:
    add, steps = jax.jit(add, donate_argnums=0), jax.device_put(steps)
    for _ in range(CAPACITY // steps.reward.size):
        state = add(state, steps)
    return state


def _error(t: jaxreplay.Transition) -> Array:
    return t.reward + t.discount * t.next_obs[:, 0, 0, 0] / 255 - t.obs[:, 0, 0, 0] / 255


def our_atari() -> Contender:
    def step(buffer: jaxreplay.Buffer, new: jaxreplay.Step, key: Array) -> Any:
        buffer = buffer.add(new)
        batch = buffer.sample(key, BATCH, beta=BETA)
        return buffer.update_priorities(batch.index, _error(batch.data)), (batch.data, batch.weight)

    state = _filled(jaxreplay.add, atari_buffer(CAPACITY), frames(1000, 1))
    return scanned(step, state, frames(16, STEPS_ADDED, 1), 50)


def _glue(window: jaxreplay.Step) -> jaxreplay.Transition:
    """A transition from `STACK + N_STEP` steps, as flashbax's users write it. No truncation."""
    done, now = window.terminated, STACK - 1
    episode = jnp.cumsum(done, 1) - done
    running = episode[:, now:] == episode[:, now, None]

    def stack(last: int) -> Array:
        same = episode[:, last - now : last + 1] == episode[:, last, None]
        return jnp.moveaxis(window.obs[:, last - now : last + 1] * same[..., None, None], 1, -1)

    reward = (window.reward[:, now:-1] * running[:, :-1] * GAMMA ** jnp.arange(N_STEP)).sum(1)
    discount = running[:, -1] * GAMMA**N_STEP
    action = window.action[:, now]
    return jaxreplay.Transition(stack(now), action, reward, discount, stack(now + N_STEP), None)


def flashbax_atari(device: str) -> Contender:
    buffer = peers.prioritized_flashbax(
        flashbax.make_prioritised_trajectory_buffer,
        device,
        add_batch_size=1,
        sample_batch_size=BATCH,
        sample_sequence_length=STACK + N_STEP,
        period=1,
        min_length_time_axis=STACK + N_STEP,
        max_length_time_axis=CAPACITY,
    )

    def step(state: Any, new: jaxreplay.Step, key: Array) -> Any:
        state = buffer.add(state, new)
        batch = buffer.sample(state, key)
        data = _glue(batch.experience)
        state = buffer.set_priorities(state, batch.indices, peers.flashbax_priorities(_error(data)))
        return state, (data, peers.flashbax_weights(batch.probabilities))

    state = _filled(buffer.add, buffer.init(jax.device_put(frames())), frames(1, 1000))
    return scanned(step, state, frames(16, 1, STEPS_ADDED), 50)


def full_cpprb_atari() -> tuple[Any, dict[str, np.ndarray]]:
    """A buffer with frame compression, and steps to add to it.

    It is spared the n-step returns and the actor's stacking.
    """
    import cpprb

    fields = {
        "obs": {"shape": (84, 84, STACK), "dtype": np.uint8},
        "act": {},
        "rew": {},
        "done": {},
    }
    buffer = cpprb.PrioritizedReplayBuffer(
        CAPACITY, fields, next_of="obs", stack_compress="obs", alpha=ALPHA
    )

    def rollout(n: int) -> dict[str, np.ndarray]:
        stacks = np.lib.stride_tricks.sliding_window_view(frames(n + STACK).obs, STACK, 0).copy()
        scalars = dict.fromkeys(("act", "rew", "done"), np.zeros(n))
        return {"obs": stacks[:-1], "next_obs": stacks[1:], **scalars}

    chunk, new = rollout(1000), rollout(STEPS_ADDED)
    for _ in range(CAPACITY // 1000):
        buffer.add(**chunk)
    return buffer, new


def cpprb_atari() -> Contender:
    buffer, new = full_cpprb_atari()

    def step(_: int) -> None:
        buffer.add(**new)
        batch = buffer.sample(BATCH, beta=BETA)
        buffer.update_priorities(batch["indexes"], batch["obs"][:, 0, 0, 0] / 255)

    return looped(step, 10)
