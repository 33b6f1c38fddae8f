"""The bundles of functions and the samples, under flashbax's names."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from flax import struct
from jax import Array

Experience = TypeVar("Experience")
BufferState = TypeVar("BufferState")
BufferSample = TypeVar("BufferSample")
Indices = Priorities = Probabilities = Array


class Record(struct.PyTreeNode):
    """Its fields can also be read by name, as in `sample["experience"]`.

    A subclass lists `Generic` first, since flax 0.10 would not let it see the new class otherwise.
    """

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        return not name.startswith("_") and name in self.__dataclass_fields__


class ExperiencePair(NamedTuple, Generic[Experience]):
    """Two consecutive steps of one environment, even if an episode ended between them."""

    first: Experience  # [batch, ...]
    second: Experience  # [batch, ...]


class TrajectoryBufferSample(Generic[Experience], Record):
    """Windows or items."""

    experience: Experience  # [batch, length, ...] or [batch, ...]


class PrioritisedTrajectoryBufferSample(TrajectoryBufferSample[Experience]):
    """Windows or items, with their slots and the chance that each had of being drawn."""

    indices: Array  # int32[batch]
    probabilities: Array  # float32[batch]


class TransitionSample(Generic[Experience], Record):
    """Pairs of steps."""

    experience: ExperiencePair[Experience]


class PrioritisedTransitionSample(TransitionSample[Experience]):
    """Pairs of steps, with their slots and the chance that each had of being drawn."""

    indices: Array  # int32[batch]
    probabilities: Array  # float32[batch]


class TrajectoryQueueSample(Generic[Experience], Record):
    """The oldest steps of every environment."""

    experience: Experience  # [env, length, ...]


class Bundle(Generic[Experience, BufferState], Record):
    """Pure functions of a state. `replace` swaps any of them, for a jitted one for instance."""

    init: Callable[[Experience], BufferState] = struct.field(pytree_node=False)
    add: Callable[[BufferState, Experience], BufferState] = struct.field(pytree_node=False)
    can_sample: Callable[[BufferState], Array] = struct.field(pytree_node=False)
    # `from_state` needs the constructor's arguments, whatever has replaced the functions.
    _plan: Any = struct.field(pytree_node=False, default=None, kw_only=True, repr=False)


class TrajectoryBuffer(
    Bundle[Experience, BufferState], Generic[Experience, BufferState, BufferSample]
):
    """The functions of an item, flat or trajectory buffer."""

    sample: Callable[[BufferState, Array], BufferSample] = struct.field(pytree_node=False)


class PrioritisedTrajectoryBuffer(TrajectoryBuffer[Experience, BufferState, BufferSample]):
    """The functions of a prioritised buffer."""

    set_priorities: Callable[[BufferState, Array, Array], BufferState] = struct.field(
        pytree_node=False
    )


class TrajectoryQueue(Bundle[Experience, Any]):
    """The functions of a queue. `sample(state)` returns the new state and the sample."""

    sample: Callable[[Any], tuple[Any, TrajectoryQueueSample]] = struct.field(pytree_node=False)
    can_add: Callable[[Any], Array] = struct.field(pytree_node=False)


class Mixer(Record):
    """Functions of a sequence of states, one for each of the mixer's buffers."""

    sample: Callable[[Any, Array], Any] = struct.field(pytree_node=False)
    can_sample: Callable[[Any], Array] = struct.field(pytree_node=False)
