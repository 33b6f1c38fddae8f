"""flashbax's constructors: each checks its arguments, and bundles the methods of a plan."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jaxreplay._src.flashbax.plans import Plan
from jaxreplay._src.flashbax.records import (
    PrioritisedTrajectoryBuffer,
    TrajectoryBuffer,
    TrajectoryQueue,
)
from jaxreplay._src.inputs.arguments import MAX_BATCH_SIZE, integer, real
from jaxreplay._src.sampling.proportional import Proportional


def make_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
) -> TrajectoryBuffer:
    """The functions of a buffer of independent items, over `item_buffer`.

    Args:
        max_length: How many items fit.
        min_length: How many `can_sample` waits for.
        sample_batch_size: The items in a sample.
        add_sequences: What is added has an axis of time.
        add_batches: What is added has a batch axis, of any size, before any axis of time.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 1, 2)
        >>> state = buffer.add(buffer.init(0), 7)
        >>> buffer.sample(state, jax.random.key(0)).experience.tolist()
        [7, 7]
    """
    time = integer(max_length, "max_length")
    least = _at_most(_whole(min_length, math.ceil), "min_length", time, "max_length", low=0)
    plan = Plan(
        "items",
        envs=1,
        time=time,
        least=max(1, least),
        batch_size=_batch_size(sample_batch_size, time),
        batched=bool(add_batches),
        timed=bool(add_sequences),
    )
    return TrajectoryBuffer(**_functions(plan))


def make_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
) -> TrajectoryBuffer:
    """The functions of a buffer that yields pairs of consecutive steps, over `sequence_buffer`.

    Args:
        max_length: Steps over all environments, rounded down to a multiple of their number.
        min_length: `can_sample` waits for more steps than this, over all environments.
        sample_batch_size: The pairs in a sample.
        add_sequences: What is added has an axis of time, after any axis of environments.
        add_batch_size: How many environments add together. None: one, without an axis.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(8, 1, 1, add_sequences=True)
        >>> state = buffer.add(buffer.init(0), jnp.array([3, 4]))
        >>> pair = buffer.sample(state, jax.random.key(0)).experience
        >>> pair.first.item(), pair.second.item()
        (3, 4)
    """
    envs = 1 if add_batch_size is None else integer(add_batch_size, "add_batch_size")
    size = integer(max_length, "max_length")
    if size < 2 * envs:
        raise ValueError(
            f"max_length is {size:,}, but a pair of steps for each of {envs} environments needs "
            f"{2 * envs:,}. Make it at least that."
        )
    time, limit = size // envs, "one less than the steps that max_length holds"
    least = _at_most(_whole(min_length, math.floor), "min_length", time * envs - 1, limit, low=0)
    plan = Plan(
        "pairs",
        envs=envs,
        time=time,
        least=max(2, least // envs + 1),
        window=(2, 1),
        batch_size=_batch_size(sample_batch_size, size),
        batched=add_batch_size is not None,
        timed=bool(add_sequences),
    )
    return TrajectoryBuffer(**_functions(plan))


def make_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
) -> TrajectoryBuffer:
    """The functions of a buffer from `[env, time]` steps to windows, over `sequence_buffer`.

    Args:
        add_batch_size: How many environments add together.
        sample_batch_size: The windows in a sample.
        sample_sequence_length: The steps in a window.
        period: A window starts at every `period`-th step.
        min_length_time_axis: The steps of each environment that `can_sample` waits for; a whole
            window in any case.
        max_size: Steps over all environments, rounded down to a multiple of their number.
        max_length_time_axis: The steps of each environment that fit. Give this or `max_size`.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_trajectory_buffer(1, 1, 3, 1, 3, max_length_time_axis=8)
        >>> state = buffer.add(buffer.init(0), jnp.array([[4, 5, 6]]))
        >>> buffer.sample(state, jax.random.key(0)).experience.tolist()
        [[4, 5, 6]]
    """
    if (max_size is None) == (max_length_time_axis is None):
        raise ValueError(
            "give exactly one of max_size, for the steps of all environments, and "
            "max_length_time_axis, for those of each."
        )
    envs, time, limit = _extent(add_batch_size, max_length_time_axis, max_size)
    length = _at_most(sample_sequence_length, "sample_sequence_length", time, limit)
    least = _at_most(
        _whole(min_length_time_axis, math.ceil), "min_length_time_axis", time, limit, low=0
    )
    plan = Plan(
        "windows",
        envs=envs,
        time=time,
        least=max(length, least),
        batch_size=integer(sample_batch_size, "sample_batch_size", high=MAX_BATCH_SIZE),
        window=(length, integer(period, "period")),
    )
    return TrajectoryBuffer(**_functions(plan))


def make_prioritised_item_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batches: bool = False,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """`make_item_buffer`, drawing in proportion to `priority ** priority_exponent`.

    A new example gets the largest priority set so far, or 1 if that is more. `device` is ignored.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_prioritised_item_buffer(8, 1, 4, True, priority_exponent=1)
        >>> state = buffer.add(buffer.init(0), jnp.array([10, 20]))
        >>> state = buffer.set_priorities(state, jnp.array([1]), jnp.array([3.0]))
        >>> sorted(buffer.sample(state, jax.random.key(0)).probabilities.tolist())
        [0.25, 0.75, 0.75, 0.75]
    """
    plain = make_item_buffer(max_length, min_length, sample_batch_size, add_sequences, add_batches)
    return _prioritised(plain._plan, priority_exponent)


def make_prioritised_flat_buffer(
    max_length: int,
    min_length: int,
    sample_batch_size: int,
    add_sequences: bool = False,
    add_batch_size: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """`make_flat_buffer`, with priorities as in `make_prioritised_item_buffer`."""
    plain = make_flat_buffer(
        max_length, min_length, sample_batch_size, add_sequences, add_batch_size
    )
    return _prioritised(plain._plan, priority_exponent)


def make_prioritised_trajectory_buffer(
    add_batch_size: int,
    sample_batch_size: int,
    sample_sequence_length: int,
    period: int,
    min_length_time_axis: int,
    max_size: int | None = None,
    max_length_time_axis: int | None = None,
    priority_exponent: float = 0.6,
    device: str = "cpu",
) -> PrioritisedTrajectoryBuffer:
    """`make_trajectory_buffer`, with priorities as in `make_prioritised_item_buffer`.

    The time axis is rounded down to a multiple of `period`.
    """
    plan = make_trajectory_buffer(
        add_batch_size,
        sample_batch_size,
        sample_sequence_length,
        period,
        min_length_time_axis,
        max_size,
        max_length_time_axis,
    )._plan
    length, period = plan.window
    time = plan.time - plan.time % period
    limit = "the time axis, rounded down to a multiple of period"
    _at_most(length, "sample_sequence_length", time, limit)
    return _prioritised(plan.resized(plan.envs, time), priority_exponent)


def make_trajectory_queue(
    max_length_time_axis: int,
    add_batch_size: int,
    add_sequence_length: int,
    sample_sequence_length: int,
    max_size: int | None = None,
) -> TrajectoryQueue:
    """The functions of a first-in, first-out queue of `[env, time]` steps, over `item_buffer`.

    Args:
        max_length_time_axis: The steps of each environment that fit.
        add_batch_size: How many environments add together.
        add_sequence_length: The steps that `can_add` asks space for.
        sample_sequence_length: The steps of each environment that a sample removes.
        max_size: Steps over all environments. If given, it replaces `max_length_time_axis`.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> queue = fbx.make_trajectory_queue(4, 1, 3, 2)
        >>> state, sample = queue.sample(queue.add(queue.init(0), jnp.array([[4, 5, 6]])))
        >>> sample.experience.tolist(), bool(queue.can_sample(state)), bool(queue.can_add(state))
        ([[4, 5]], False, True)
    """
    envs, time, limit = _extent(add_batch_size, max_length_time_axis, max_size)
    plan = Plan(
        "queue",
        envs=envs,
        time=time,
        least=_at_most(sample_sequence_length, "sample_sequence_length", time, limit),
        room=_at_most(add_sequence_length, "add_sequence_length", time, limit),
    )
    return TrajectoryQueue(**_functions(plan), can_add=plan.can_add)


def _functions(plan: Plan) -> dict[str, Any]:
    sample = plan.pop if plan.yields == "queue" else plan.sample
    return dict(init=plan.init, add=plan.add, sample=sample, can_sample=plan.can_sample, _plan=plan)


def _prioritised(plan: Plan, exponent: float) -> PrioritisedTrajectoryBuffer:
    real(exponent, "priority_exponent", high=1)
    # flashbax's users add their own epsilon.
    plan = dataclasses.replace(plan, sampler=Proportional(exponent, epsilon=0.0))
    return PrioritisedTrajectoryBuffer(**_functions(plan), set_priorities=plan.set_priorities)


def _extent(envs: Any, time: Any, max_size: Any) -> tuple[int, int, str]:
    """The environments, the length of the time axis, and the arguments that set that length."""
    envs = integer(envs, "add_batch_size")
    if max_size is None:
        return envs, integer(time, "max_length_time_axis"), "max_length_time_axis"
    return envs, integer(max_size, "max_size") // envs, "max_size // add_batch_size"


def _batch_size(value: Any, max_length: int) -> int:
    size = integer(value, "sample_batch_size", high=MAX_BATCH_SIZE)
    return _at_most(size, "sample_batch_size", max_length, "max_length")


def _whole(threshold: Any, rounded: Callable[[float], int]) -> Any:
    """flashbax only compares with a minimum length, so agents pass the result of a division."""
    return (
        rounded(threshold)
        if isinstance(threshold, float) and math.isfinite(threshold)
        else threshold
    )


def _at_most(value: Any, name: str, high: int, limit: str, low: int = 1) -> int:
    number = integer(value, name, low)
    if number > high:
        raise ValueError(
            f"{name} is {number:,}, but can be at most {high:,}: {limit}. Lower it, or make the "
            f"buffer larger."
        )
    return number
