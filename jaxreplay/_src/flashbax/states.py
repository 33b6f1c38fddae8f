"""States: each holds one of our buffers, and works out flashbax's fields from it."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from operator import is_not
from typing import Any, Generic, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.flashbax.arrays import FIELDS, ArrayState, extent, with_cursors
from jaxreplay._src.flashbax.records import Experience, Record
from jaxreplay._src.records import PyTree
from jaxreplay._src.structures.ring import Ring
from jaxreplay._src.xla.arrays import iota
from jaxreplay._src.xla.compat import trace_of


def _derived(method: Callable[[Any], Any]) -> Any:
    """A property that also serves a stack of states, as `vmap` and `pmap` return them."""

    @functools.wraps(method)
    def read(state: "State") -> Any:
        return rows.Members.of(state.buffer).vmapped(method)(state)

    return property(jax.jit(read), doc=method.__doc__)


class State(Generic[Experience], Record, abc.ABC):
    """What buffers and queues share.

    Attributes:
        buffer: The jaxreplay buffer. Put a changed one back with `state.replace(buffer=...)`.
        max_length_time_axis: The length of flashbax's ring. The buffer's own may be longer.
    """

    buffer: Buffer
    max_length_time_axis: int = struct.field(pytree_node=False)

    def __new__(cls, *args: Any, **fields: Any) -> Any:
        if cls is TrajectoryBufferState and fields.keys() == FIELDS:
            return ArrayState(**fields)
        if derived := fields.keys() - cls.__dataclass_fields__.keys():
            raise TypeError(
                f"{', '.join(sorted(derived))} cannot be set on a {cls.__name__}. Only a uniform "
                f"buffer's state can be made from experience, current_index and is_full. For "
                f"others, call from_state(dict(experience=..., current_index=..., is_full=...), "
                f"buffer). To empty one, use state.replace(buffer=state.buffer.clear())."
            )
        return super().__new__(cls)

    def __getattribute__(self, name: str) -> Any:
        # Every use of a state reads `buffer`, even one that only passes it to a jitted function.
        if name == "buffer" and "_lent" in vars(self):
            experience, as_lent = vars(self)["_lent"]
            leaves, structure = jax.tree.flatten(experience)
            if structure != as_lent[1] or any(map(is_not, leaves, as_lent[0])):
                raise ValueError(
                    "state.experience was edited in place, but it is only a copy of the data. "
                    "Write state = state.replace(experience=edited)."
                )
            del vars(self)["_lent"]
        return super().__getattribute__(name)

    @property
    def experience(self) -> PyTree:
        """A copy of the data, `[env, max_length_time_axis, ...]`; zeros where none came yet.

        The state holds on to it until its next use, to serve further reads and to notice edits.
        """
        experience, (leaves, _) = vars(self).get("_lent", (None, ([], None)))
        if leaves and not any(_is_donated(x) for x in leaves):
            return experience
        stored, experience = jax.tree.leaves(rows.tables(self.buffer))[0], self._experience
        if isinstance(stored, np.ndarray) and not trace_of(jax.tree.leaves(experience)[0]):
            experience = jax.device_get(experience)
        if trace_of(jax.tree.leaves(experience)[0]) is trace_of(stored):  # or it would leak tracers
            vars(self)["_lent"] = experience, jax.tree.flatten(experience)
        return experience

    @_derived
    def _experience(self) -> PyTree:
        (table,), ring = rows.tables(self.buffer), self._rings
        if ring.length != self.max_length_time_axis:
            return table.read(self._rows)
        return jax.tree.map(lambda x: x.reshape(-1, ring.length, *x.shape[1:]), table.whole())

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
        """`[ring, 1]`: one for each environment, or a single one of items."""
        return jax.tree.map(lambda x: x.reshape(-1, 1), rows.ring(self.buffer))

    @property
    def _heads(self) -> Array:
        """Where each ring's head would be, if it were as long as flashbax's."""
        ring, length = self._rings, self.max_length_time_axis
        gained = ring.laps % length * (ring.length - length) % length
        return (gained.astype(jnp.int32) + ring.head) % length

    @property
    def _rows(self) -> Array:
        """`[ring, position]`: the table's row for each position of flashbax's rings."""
        ring, length = self._rings, self.max_length_time_axis
        age = (self._heads - 1 - iota(length)[None]) % length
        return iota(len(age))[:, None] * ring.length + ring.wrap(ring.head - 1 - age)


def _is_donated(x: Any) -> bool:
    return isinstance(x, Array) and not trace_of(x) and x.is_deleted()


def held_steps(state: Any) -> Array:
    """How many steps each environment has, in a state of either kind."""
    return state._held if holds_buffer(state) else extent(state)[1]


def holds_buffer(state: Any) -> bool:
    """False for a state of plain arrays, whether it is ours or flashbax's."""
    return isinstance(state, State) and not isinstance(state, ArrayState)


