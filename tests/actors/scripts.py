"""Actors whose steps say where they came from, and a check of what was stored."""

import itertools
import os
import signal
import time
from pathlib import Path

import jax
import numpy as np

import jaxreplay as jr

ENVS, EPISODE = 2, 7


def observed(actor, t):
    """`[env, (actor, life, env, t)]`. Nothing is 0, which is what padding holds."""
    return np.int32([[actor.number, actor.restarts, env, t] for env in range(ENVS)]) + 1


def walk(actor, mode="same_step", steps=None, then=None, folder=None, pause=0):
    """Episodes that end in turn in a truncation and a termination.

    Actor 0's first life meets with `then` after `steps` steps. Without `then`, all return there.
    """
    step = jr.Step(observed(actor, 0), *np.zeros((2, ENVS)), *np.zeros((2, ENVS), bool))
    step = step.replace(action=np.zeros(ENVS, int))
    if folder:
        Path(folder, f"{actor.number}-{actor.restarts}.pid").write_text(str(os.getpid()))
    try:
        for t in itertools.count():
            if t == steps and then is None:
                return
            if t == steps and (actor.number, actor.restarts) == (0, 0):
                ENDS[then](folder)
            time.sleep(pause)
            episode, place = divmod(t, EPISODE)
            is_end = place == EPISODE - 1 - (mode == "next_step")  # which a dummy step follows
            # The arrays are reused, as many environments do.
            step.obs[:], step.reward[:] = observed(actor, t), 2.0**place
            step.terminated[:], step.truncated[:] = is_end and episode % 2, is_end
            yield step if mode == "next_step" else step.replace(final_obs=observed(actor, t + 1))
    finally:
        if folder:
            Path(folder, f"{actor.number}-{actor.restarts}.closed").touch()


def _hang(folder):
    while not Path(folder, "go").exists():
        time.sleep(0.01)


ENDS = {
    "raise": lambda _: 1 / 0,
    "exit": lambda _: exit(3),
    "hang": _hang,
    "kill": lambda _: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda _: os.kill(os.getpid(), signal.SIGSTOP),
}


def transitions(mode="same_step", actors=2, **options):
    obs = np.zeros(4, np.int32)
    example = jr.Step(obs, 0, 0.0, False, False, None if mode == "next_step" else obs)
    options |= {"num_envs": actors * ENVS, "autoreset": mode, "n_step": 3, "frame_stack": 2}
    return jr.transition_buffer(example, 2**15, gamma=1.0, **options)


def stored(memory):
    batch = jax.device_get(memory.get(memory.index_of(np.arange(memory.capacity))))
    return jax.tree.map(lambda x: x[batch.valid], batch.data)


def check(memory, mode="same_step"):
    """Each transition lies within one episode of one life. Returns the steps' times, by life."""
    data, times = stored(memory), {}
    (before, now), after = np.moveaxis(data.obs - 1, -1, 0), data.next_obs[..., 1] - 1
    place = now[:, 3] % EPISODE
    assert (after[:, :3] == now[:, :3]).all(), "a return joins two lives"
    assert (before == np.where(place[:, None] > 0, now - [0, 0, 0, 1], -1)).all()
    taken = after[:, 3] - now[:, 3] + (data.discount == 0)
    assert (data.reward == 2.0 ** (place + taken) - 2.0**place).all()
    assert (place + taken <= EPISODE - (mode == "next_step")).all() and (taken > 0).all()
    for *life, env, t in now.tolist():
        times.setdefault((*life, env), []).append(t)
    real = [t for t in range(2**15) if mode != "next_step" or t % EPISODE != EPISODE - 1]
    for own in times.values():  # in order, without gaps, and each once
        assert own == real[: len(own)]
    return {key[:2]: own for key, own in times.items()}
