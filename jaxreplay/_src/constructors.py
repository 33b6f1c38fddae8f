"""Makes buffers: checks the arguments, and joins a storage to a sampler."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.config import Config, ItemConfig, SequenceConfig, TransitionConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.options import Align, Autoreset, Evict, FrameStack, Padding, stacks_of
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.inputs.templates import measured_leaf, step_spec
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.sampling.base import Sampler, config_of_sampler, sampler_of
from jaxreplay._src.sampling.uniform import Uniform
from jaxreplay._src.slots import PriorityFrom
from jaxreplay._src.storage.eviction import Lowest, Reservoir, Survivors
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.storage.layout import ItemRing, Layout
from jaxreplay._src.storage.sequences import Windows
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.transitions import Transitions
from jaxreplay._src.structures.ring import Ring
from jaxreplay._src.xla.compat import as_carry
from jaxreplay._src.xla.sums import ceil_div

_UNIFORM = Uniform()


def item_buffer(
    example: PyTree,
    capacity: int,
    *,
    sampler: Sampler = _UNIFORM,
    evict: Evict = "oldest",
    key: Array | None = None,
    by: str | None = None,
) -> Buffer:
    """An empty buffer of independent items.

    Args:
        example: The template: one item, without batch axes. Any pytree of arrays, Python scalars or
            `jax.ShapeDtypeStruct`s. Only its structure, shapes and dtypes matter.
        capacity: How many items fit, up to 2**30.
        sampler: Such as `Uniform()` or `Proportional()`.
        evict: Which item leaves a full buffer: the `"oldest"`; one at random, so that each item
            ever offered is equally likely to be held (`"reservoir"`); the one of
            `"lowest_priority"`; or the one that is `"lowest"` in the leaf `by`. Under the last two
            that may be the new item, and among equals it is the oldest. For uniform draws under
            `"lowest_priority"`, use `Proportional(alpha=0)`.
        key: For `"reservoir"`, a PRNG key.
        by: For `"lowest"`, the path of a scalar leaf, such as `"return"`. Its sign counts, and NaN
            is the lowest of all.

    Example:
        >>> buffer = jaxreplay.item_buffer({"obs": jnp.zeros(4), "action": 0}, 1000)
        >>> buffer = buffer.add({"obs": jnp.ones((8, 4)), "action": jnp.arange(8)})
        >>> buffer.sample(jax.random.key(0), 32).data["obs"].shape
        (32, 4)
    """
    config = ItemConfig(
        example=Spec.of(example),
        capacity=capacity,
        sampler=config_of_sampler(sampler),
        evict=evict,
        by=by,
    )
    if (key is None) == (evict == "reservoir"):
        raise ValueError(
            "evict='reservoir' needs a key, such as jax.random.key(0); no other takes one."
        )
    return empty(config, sampler, key=None if key is None else arguments.random_key(key))


def transition_buffer(
    example: Step,
    capacity: int,
    *,
    num_envs: int,
    autoreset: Autoreset | Enum,
    n_step: int = 1,
    gamma: Any = 0.99,
    frame_stack: FrameStack = None,
    padding: Padding = "zero",
    keep_final_obs: bool = False,
    sampler: Sampler = _UNIFORM,
) -> Buffer:
    """An empty buffer that takes `Step`s from parallel environments and yields `Transition`s.

    Each observation is stored once. Returns and frame stacks stop at the ends of episodes. A step
    that is both terminated and truncated counts as terminated.

    A step is drawn once its `n_step` following steps have come, even if `sample` asks for fewer, or
    once its episode has ended. It is no longer drawn when its earlier frames have been overwritten.
    A final observation takes a row of the capacity. So `size` stays a little under that.

    Args:
        example: The template: one `Step` of one environment, with the optional fields that you
            will pass.
        capacity: Rows over all environments, rounded up to a multiple of `num_envs`.
        num_envs: The size of the environment axis of what you add.
        autoreset: `"next_step"` if the step after an episode's end only resets the environment
            (Gymnasium's vector environments, envpool, dm_env). `"same_step"` if the step that ends
            an episode returns the next one's first observation (gymnax, Brax, pgx); then pass
            `Step.final_obs`, or each truncated step is only bootstrapped from, not drawn.
            `"manual"` if you call `reset` yourself (plain `gym.make`); then pass what `step`
            returned as `final_obs`. Gymnasium's `AutoresetMode` works too.
        n_step: How many rewards a transition sums.
        gamma: The discount factor. May be traced.
        frame_stack: How many frames to stack on a new last axis of each leaf of the observation,
            or a dict that gives the number for some leaves by path, such as `{"pixels": 4}`.
        padding: What precedes an episode's first frame: `"zero"`, or that frame (`"repeat"`).
        keep_final_obs: Keep the observation after a termination too, as its `next_obs`. That takes
            `final_obs` and a row for each episode, or under `"next_step"` waits for the dummy step.
        sampler: Such as `Uniform()` or `Proportional()`.

    Example:
        >>> Step = jaxreplay.Step
        >>> buffer = jaxreplay.transition_buffer(
        ...     Step(obs=0, action=0, reward=0.0, terminated=False, truncated=False, final_obs=0),
        ...     100, num_envs=1, autoreset="same_step", gamma=0.5)
        >>> buffer = buffer.add(Step([11], [0], [1.0], [False], [True], final_obs=[12]))
        >>> t = buffer.sample(jax.random.key(0), 1).data
        >>> t.obs.item(), t.next_obs.item(), t.discount.item()
        (11, 12, 0.5)
    """
    config = TransitionConfig(
        example=step_spec(example),
        capacity=capacity,
        sampler=config_of_sampler(sampler),
        num_envs=num_envs,
        autoreset=autoreset,
        n_step=n_step,
        frame_stack=stacks_of(Spec.of(example.obs, "template.obs"), frame_stack),
        padding=padding,
        keep_final_obs=keep_final_obs,
    )
    return empty(config, sampler, gamma=gamma)


def sequence_buffer(
    example: PyTree,
    capacity: int,
    *,
    num_envs: int,
    length: int,
    period: int = 1,
    episode_end: str | Sequence[str] | None = None,
    within_episode: bool = False,
    align: Align = "time",
    priority_from: PriorityFrom = "max",
    autoreset: Autoreset | Enum | None = None,
    sampler: Sampler = _UNIFORM,
) -> Buffer:
    """An empty buffer that takes steps from parallel environments and yields windows of them.

    A window is `length` consecutive steps of one environment, and has one priority. Periods count
    from the last `clear`. To hold a window at all times, each environment needs room for
    `length + period - 1` steps.

    Args:
        example: The template: one step of one environment, as any pytree.
        capacity: Steps over all environments, rounded up to a multiple of `num_envs * period`.
        num_envs: The size of the environment axis of what you add.
        length: The steps in a window.
        period: A window starts at every `period`-th step.
        episode_end: The path of the leaf that is true in an episode's last step, such as
            `"done"`, or several, such as `("terminated", "truncated")`. Batches then have an
            `in_episode` mask.
        within_episode: Draw only the windows that lie inside one episode.
        align: `"episode"` counts periods from each episode's first step, and cuts windows at its
            end. Their rest is zeros, where `in_episode` is false. Such a window is drawn once it
            is whole or its episode has ended. Capacity is then rounded up to a multiple of
            `num_envs` alone.
        priority_from: Which of its steps' priorities a window starts with: the `"max"` in
            magnitude, the `"first"` or the `"last"`. If that was not given, it gets the default.
        autoreset: As for `transition_buffer`. With `"next_step"`, which needs `episode_end`, the
            dummy step after each end is not stored. The other modes store every step, as None does.
        sampler: Such as `Uniform()` or `Proportional()`.

    Example:
        >>> buffer = jaxreplay.sequence_buffer(
        ...     {"obs": 0, "done": False}, 100, num_envs=1, length=3, episode_end="done")
        >>> buffer = buffer.add({"obs": [[1], [2], [3]], "done": [[False], [True], [False]]})
        >>> batch = buffer.sample(jax.random.key(0), 1)
        >>> batch.data["obs"].tolist(), batch.in_episode.tolist()
        ([[1, 2, 3]], [[True, True, False]])
    """
    config = SequenceConfig(
        example=Spec.of(example),
        capacity=capacity,
        sampler=config_of_sampler(sampler),
        num_envs=num_envs,
        length=length,
        period=period,
        episode_end=episode_end,
        within_episode=within_episode,
        align=align,
        priority_from=priority_from,
        autoreset=autoreset,
    )
    stride = config.reach.stride
    enough = ceil_div(config.length + config.period - 1, stride) * stride * config.num_envs
    if config.capacity < enough:
        arguments.warn(
            f"with this length and period, a window can be overwritten before the next is whole, "
            f"so there may never be one to draw. A capacity of {enough} always holds one (in a "
            f"sharded buffer, for each shard)."
        )
    return empty(config, sampler)


def empty(
    config: Config, sampler: Sampler | None = None, *, gamma: Any = 1.0, key: Array | None = None
) -> Buffer:
    """An empty buffer, or one shard of it. The other arguments give what may be traced."""
    table = Table.zeros(config.stored, config.capacity)
    layout: Layout
    if isinstance(config, TransitionConfig):
        layout = Transitions.empty(config, arguments.real(gamma, "gamma", high=1))
    elif isinstance(config, SequenceConfig):
        layout = Windows.empty(config)
    else:
        layout = _item_layout(config, key)
    delayed_rows = config.capacity if isinstance(layout, Lanes) else 0
    sampler = sampler or sampler_of(config.sampler, {})
    selector = sampler._selector(config.sampler, layout.population, delayed_rows)
    core = Core(table, layout, selector, jnp.zeros((), jnp.int32), config)
    return Buffer(Router((as_carry(core),)))


def _item_layout(config: Config, key: Array | None) -> Layout:
    capacity = config.capacity
    if config.evict == "oldest":
        return ItemRing(Ring.empty(capacity))
    if config.evict == "reservoir":
        return Survivors.empty(Reservoir.empty(jax.random.key(0) if key is None else key), capacity)
    if config.evict == "lowest_priority":
        return Survivors.empty(Lowest.empty(capacity), capacity)
    by = measured_leaf(config.example, config.by)
    return Survivors.empty(Lowest.empty(capacity, by, config.example.leaves[by]), capacity)
