"""Makes buffers: checks the arguments, and joins a storage to a sampler."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.frames import FrameStack, check_conventions, stacks_of
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.signature import (
    Autoreset,
    ItemSignature,
    Padding,
    SequenceSignature,
    Signature,
    TransitionSignature,
)
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.sampling.base import Sampler
from jaxreplay._src.sampling.uniform import Uniform
from jaxreplay._src.storage.items import Items
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.storage.layout import Layout
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.storage.sequences import Windows
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.transitions import Transitions
from jaxreplay._src.xla.arrays import ceil_div
from jaxreplay._src.xla.compat import manual_axes, vary

_UNIFORM = Uniform()


def item_buffer(example: PyTree, capacity: int, *, sampler: Sampler = _UNIFORM) -> Buffer:
    """An empty buffer of independent items.

    Args:
        example: One item, without batch axes: any pytree of arrays, Python scalars or
            `jax.ShapeDtypeStruct`s. Only its structure, shapes and dtypes matter.
        capacity: How many items fit, up to 2**30.
        sampler: `Uniform()`, `Proportional()` or `RankBased()`.

    Example:
        >>> buffer = jaxreplay.item_buffer({"obs": jnp.zeros(4), "action": 0}, 1000)
        >>> buffer = buffer.add({"obs": jnp.ones((8, 4)), "action": jnp.arange(8)})
        >>> buffer.sample(jax.random.key(0), 32).data["obs"].shape
        (32, 4)
    """
    _check_sampler(sampler)
    spec, capacity = Spec.of(example), arguments.integer(capacity, "capacity")
    table, layout = Table.zeros(spec, capacity), Items(Ring.empty(capacity))
    return _join(table, layout, ItemSignature(spec, capacity), sampler)


def transition_buffer(
    example: Step,
    capacity: int,
    *,
    num_envs: int,
    autoreset: Autoreset,
    n_step: int = 1,
    gamma: Any = 0.99,
    frame_stack: FrameStack = None,
    padding: Padding = "zero",
    sampler: Sampler = _UNIFORM,
) -> Buffer:
    """An empty buffer that takes `Step`s from parallel environments and yields `Transition`s.

    Each observation is stored once. Returns and frame stacks stop at the ends of episodes.

    Args:
        example: One `Step` of one environment, with the optional fields that you will pass.
        capacity: Rows over all environments, rounded up to a multiple of `num_envs`.
        num_envs: The size of the environment axis of what you add.
        autoreset: `"next_step"` if the step after an episode's end only resets the environment
            (Gymnasium's default, envpool, dm_env). `"same_step"` if the step that ends an episode
            returns the next one's first observation (gymnax, Brax, pgx); then pass
            `Step.final_obs`, or each truncated step is only bootstrapped from, not drawn.
        n_step: How many rewards a transition sums.
        gamma: The discount factor. May be traced.
        frame_stack: How many frames to stack on a new last axis of each leaf of the observation,
            or a dict that gives the number for some leaves by path, such as `{"pixels": 4}`.
        padding: What precedes an episode's first frame: `"zero"`, or that frame (`"repeat"`).
        sampler: `Uniform()`, `Proportional()` or `RankBased()`.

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
    _check_sampler(sampler)
    check_conventions(autoreset, padding)
    step = _step_spec(example, autoreset)
    n_step, gamma = arguments.integer(n_step, "n_step"), arguments.real(gamma, "gamma", high=1)
    stacks = stacks_of(Spec.of(example.obs, "example.obs"), frame_stack)
    needed = n_step + max(k or 1 for k in stacks)
    capacity, num_envs = _rounded(
        capacity, num_envs, 1, needed, "n_step and the frames of one stack"
    )
    signature = TransitionSignature(step, capacity, num_envs, autoreset, n_step, stacks, padding)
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
    sampler: Sampler = _UNIFORM,
) -> Buffer:
    """An empty buffer that takes steps from parallel environments and yields windows of them.

    A window is `length` consecutive steps of one environment, and has one priority: at first the
    largest that its steps were added with.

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
        sampler: `Uniform()`, `Proportional()` or `RankBased()`.

    Example:
        >>> buffer = jaxreplay.sequence_buffer(
        ...     {"obs": 0, "done": False}, 100, num_envs=1, length=3, episode_end="done")
        >>> buffer = buffer.add({"obs": [[1], [2], [3]], "done": [[False], [True], [False]]})
        >>> batch = buffer.sample(jax.random.key(0), 1)
        >>> batch.data["obs"].tolist(), batch.in_episode.tolist()
        ([[1, 2, 3]], [[True, True, False]])
    """
    _check_sampler(sampler)
    spec = Spec.of(example)
    length, period = arguments.integer(length, "length"), arguments.integer(period, "period")
    if arguments.choice(within_episode, "within_episode", (True, False)) and episode_end is None:
        raise ValueError("within_episode needs episode_end, the leaf that marks a last step.")
    ends = None if episode_end is None else _end_leaves(spec, episode_end)
    capacity, num_envs = _rounded(capacity, num_envs, period, length, "one window")
    signature = SequenceSignature(spec, capacity, num_envs, length, period, ends, within_episode)
    return _join(*Windows.empty(signature), signature, sampler)


