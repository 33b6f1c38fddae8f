"""Atari frames, for the Python loop and for the benchmarks of memory."""

from typing import Any

import numpy as np

import jaxreplay
from benchmarks.common.peers import ALPHA

CAPACITY = 100_000
STACK, N_STEP, BATCH, STEPS_ADDED = 4, 3, 32, 4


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


def full_cpprb_atari() -> Any:
    """A buffer with frame compression, which is spared the n-step returns."""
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

    stacks = np.lib.stride_tricks.sliding_window_view(frames(1000 + STACK).obs, STACK, 0).copy()
    scalars = dict.fromkeys(("act", "rew", "done"), np.zeros(1000))
    for _ in range(CAPACITY // 1000):
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], **scalars)
    return buffer
