"""Makes buffers: checks the arguments, and joins a storage to a sampler."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.frames import FrameStack, autoreset_mode, stacks_of
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.examples import end_leaves, measured_leaf, step_spec
from jaxreplay._src.inputs.signature import (
    Align,
    Autoreset,
    Evict,
    ItemSignature,
    Padding,
    SequenceSignature,
    Signature,
    TransitionSignature,
)
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.sampling.base import Sampler, Selector, check_sampler
from jaxreplay._src.sampling.uniform import Uniform
from jaxreplay._src.slots import PriorityFrom
from jaxreplay._src.storage.eviction import Lowest, Reservoir, Survivors
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.storage.layout import ItemRing, Layout
from jaxreplay._src.storage.sequences import Windows
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.transitions import Transitions
from jaxreplay._src.structures.ring import Ring
from jaxreplay._src.xla.arrays import ceil_div
from jaxreplay._src.xla.compat import as_carry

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
        example: One item, without batch axes: any pytree of arrays, Python scalars or
            `jax.ShapeDtypeStruct`s. Only its structure, shapes and dtypes matter.
        capacity: How many items fit, up to 2**30.
        sampler: Such as `Uniform()` or `Proportional()`.
        evict: Which item leaves a full buffer: the `"oldest"`; one at random, so that each item
            ever offered is equally likely to be held (`"reservoir"`); the one of
            `"lowest_priority"`; or the one that is `"lowest"` in the leaf `by`. Under the last two
            that may be the new item, and among equals it is the oldest.
        key: For `"reservoir"`, a PRNG key.
        by: For `"lowest"`, the path of a scalar leaf, such as `"return"`. Its sign counts, and NaN
            is the lowest of all.

    Example:
        >>> buffer = jaxreplay.item_buffer({"obs": jnp.zeros(4), "action": 0}, 1000)
        >>> buffer = buffer.add({"obs": jnp.ones((8, 4)), "action": jnp.arange(8)})
        >>> buffer.sample(jax.random.key(0), 32).data["obs"].shape
        (32, 4)
    """
    check_sampler(sampler)
    spec, capacity = Spec.of(example), arguments.integer(capacity, "capacity")
    arguments.choice(evict, "evict", ("oldest", "reservoir", "lowest_priority", "lowest"))
    if (key is None) == (evict == "reservoir"):
        raise ValueError(
            "evict='reservoir' needs a key, such as jax.random.key(0); no other takes one."
        )
    if (by is None) == (evict == "lowest"):
        raise ValueError("evict='lowest' needs by, the path of a scalar leaf; no other takes one.")
    layout: Layout = ItemRing(Ring.empty(capacity))
    if evict == "reservoir":
        layout = Survivors.empty(Reservoir.empty(arguments.random_key(key)), capacity)
    elif evict == "lowest_priority":
        layout = Survivors.empty(Lowest.empty(capacity), capacity)
    elif evict == "lowest":
        by = (leaf := spec.leaves[i := measured_leaf(spec, by)]).path
        layout = Survivors.empty(Lowest.empty(capacity, i, leaf), capacity)
    signature = ItemSignature(spec, capacity, evict, by)
    buffer = _join(Table.zeros(spec, capacity), layout, signature, sampler)
    _check_eviction(evict, buffer._router.cores[0].selector)
    return buffer


