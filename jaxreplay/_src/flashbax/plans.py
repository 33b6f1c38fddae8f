"""What flashbax's functions do, as calls to our buffers. A plan's methods make up a bundle."""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.constructors import item_buffer, sequence_buffer
from jaxreplay._src.flashbax import arrays, records
from jaxreplay._src.flashbax.states import (
    PrioritisedTrajectoryBufferState,
    State,
    TrajectoryBufferState,
    TrajectoryQueueState,
    held_steps,
    holds_buffer,
)
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.base import Sampler
from jaxreplay._src.sampling.proportional import Proportional
from jaxreplay._src.sampling.uniform import Uniform


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """A constructor's checked arguments. Once a state exists, its own sizes count instead."""

    envs: int
    time: int  # the length of flashbax's ring
    least: int  # the steps of each environment that `can_sample` waits for
    batched: bool = True  # what is added has an axis of environments,
    timed: bool = True  # and then one of time

    @property
    def state_type(self) -> type[State]:
        raise NotImplementedError

    @property
    def window(self) -> tuple[int, int] | None:
        """The length and period of the buffer's windows, or None if it holds items."""
        return None

    def resized(self, envs: int, time: int) -> Self:
        """The plan for a state that holds `[envs, time]` steps."""
        return dataclasses.replace(self, envs=envs, time=time)

    def _empty(self, example: PyTree) -> Buffer:
        raise NotImplementedError

    def init(self, experience: PyTree) -> Any:
        """An empty state, for steps shaped like `experience`, which has no batch axes."""
        return self.state_type(self._empty(experience), self.time)

    def add(self, state: Any, batch: PyTree) -> Any:
        """Store `batch`, evicting the oldest steps. Donate the state to write in place."""
        if is_plain := self._is_plain(state):
            example = Spec.of(arrays.step_of(state.experience))
            lanes = arrays.get_tree_shape_prefix(state.experience)[0]
        else:
            rows.require_unstacked(self._checked(state).buffer)
            example, lanes = (own := rows.settings(state.buffer)[0]).example, own.num_envs
        spec, envs = self._step(example, lanes)
        batch, shape = spec.conform(batch, "batch")
        wanted = [envs or "batch"] * self.batched + ["time"] * self.timed
        if len(shape) != len(wanted) or (self.batched and envs not in (None, shape[0])):
            raise ValueError(
                f"batch has the leading axes {list(shape)}, but this buffer adds "
                f"[{', '.join(map(str, wanted))}]. Environments come before time, and the example "
                f"that init got must be one step of one environment. Reshape the batch, or change "
                f"the constructor's add_batch_size, add_batches or add_sequences."
            )
        steps = jax.tree.map(self._arranged, batch)
        if not is_plain:
            return state.replace(buffer=state.buffer.add(steps))
        if envs is None:  # Items go one after another into the only lane.
            steps = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[len(shape) :]), steps)
        return arrays.add(state, steps)

    def can_sample(self, state: Any) -> Array:
        """Whether the state has reached the minimum length, or is full."""
        if self._is_plain(state):
            return jnp.logical_or(state.is_full, held_steps(state) >= self.least)
        return held_steps(self._checked(state)) >= min(self.least, state.max_length_time_axis)

    def _is_plain(self, state: Any) -> bool:
        """Whether `state` is plain arrays that this plan can work on."""
        if holds_buffer(state) or self.state_type is not TrajectoryBufferState:
            return False
        return all(hasattr(state, x) for x in arrays.FIELDS) and not hasattr(
            state, "sum_tree_state"
        )

    def _step(self, example: Spec, lanes: int) -> tuple[Spec, int | None]:
        """One step of one environment, and how many of these an add takes, if that is fixed."""
        raise NotImplementedError

    def _arranged(self, leaf: Any) -> Any:
        """An added leaf with the axes `[time, env]`."""
        leaf = leaf if self.batched else leaf[None]
        return jnp.swapaxes(leaf, 0, 1) if self.timed else leaf[None]

    def _checked(self, state: Any) -> State:
        if not holds_buffer(state):
            raise TypeError(
                f"state must come from this buffer's init, got a {type(state).__module__}."
                f"{type(state).__name__}. Only a uniform buffer takes a state of plain arrays. "
                f"Convert others with from_state(state, buffer), and wrap a jaxreplay buffer with "
                f"state.replace(buffer=...)."
            )
        (own,) = rows.settings(state.buffer)
        window = (own.length, own.period) if own.storage == "sequences" else None
        kind = next(x for x in type(state).__mro__ if x.__module__ == State.__module__)
        if (kind, window) != (self.state_type, self.window):
            raise ValueError(
                f"state is a {_describe(type(state), window)}, but this buffer takes a "
                f"{_describe(self.state_type, self.window)}. Use the buffer that made the state, "
                f"or copy its data with from_state(state, buffer)."
            )
        return state


