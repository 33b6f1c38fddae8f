"""States: each holds one of our buffers, and works out flashbax's fields from it."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.flashbax.records import Experience, Record
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.ring import Ring
from jaxreplay._src.xla.arrays import iota


def _derived(method: Callable[[Any], Any]) -> Any:
    """A property that also serves a stack of states, as `vmap` and `pmap` return them."""

    @functools.wraps(method)
    def read(state: "State") -> Any:
        each = method
        for _ in state.buffer._router.stacked_axes:
            each = jax.vmap(each)
        return each(state)

    return property(jax.jit(read), doc=method.__doc__)


class State(Generic[Experience], Record):
    """What buffers and queues share.

    Attributes:
        buffer: The jaxreplay buffer. Put a changed one back with `state.replace(buffer=...)`.
        max_length_time_axis: The length of flashbax's ring. The buffer's own may be longer.
    """

    buffer: Buffer
    max_length_time_axis: int = struct.field(pytree_node=False)

    def __new__(cls, *args: Any, **fields: Any) -> Self:
        # `replace` comes through here too.
        if derived := fields.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(
                f"{', '.join(sorted(derived))} cannot be set: a state holds only `buffer`. To make "
                f"a state from arrays, call from_state(dict(experience=..., current_index=..., "
                f"is_full=...), buffer). To change or empty one, pass state.buffer.update_data(...)"
                f" or state.buffer.clear() to state.replace(buffer=...)."
            )
        return super().__new__(cls)

    @_derived
    def is_full(self) -> Array:
        """Whether `max_length_time_axis` steps are held."""
        return self._held >= self.max_length_time_axis

    @_derived
    def _held(self) -> Array:
        """The steps of each environment. No data enters it, so `vmap` leaves it unbatched."""
        return jnp.minimum(self._rings.held.min(), self.max_length_time_axis)

    @property
    def _rings(self) -> Ring:
        """One for each environment, or a single one of items."""
        return jax.tree.map(lambda x: x.reshape(-1, 1), self.buffer._router.cores[0].layout.ring)

    @property
    def _heads(self) -> Array:
        """Where each ring's head would be, if it were as long as flashbax's."""
        ring, length = self._rings, self.max_length_time_axis
        gained = ring.laps % length * (ring.length - length) % length
        return (gained.astype(jnp.int32) + ring.head) % length

    def _stored(self) -> PyTree:
        """The `[ring, position]` rows, each at the position that flashbax would give it."""
        ring, length = self._rings, self.max_length_time_axis
        age = (self._heads - 1 - iota(length)[None]) % length
        rows = iota(len(age))[:, None] * ring.length + ring.wrap(ring.head - 1 - age)
        return self.buffer._router.cores[0].table.read(rows)


class TrajectoryBufferState(State[Experience]):
    """The state of an item, flat or trajectory buffer."""

    @_derived
    def experience(self) -> PyTree:
        """A copy of the data, `[env, max_length_time_axis, ...]`; zeros where none came yet."""
        return self._stored()

    @_derived
    def current_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return self._heads[0, 0]


class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """The state of a prioritised buffer."""

    @_derived
    def running_index(self) -> Array:
        """How many steps each environment has added."""
        ring = self._rings
        return (ring.laps.astype(jnp.int32) * ring.length + ring.head)[0, 0]

    @property
    def sum_tree_state(self) -> NoReturn:
        raise AttributeError(
            "jaxreplay.flashbax has no sum_tree_state. Read priorities with "
            "state.buffer.priorities(state.buffer.index_of(indices)), and their mean and maximum "
            "with state.buffer.stats()."
        )


class TrajectoryQueueState(State[Experience]):
    """The state of a queue. An item of its buffer is one step of all the environments."""

    @_derived
    def experience(self) -> PyTree:
        """A copy of the data, `[env, max_length_time_axis, ...]`, read or not."""
        return jax.tree.map(lambda x: jnp.swapaxes(x[0], 0, 1), self._stored())

    @_derived
    def write_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return self._rings.head[0, 0]

    @_derived
    def read_index(self) -> Array:
        """The position of the oldest step that has not been sampled."""
        return self._rings.tail[0, 0]