def _check_eviction(evict: Evict, selector: Selector) -> None:
    if evict == "lowest_priority" and selector.prioritized is None:
        raise ValueError(
            "evict='lowest_priority' needs priorities, and this sampler keeps none. To draw "
            "uniformly all the same, pass sampler=jaxreplay.Proportional(alpha=0), or go by a leaf "
            "of the item with evict='lowest'."
        )
    if evict != "oldest" and "count" in selector.options:
        raise ValueError(
            f"Recent needs evict='oldest'; under {evict!r} the items lie in no order of age. Mix "
            f"this buffer with a small one that holds the newest, by jaxreplay.mixture."
        )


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

    Each observation is stored once. Returns and frame stacks stop at the ends of episodes.

    Args:
        example: One `Step` of one environment, with the optional fields that you will pass.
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
    check_sampler(sampler)
    mode = autoreset_mode(autoreset)
    arguments.choice(padding, "padding", ("zero", "repeat"))
    step = step_spec(
        example, mode, arguments.choice(keep_final_obs, "keep_final_obs", (True, False))
    )
    n_step, gamma = arguments.integer(n_step, "n_step"), arguments.real(gamma, "gamma", high=1)
    stacks = stacks_of(Spec.of(example.obs, "example.obs"), frame_stack)
    needed = n_step + max(k or 1 for k in stacks)
    capacity, num_envs = _rounded(
        capacity, num_envs, 1, needed, "n_step and the frames of one stack"
    )
    signature = TransitionSignature(
        step, capacity, num_envs, mode, n_step, stacks, padding, keep_final_obs
    )
    return _join(*Transitions.empty(signature, gamma), signature, sampler)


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

    A window is `length` consecutive steps of one environment, and has one priority.

    Args:
        example: One step of one environment: any pytree.
        capacity: Steps over all environments, rounded up to a multiple of `num_envs * period`.
        num_envs: The size of the environment axis of what you add.
        length: The steps in a window.
        period: A window starts at every `period`-th step.
        episode_end: The path of the leaf that is true in an episode's last step, such as
            `"done"`, or several, such as `("terminated", "truncated")`. Batches then have an
            `in_episode` mask.
        within_episode: Draw only the windows that lie inside one episode.
        align: `"episode"` counts periods from each episode's first step, and cuts windows at its
            end. Their rest is zeros, where `in_episode` is false. Capacity is then rounded up to
            a multiple of `num_envs` alone.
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
    check_sampler(sampler)
    spec = Spec.of(example)
    length, period = arguments.integer(length, "length"), arguments.integer(period, "period")
    if arguments.choice(within_episode, "within_episode", (True, False)) and episode_end is None:
        raise ValueError("within_episode needs episode_end, the leaf that marks a last step.")
    if arguments.choice(align, "align", ("time", "episode")) == "episode" and episode_end is None:
        raise ValueError("align='episode' needs episode_end, the leaf that marks a last step.")
    has_dummies = autoreset is not None and autoreset_mode(autoreset) == "next_step"
    if has_dummies and episode_end is None:
        raise ValueError(
            "autoreset='next_step' needs episode_end, the leaf that marks a last step."
        )
    ends = None if episode_end is None else end_leaves(spec, episode_end)
    stride = period if align == "time" else 1
    capacity, num_envs = _rounded(capacity, num_envs, stride, length, "one window")
    if capacity < (enough := ceil_div(length + period - 1, stride) * stride * num_envs):
        arguments.warn(
            f"with this length and period, a window can be overwritten before the next is whole, "
            f"so there may never be one to draw. A capacity of {enough} always holds one (in a "
            f"sharded buffer, for each shard)."
        )
    arguments.choice(priority_from, "priority_from", ("max", "first", "last"))
    signature = SequenceSignature(
        spec,
        capacity,
        num_envs,
        length,
        period,
        ends,
        within_episode,
        align,
        priority_from,
        "next_step" if has_dummies else None,
    )
    return _join(*Windows.empty(signature), signature, sampler)


def _join(table: Table, layout: Layout, signature: Signature, sampler: Sampler) -> Buffer:
    delayed_rows = signature.capacity if isinstance(layout, Lanes) else 0
    selector = sampler._selector(layout.population, delayed_rows)
    core = Core(table, layout, selector, jnp.zeros((), jnp.int32), signature)
    return Buffer(Router((as_carry(core),)))


def _rounded(
    capacity: Any, num_envs: Any, period: int, needed: int, purpose: str
) -> tuple[int, int]:
    """The capacity, rounded up to whole lanes, and the checked `num_envs`."""
    capacity = arguments.integer(capacity, "capacity")
    num_envs = arguments.integer(num_envs, "num_envs")
    rows = ceil_div(capacity, num_envs * period) * period
    if rows < needed:
        raise ValueError(
            f"capacity {capacity:,} leaves {rows} rows for each of {num_envs} environments, but "
            f"{purpose} need {needed}. Make it at least {needed * num_envs:,}."
        )
    return arguments.integer(rows * num_envs, "capacity, once rounded up,"), num_envs