def _describe(state_type: type, window: tuple[int, int] | None) -> str:
    held = "items" if window is None else f"windows of length {window[0]} and period {window[1]}"
    return f"{state_type.__name__} of {held}"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ReplayPlan(Plan):
    """Examples are drawn at random, and stay."""

    batch_size: int
    sampler: Sampler = dataclasses.field(default_factory=Uniform)

    SAMPLES: ClassVar[tuple[Any, Any]] = (
        records.TrajectoryBufferSample,
        records.PrioritisedTrajectoryBufferSample,
    )

    @property
    def prioritised(self) -> bool:
        return isinstance(self.sampler, Proportional)

    @property
    def state_type(self) -> type[State]:
        return PrioritisedTrajectoryBufferState if self.prioritised else TrajectoryBufferState

    def sample(
        self,
        state: Any,
        rng_key: Array,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        period: int | None = None,
    ) -> Any:
        """Draw a batch, with replacement. The options replace the constructor's for this call."""
        size = (
            self.batch_size if batch_size is None else arguments.integer(batch_size, "batch_size")
        )
        own = self.window or (1, 1)
        window = (
            own[0]
            if sequence_length is None
            else arguments.integer(sequence_length, "sequence_length"),
            own[1] if period is None else arguments.integer(period, "period"),
        )
        if window != own and (self.prioritised or type(self) is not TrajectoryPlan):
            raise TypeError(
                "only a uniform trajectory buffer can sample with another sequence_length or "
                "period. Make a buffer with those, and call from_state(state, buffer)."
            )
        if self._is_plain(state) or (window != own and self._checked(state)):
            data = arrays.sample(state, rng_key, size, *window)
            data = data if self.window else jax.tree.map(lambda x: x[:, 0], data)
            return self.SAMPLES[0](self._experience(data))
        batch = self._checked(state).buffer.sample(rng_key, size, normalize=None)
        experience, (plain, prioritised) = self._experience(batch.data), self.SAMPLES
        if self.prioritised:
            return prioritised(experience, batch.index.slot, batch.probability)
        return plain(experience)

    def set_priorities(self, state: Any, indices: Any, priorities: Any) -> Any:
        """Set the priorities of whatever can be drawn at `indices` now."""
        buffer = self._checked(state).buffer
        return state.replace(buffer=buffer.update_priorities(buffer.index_of(indices), priorities))

    def _experience(self, data: PyTree) -> PyTree:
        return data


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ItemPlan(ReplayPlan):
    """Everything goes into one ring, in the order of its axes."""

    def resized(self, envs: int, time: int) -> Self:
        return super().resized(1, envs * time)

    def _empty(self, example: PyTree) -> Buffer:
        return item_buffer(example, self.time, sampler=self.sampler)

    def _step(self, example: Spec, lanes: int) -> tuple[Spec, None]:
        return example, None

    def _arranged(self, leaf: Any) -> Any:
        return leaf


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class TrajectoryPlan(ReplayPlan):
    length: int
    period: int

    @property
    def window(self) -> tuple[int, int]:
        return self.length, self.period

    def _empty(self, example: PyTree) -> Buffer:
        # In a shorter lane, there would be moments when no window is whole.
        lane = max(self.time, self.length + self.period - 1)
        return sequence_buffer(
            example,
            lane * self.envs,
            num_envs=self.envs,
            length=self.length,
            period=self.period,
            sampler=self.sampler,
        )

    def _step(self, example: Spec, lanes: int) -> tuple[Spec, int]:
        return example, lanes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PairPlan(TrajectoryPlan):
    length: int = 2
    period: int = 1

    SAMPLES = records.TransitionSample, records.PrioritisedTransitionSample

    def _experience(self, data: PyTree) -> PyTree:
        first, second = jax.tree.map(lambda x: x[:, 0], data), jax.tree.map(lambda x: x[:, 1], data)
        return records.ExperiencePair(first, second)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class QueuePlan(Plan):
    """An item is one step of all the environments. A sample takes `least` of them."""

    room: int  # the steps that `can_add` asks space for

    @property
    def state_type(self) -> type[State]:
        return TrajectoryQueueState

    def sample(self, state: Any) -> tuple[Any, records.TrajectoryQueueSample]:
        """The state without its oldest steps, and those steps."""
        buffer, batch = self._checked(state).buffer.pop(self.least)
        steps = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), batch.data)
        return state.replace(buffer=buffer), records.TrajectoryQueueSample(steps)

    def can_add(self, state: Any) -> Array:
        """Whether an add would leave every unread step in place."""
        return held_steps(self._checked(state)) + self.room <= state.max_length_time_axis

    def _empty(self, example: PyTree) -> Buffer:
        spec = Spec.of(example)
        step = (jax.ShapeDtypeStruct((self.envs, *x.shape), x.dtype) for x in spec.leaves)
        return item_buffer(spec.unflatten(step), self.time)

    def _step(self, example: Spec, lanes: int) -> tuple[Spec, int]:
        leaves = tuple(x._replace(shape=x.shape[1:]) for x in example.leaves)
        return Spec(example.structure, leaves), example.leaves[0].shape[0]