class TrajectoryBufferState(State[Experience]):
    """The state of an item, flat or trajectory buffer.

    As in flashbax, one can be made from `experience`, `current_index` and `is_full`. It then keeps
    those arrays as they are, and serves any uniform bundle.
    """

    @_derived
    def current_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return self._heads[0, 0]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.replace = _replaced  # type: ignore[method-assign,assignment]


def _replaced(state: Any, **changes: Any) -> Any:
    """A state with other fields. Under priorities, the cursors and the shapes must stay.

    It keeps its buffer, and so its structure, unless the new `experience` is shaped otherwise.
    """
    if "experience" in changes:
        vars(state).pop("_lent", None)
    given = {name: changes.pop(name) for name in FIELDS & changes.keys()}
    state = dataclasses.replace(state, **changes)
    if not given:
        return state
    has_priorities = isinstance(state, PrioritisedTrajectoryBufferState)
    old, new = jax.eval_shape(lambda x: (x._experience, given.get("experience")), state)
    is_alike = new is None or _forms(old) == _forms(new)
    if has_priorities and (given.keys() != {"experience"} or not is_alike):
        return type(state)(**given)  # which explains why not
    if not is_alike:
        return ArrayState(**{x: given[x] if x in given else getattr(state, x) for x in FIELDS})
    members = rows.Members.of(state.buffer)
    for name in given.keys() - {"experience"}:
        given[name] = jnp.broadcast_to(given[name], members.vmapped_axes)
    return state.replace(buffer=jax.jit(members.vmapped(_overwritten))(state, given))


def _forms(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _overwritten(state: Any, given: dict[str, Any]) -> Buffer:
    """The buffer of a state whose fields are as `given`."""
    time, experience = state.max_length_time_axis, given.get("experience")
    if given.keys() != {"experience"}:
        if experience is None and state._rings.length != time:  # The rows move with the cursors.
            experience = state._experience
        index, is_full = (given.get(x, getattr(state, x)) for x in ("current_index", "is_full"))
        written = index + time * jnp.asarray(is_full, bool).astype(jnp.int32)
        state = state.replace(
            buffer=with_cursors(state.buffer, written, jnp.minimum(written, time))
        )
    if experience is None:
        return state.buffer
    return rows.with_tables(
        state.buffer, [rows.tables(state.buffer)[0].write(state._rows, experience)]
    )


# flax gives each class a `replace` of its own, over any that the class defines.
TrajectoryBufferState.replace = _replaced  # type: ignore[method-assign,assignment]
TrajectoryBufferState.register(ArrayState)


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
    def _experience(self) -> PyTree:
        return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), rows.tables(self.buffer)[0].whole())

    @_derived
    def write_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return self._rings.head[0, 0]

    @_derived
    def read_index(self) -> Array:
        """The position of the oldest step that has not been sampled."""
        return self._rings.tail[0, 0]
