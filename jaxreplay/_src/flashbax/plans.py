"""What flashbax's functions do, as calls to our buffers. A plan's methods make up a bundle."""

import dataclasses
import math
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.constructors import item_buffer, sequence_buffer
from jaxreplay._src.flashbax import arrays, records, states
from jaxreplay._src.flashbax.rings import get_tree_shape_prefix, step_of
from jaxreplay._src.flashbax.states import State, held_steps, holds_buffer
from jaxreplay._src.inputs.arguments import integer
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.base import Sampler
from jaxreplay._src.sampling.proportional import Proportional
from jaxreplay._src.sampling.uniform import Uniform


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A constructor's checked arguments. Once a state exists, its own sizes count instead.

    Pairs and windows are kept in a sequence buffer. Items go into one ring, in the order of their
    axes. A queue is an item buffer too, whose item is one step of all the environments.
    """

    yields: Literal["items", "pairs", "windows", "queue"]
    envs: int
    time: int  # the length of flashbax's ring
    least: int  # the steps of each environment that `can_sample` waits for, and `pop` takes
    batch_size: int = 1
    window: tuple[int, int] | None = None  # the length and period of pairs or windows
    sampler: Sampler = dataclasses.field(default_factory=Uniform)
    batched: bool = True  # whether what is added has an axis of environments
    timed: bool = True  # whether it has an axis of time, after that one
    room: int = 0  # the steps that a queue's `can_add` asks space for

    @property
    def prioritised(self) -> bool:
        return isinstance(self.sampler, Proportional)

    @property
    def state_type(self) -> type[State]:
        if self.prioritised:
            return states.PrioritisedTrajectoryBufferState
        is_queue = self.yields == "queue"
        return states.TrajectoryQueueState if is_queue else states.TrajectoryBufferState

    def resized(self, envs: int, time: int) -> Self:
        """The plan for a state that holds `[envs, time]` steps."""
        if self.yields == "items":
            envs, time = 1, envs * time
        return dataclasses.replace(self, envs=envs, time=time)

    def init(self, experience: PyTree) -> Any:
        """An empty state, for steps shaped like `experience`, which has no batch axes."""
        return self.state_type(self._empty(experience), self.time)

    def add(self, state: Any, batch: PyTree) -> Any:
        """Store `batch`, evicting the oldest steps. Donate the state to write in place."""
        step, envs, time = self._sizes(state)
        batch, shape = step.conform(batch, "batch")
        count = self._count_steps(shape, envs)
        if count > time:
            raise ValueError(
                f"batch has {count:,} steps, but the state's time axis holds only {time:,}, so "
                f"the first would be lost. Add it in parts, or make the buffer larger."
            )
        if self.yields != "items":
            batch = jax.tree.map(self._time_first, batch)
        if holds_buffer(state):
            return state.replace(buffer=state.buffer.add(batch))
        if self.yields == "items":  # They go one after another into the only lane.
            batch = jax.tree.map(lambda x: x.reshape(count, 1, *x.shape[len(shape) :]), batch)
        return arrays.add(state, batch)

    def can_sample(self, state: Any) -> Array:
        """Whether the state has reached the minimum length, or is full."""
        if self._is_plain(state):
            return jnp.logical_or(state.is_full, held_steps(state) >= self.least)
        return held_steps(self._checked(state)) >= min(self.least, state.max_length_time_axis)

    def sample(
        self,
        state: Any,
        rng_key: Array,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        period: int | None = None,
    ) -> Any:
        """Draw a batch, with replacement. The options replace the constructor's for this call."""
        size = self.batch_size if batch_size is None else integer(batch_size, "batch_size")
        own = self.window or (1, 1)
        window = (
            own[0] if sequence_length is None else integer(sequence_length, "sequence_length"),
            own[1] if period is None else integer(period, "period"),
        )
        if window != own and (self.prioritised or self.yields != "windows"):
            raise TypeError(
                "only a uniform trajectory buffer can sample with another sequence_length or "
                "period. Make a buffer with those, and call from_state(state, buffer)."
            )
        if not self._is_plain(state):
            buffer = self._checked(state).buffer
            if window == own:
                batch = buffer.sample(rng_key, size, normalize=None)
                return self._sample(batch.data, batch.index.slot, batch.probability)
        data = arrays.sample(state, rng_key, size, *window)
        return self._sample(data if self.window else _step_at(data, 0))

    def set_priorities(self, state: Any, indices: Any, priorities: Any) -> Any:
        """Set the priorities of whatever can be drawn at `indices` now."""
        buffer = self._checked(state).buffer
        return state.replace(buffer=buffer.update_priorities(buffer.index_of(indices), priorities))

    def pop(self, state: Any) -> tuple[Any, records.TrajectoryQueueSample]:
        """The queue's state without its oldest steps, and those steps."""
        buffer, batch = self._checked(state).buffer.pop(self.least)
        steps = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), batch.data)
        return state.replace(buffer=buffer), records.TrajectoryQueueSample(steps)

    def can_add(self, state: Any) -> Array:
        """Whether an add would leave every unread step in place."""
        return held_steps(self._checked(state)) + self.room <= state.max_length_time_axis

    def _empty(self, example: PyTree) -> Buffer:
        if self.yields == "queue":
            spec = Spec.of(example)
            step = (jax.ShapeDtypeStruct((self.envs, *x.shape), x.dtype) for x in spec.leaves)
            example = spec.unflatten(step)
        if self.window is None:
            return item_buffer(example, self.time, sampler=self.sampler)
        length, period = self.window
        # In a shorter lane, there would be moments when no window is whole.
        capacity = self.envs * max(self.time, length + period - 1)
        return sequence_buffer(
            example,
            capacity,
            num_envs=self.envs,
            length=length,
            period=period,
            sampler=self.sampler,
        )

    def _sizes(self, state: Any) -> tuple[Spec, int, int]:
        """One step of one environment, the environments, and the length of the time axis."""
        if self._is_plain(state):
            envs, time = get_tree_shape_prefix(state.experience, 2)
            return Spec.of(step_of(state.experience)), envs, time
        engine.require_unstacked(self._checked(state).buffer)
        (own,) = engine.config_of(state.buffer).pools
        step, envs = own.example, own.num_envs
        if self.yields == "queue":
            leaves = tuple(x._replace(shape=x.shape[1:]) for x in step.leaves)
            step, envs = Spec(step.structure, leaves), step.leaves[0].shape[0]
        return step, envs, state.max_length_time_axis

    def _count_steps(self, shape: Shape, envs: int) -> int:
        """How far an add with these leading axes advances the ring. Raises if they are wrong."""
        has_envs = self.batched and self.yields != "items"
        wanted = [envs if has_envs else "batch"] * self.batched + ["time"] * self.timed
        if len(shape) != len(wanted) or (has_envs and shape[0] != envs):
            raise ValueError(
                f"batch has the leading axes {list(shape)}, but this buffer adds "
                f"[{', '.join(map(str, wanted))}]. Environments come before time, and the template "
                f"that init got must be one step of one environment. Reshape the batch, or change "
                f"the constructor's add_batch_size, add_batches or add_sequences."
            )
        return math.prod(shape[1:] if has_envs else shape)

    def _time_first(self, leaf: Any) -> Any:
        """An added leaf with the axes `[time, env]`."""
        leaf = leaf if self.batched else leaf[None]
        return jnp.swapaxes(leaf, 0, 1) if self.timed else leaf[None]

    def _sample(self, data: PyTree, indices: Any = None, probabilities: Any = None) -> Any:
        """A batch in flashbax's record for it."""
        uniform: Any = records.TrajectoryBufferSample
        prioritised: Any = records.PrioritisedTrajectoryBufferSample
        if self.yields == "pairs":
            uniform, prioritised = records.TransitionSample, records.PrioritisedTransitionSample
            data = records.ExperiencePair(_step_at(data, 0), _step_at(data, 1))
        return prioritised(data, indices, probabilities) if self.prioritised else uniform(data)

    def _is_plain(self, state: Any) -> bool:
        """Whether `state` is plain arrays that this plan can work on."""
        return (
            self.state_type.KIND == "uniform"
            and not holds_buffer(state)
            and all(hasattr(state, name) for name in states.PLAIN_FIELDS)
            and not hasattr(state, "sum_tree_state")
        )

    def _checked(self, state: Any) -> State:
        """`state`, which must hold a buffer of this plan's kind and window."""
        if not holds_buffer(state):
            raise TypeError(
                f"state must come from this buffer's init, got a {type(state).__module__}."
                f"{type(state).__name__}. Only a uniform buffer takes a state of plain arrays. "
                f"Convert others with from_state(state, buffer), and wrap a jaxreplay buffer with "
                f"state.replace(buffer=...)."
            )
        (own,) = engine.config_of(state.buffer).pools
        window = (own.length, own.period) if own.storage == "sequences" else None
        if (state.KIND, window) != (self.state_type.KIND, self.window):
            raise ValueError(
                f"state is a {_describe(type(state), window)}, but this buffer takes a "
                f"{_describe(self.state_type, self.window)}. Use the buffer that made the state, "
                f"or copy its data with from_state(state, buffer)."
            )
        return state


def _step_at(windows: PyTree, position: int) -> PyTree:
    return jax.tree.map(lambda x: x[:, position], windows)


def _describe(state_type: type, window: tuple[int, int] | None) -> str:
    held = "items" if window is None else f"windows of length {window[0]} and period {window[1]}"
    return f"{state_type.__name__} of {held}"