def _check_sampler(sampler: Any) -> None:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be jaxreplay.Uniform(), Proportional() or RankBased(), with the "
            f"parentheses, got {sampler!r}."
        )


def _join(table: Table, layout: Layout, signature: Signature, sampler: Sampler) -> Buffer:
    delayed = signature.capacity if isinstance(layout, Lanes) else 0
    core = Core(
        table, layout, sampler._selector(layout.num_slots, layout.population, delayed), signature
    )
    # Inside shard_map, a buffer is its device's own from the start, as a loop's carry must be.
    return Buffer(Router((vary(core, manual_axes()),)))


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


def _step_spec(example: Any, autoreset: Autoreset) -> Spec:
    """The example's spec, with flags as bool, and rewards and discounts as floats."""
    if not isinstance(example, Step):
        raise TypeError(f"example must be a jaxreplay.Step, got {type(example).__name__}.")
    step = Spec.of(example).abstract()
    scalars = {"terminated": jnp.bool_, "truncated": jnp.bool_}
    if step.discount is not None:
        scalars["discount"] = jnp.float32
    for name in scalars:
        if getattr(getattr(step, name), "shape", None) != ():
            raise ValueError(
                f"example.{name} must be a scalar, got {getattr(step, name)}. The example is one "
                f"step of one environment: try jax.tree.map(lambda x: x[0], step)."
            )
    if not isinstance(step.reward, jax.ShapeDtypeStruct):
        raise TypeError(f"example.reward must be a number or an array, got {step.reward}.")
    obs = Spec.of(step.obs, "example.obs")
    if step.final_obs is not None and autoreset == "next_step":
        raise ValueError(
            "final_obs is for autoreset='same_step'. Under 'next_step' the final observation "
            "arrives as the next step's obs, so leave it out."
        )
    if step.final_obs is not None and Spec.of(step.final_obs, "example.final_obs") != obs:
        raise ValueError(
            f"example.final_obs must match obs: {Spec.of(step.final_obs)} is not {obs}."
        )
    wide = step.reward.dtype == jnp.float64
    return Spec.of(
        step.replace(
            reward=jax.ShapeDtypeStruct(step.reward.shape, jnp.float64 if wide else jnp.float32),
            **{name: jax.ShapeDtypeStruct((), dtype) for name, dtype in scalars.items()},
        )
    )


def _end_leaves(spec: Spec, episode_end: Any) -> tuple[int, ...]:
    paths = episode_end if isinstance(episode_end, list | tuple) else [episode_end]
    found = sorted({i for path in paths for i in spec.find(path, "episode_end")})
    for leaf in (spec.leaves[i] for i in found):
        if leaf.shape:
            raise ValueError(
                f"episode_end needs scalar flags; {leaf.path!r} has shape {leaf.shape}."
            )
    return tuple(found)
