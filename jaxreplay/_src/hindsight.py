"""Hindsight relabelling, from `steps_left`, `ahead` and the engine's sum of rewards."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.inputs.spec import Spec, named_leaves
from jaxreplay._src.records import Batch, PyTree
from jaxreplay._src.xla.indexing import iota
from jaxreplay._src.xla.selects import align, select

GoalFunction = Callable[..., Any]


def hindsight(
    buffer: Buffer,
    batch: Batch,
    key: Array,
    reward_fn: GoalFunction,
    *,
    strategy: Literal["future", "final"] = "future",
    probability: ArrayLike = 0.8,
    achieved: str = "achieved_goal",
    desired: str = "desired_goal",
    terminal_fn: GoalFunction | None = None,
    gamma: ArrayLike | None = None,
    n_step: ArrayLike | None = None,
    with_step: bool = False,
) -> Batch:
    """Give some of a batch's transitions a goal that their own episode went on to reach.

    Their reward, discount and `next_obs` are made anew together. From Andrychowicz et al. 2017,
    "Hindsight Experience Replay".

    Args:
        buffer: A transition buffer with `keep_final_obs=True`, or a mixture of such.
        batch: Drawn from it.
        key: A PRNG key.
        reward_fn: `(achieved, desired) -> reward` for one step of one example. It gets what was
            achieved after that step, and single goals even where observations are stacked. The new
            goal is then stacked as the actor would have seen it.
        strategy: `"future"` takes the goal from any later step, and `"final"` from the last stored.
        probability: The share of rows to relabel.
        achieved: The path of what an observation has achieved, such as `"goals.achieved"`.
        desired: The path of its goal.
        terminal_fn: Like `reward_fn`, but says whether the step ends the episode. It replaces the
            stored terminations.
        gamma: Replaces that of the draw, in every row. By default the draw's is kept.
        n_step: Likewise.
        with_step: Give both functions that step's stored `Step` as a third argument, for a reward
            that depends on the action or on extras.

    Example:
        >>> at = lambda x: {"achieved_goal": x, "desired_goal": 0 * x + 9}
        >>> template = jaxreplay.Step(at(0), 0, 0.0, False, False, final_obs=at(0))
        >>> buffer = jaxreplay.transition_buffer(
        ...     template, 8, num_envs=1, autoreset="same_step", keep_final_obs=True)
        >>> one, two = jnp.array([1]), jnp.array([2])
        >>> buffer = buffer.add(jaxreplay.Step(at(one), [0], [0.0], [False], [True], at(two)))
        >>> key = jax.random.key(0)
        >>> batch = buffer.sample(key, 1)
        >>> t = jaxreplay.hindsight(buffer, batch, key, jnp.equal, probability=1).data
        >>> t.obs["desired_goal"].item(), t.reward.item()
        (2, 1.0)
    """
    index, old = batch.index, batch.data
    left = buffer.steps_left(index)
    pools = list(buffer.pools.values()) if isinstance(buffer, Mixture) else [buffer]
    if not all(pool.keep_final_obs for pool in pools):
        raise ValueError(
            "hindsight needs the observation after an episode's last step, which may be the goal. "
            "Build the buffer with keep_final_obs=True."
        )
    if strategy not in ("future", "final"):
        raise ValueError(f"strategy must be 'future' or 'final', got {strategy!r}.")
    _check_range(probability, "probability", 0, 1)
    _check_range(gamma, "gamma", 0, 1)
    _check_range(n_step, "n_step", 1, min(pool.n_step for pool in pools))

    def of_the_draw(name: str) -> Array:
        """For each row, the gamma or the n_step that it was drawn under."""
        if (given := getattr(batch, name)) is not None:
            return given
        own = [getattr(pool, name) for pool in pools]
        return functools.reduce(
            lambda x, i: jnp.where(index.pool == i, own[i], x),
            range(1, len(pools)),
            jnp.broadcast_to(own[0], left.shape),
        )

    drawn = of_the_draw("gamma").astype(jnp.float32), of_the_draw("n_step").astype(jnp.int32)
    gammas, n_steps = (
        own if given is None else jnp.full_like(own, given)
        for own, given in zip(drawn, (gamma, n_step), strict=True)
    )

    choice_key, offset_key = jax.random.split(key)
    chosen = batch.valid & (left > 0) & (jax.random.uniform(choice_key, left.shape) < probability)
    offset = left
    if strategy == "future":
        bits = jax.random.bits(offset_key, left.shape, jnp.uint32)
        offset = 1 + (bits % jnp.maximum(left, 1).astype(jnp.uint32)).astype(jnp.int32)
    achieved_frames = _frames(buffer, old.obs, achieved, "achieved")
    desired_frames = _frames(buffer, old.obs, desired, "desired")

    def reached(obs: PyTree) -> PyTree:
        """What `obs` has achieved, which in a stack is the newest frame."""
        stacks = _at(obs, achieved, "achieved")
        return jax.tree.map(lambda x, k: x[..., -1] if k else x, stacks, achieved_frames)

    goal = reached(buffer.ahead(index, offset).data.obs)
    _check_goal(goal, _at(old.obs, desired, "desired"), desired_frames, desired)

    def with_goal(obs: PyTree, steps_later: Array | int) -> PyTree:
        """`obs` as the actor would have seen it under the new goal, padding included."""

        def stacked(single: Array, frames: int) -> Array:
            if not frames:
                return single
            stack = jnp.repeat(single[..., None], frames, -1)
            shown = align(state.unpadded_frames(buffer, index) + steps_later, stack)
            back = jnp.broadcast_to(jnp.flip(iota(frames)), stack.shape)
            return jnp.where(back < shown, stack, jnp.zeros_like(stack))

        return _with(obs, desired, jax.tree.map(stacked, goal, desired_frames))

    # Replay the next steps under the new goal. Their axis follows the batch's.
    longest, axis = max(pool.n_step for pool in pools), left.ndim
    offsets = jnp.broadcast_to(jnp.arange(longest, dtype=jnp.int32), (*left.shape, longest))
    steps, after = (buffer.ahead(index, x).data for x in (offsets, offsets + 1))

    def each_step(function: GoalFunction, name: str, like: Any) -> Any:
        def one(outcome: Any, goal: Any, step: Any) -> Any:
            try:
                result = function(outcome, goal, step) if with_step else function(outcome, goal)
            except jax.errors.JAXTypeError as error:
                raise TypeError(
                    f"{name} gets traced JAX arrays. Write it with jax.numpy in place of NumPy, "
                    f"and jnp.where in place of `if`."
                ) from error
            wanted = jax.tree.map(lambda x: x.shape[axis + 1 :], like)
            if (came := jax.tree.map(jnp.shape, result)) != wanted:
                raise ValueError(f"{name} is for one step: expected shape {wanted}, got {came}.")
            return jax.tree.map(lambda x, y: jnp.asarray(x).astype(y.dtype), result, like)

        mapped = jax.vmap(one, (0, None, 0))
        for _ in range(axis):
            mapped = jax.vmap(mapped)
        return mapped(reached(after.obs), goal, steps)

    terminal = steps.terminated
    if terminal_fn is not None:
        terminal = select(chosen, each_step(terminal_fn, "terminal_fn", terminal), terminal)
    first_end = jnp.where(terminal, offsets + 1, longest + 1).min(-1)
    taken = jnp.minimum(jnp.minimum(left, first_end), n_steps)

    rewards = select(chosen, each_step(reward_fn, "reward_fn", steps.reward), steps.reward)
    per_row = rewards, steps.discount, offsets < taken[..., None], taken < first_end, gammas
    flat = jax.tree.map(lambda x: x.reshape(left.size, *x.shape[axis:]), per_row)
    reward, discount = jax.tree.map(
        lambda x: x.reshape(left.shape + x.shape[1:]), state.returns(*flat)
    )
    new = old.replace(
        reward=reward, discount=discount, next_obs=buffer.ahead(index, taken).data.obs
    )
    if gamma is not None or n_step is not None:  # The rows that keep their goal must follow too.
        differs = (gammas != drawn[0]) | (n_steps != drawn[1])
        old = select(differs & batch.valid & (left > 0), new, old)
    new = new.replace(obs=with_goal(new.obs, 0), next_obs=with_goal(new.next_obs, taken))
    return batch.replace(
        data=select(chosen, new, old),
        gamma=None if batch.gamma is None else gammas,
        n_step=None if batch.n_step is None else n_steps,
    )


def _frames(buffer: Buffer, obs: PyTree, path: str, argument: str) -> PyTree:
    """For each leaf of `obs` under `path`, how many frames it stacks, or 0."""
    structure = jax.tree.structure(obs)
    first, *others = (
        _at(jax.tree.unflatten(structure, [k or 0 for k in pool.frame_stack]), path, argument)
        for pool in state.config_of(buffer).pools
    )
    if any(other != first for other in others):
        raise ValueError(f"the pools must have the same frame_stack for {path!r}.")
    return first


def _check_goal(goal: PyTree, desired: PyTree, frames: PyTree, path: str) -> None:
    single = jax.tree.map(lambda x, k: x[..., -1] if k else x, desired, frames)
    if (came := Spec.of(goal)) != (wanted := Spec.of(single)):
        raise ValueError(f"what is achieved must be like the goal {path!r}, {wanted}, got {came}.")


def _check_range(value: Any, name: str, low: int, high: int) -> None:
    known = value is not None and not isinstance(value, jax.core.Tracer)
    if known and (jnp.ndim(value) or not low <= float(value) <= high):
        raise ValueError(f"{name} must be a scalar from {low} to {high}, got {value}.")


def _at(obs: PyTree, path: str, argument: str) -> PyTree:
    """The part of `obs` at a dotted `path`."""
    Spec.of(obs).find(path, argument)
    for name in path.split("."):
        obs = dict(named_leaves(obs, lambda x, parent=obs: x is not parent))[name]
    return obs


def _with(obs: PyTree, desired: str, goal: PyTree) -> PyTree:
    """`obs`, with `goal` at the path `desired`."""
    spec, leaves = Spec.of(obs), jax.tree.leaves(obs)
    new = dict(zip(spec.find(desired, "desired"), jax.tree.leaves(goal), strict=True))
    return spec.unflatten(new.get(i, leaf) for i, leaf in enumerate(leaves))
