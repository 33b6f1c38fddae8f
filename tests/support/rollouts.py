"""One environment's steps written out by hand, for fixed cases."""

import jax
import numpy as np

import jaxreplay as jr
from tests.support.draws import row


def steps(obs, reward=None, terminated=(), truncated=(), **more):
    """One environment's rollout. The flags are given as lists of times."""
    t = np.arange(len(obs))
    reward = np.zeros(len(obs)) if reward is None else reward
    step = jr.Step(
        obs, t, np.float32(reward), np.isin(t, terminated), np.isin(t, truncated), **more
    )
    return jax.tree.map(lambda x: np.array(x)[:, None], step, is_leaf=lambda x: type(x) is list)


def holding(rollout, capacity=20, autoreset="same_step", priority=None, **options):
    options = {"num_envs": 1, "autoreset": autoreset, "gamma": 0.5, **options}
    return jr.transition_buffer(row(rollout, (0, 0)), capacity, **options).add(
        rollout, priority=priority
    )


def drawable(buffer):
    top = jax.device_get(buffer.top(int(buffer.size)))
    return row(top, np.argsort(top.data.action))


def pairs(buffer):
    data = drawable(buffer).data
    return list(zip(data.obs.tolist(), data.next_obs.tolist(), data.discount.tolist(), strict=True))
