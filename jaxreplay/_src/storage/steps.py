"""Turns the rows of a transition buffer back into the steps that `add` would take."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.config import Config
from jaxreplay._src.records import Step
from jaxreplay._src.storage.episodes import OBS_ONLY, ORDINARY, TERMINAL
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.xla.indexing import iota, only, put, take
from jaxreplay._src.xla.selects import zero_unless
from jaxreplay._src.xla.sums import sums_before


def flagged(data: Step, lanes: Lanes, env: Array, at: Array) -> Step:
    """The stored `data` of these rows with its flags, and zeros beside a lone observation."""
    kind, newest = lanes.kind(env, at), lanes.ring.of(env).age(at) == 0
    cut_short = jnp.where(newest, take(lanes.resetting, env), lanes.kind(env, at + 1) == OBS_ONLY)
    step = data.replace(terminated=kind == TERMINAL, truncated=(kind == ORDINARY) & cut_short)
    return zero_unless(kind != OBS_ONLY, step.replace(obs=None)).replace(obs=data.obs)


def as_added(config: Config, lanes: Lanes, data: Step, held: Array) -> tuple[Step, Array]:
    """`data` and `held` have the axes `[time, env]`, from each lane's oldest row."""
    example, env = config.step, iota(held.shape[1])[None]
    at = lanes.ring.wrap(lanes.ring.tail[None] + iota(len(held))[:, None])
    steps, lone = flagged(data, lanes, env, at), held & (lanes.kind(env, at) == OBS_ONLY)
    if example.truncated is None:
        # No flag can say that `end_episodes` cut an episode short, so those are left out.
        last = at + lanes.steps_left(env, at)
        held &= (lanes.kind(env, last) != OBS_ONLY) | (lanes.kind(env, last - 1) == TERMINAL)

    if config.autoreset == "next_step":
        steps, held = _with_dummies(steps, held, lone)
    elif example.final_obs is None:
        steps = steps.replace(truncated=lone)
    else:
        goes_on = _next(held) & ~lanes.view.ends(lanes.kind(env, at))
        following = zero_unless(goes_on, jax.tree.map(_next, steps.obs))
        steps, held = steps.replace(final_obs=following), held & ~lone
    if example.truncated is None:
        steps = steps.replace(truncated=None)
    return zero_unless(held, steps), held


def _next(x: Array) -> Array:
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def _with_dummies(steps: Step, held: Array, lone: Array) -> tuple[Step, Array]:
    """Exactly one dummy step after each end. `end_episodes` can leave one too few or too many.

    If the dummies do not fit, the oldest steps give way, as they would in a buffer.
    """
    (time, envs), ended = held.shape, held & (steps.terminated | steps.truncated)
    real, dummy = held & ~lone, ended & _next(held)
    width = real.astype(jnp.int32) + dummy.astype(jnp.int32)
    to = sums_before(width) - jnp.maximum(width.sum(0, dtype=jnp.int32) - time, 0)[None]
    real &= to >= 0
    to, own = to * envs + iota(envs)[None], iota(held.size).reshape(held.shape)
    source = put(jnp.full(held.size, -1, jnp.int32), only(real, to), own)
    source = put(
        source, only(real & dummy, to + envs), jnp.where(_next(lone), own + envs, own)
    ).reshape(held.shape)
    return jax.tree.map(
        lambda x: take(x.reshape(held.size, *x.shape[2:]), source), steps
    ), source >= 0
