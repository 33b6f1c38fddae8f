"""flashbax's states. A state holds one of our buffers, and works out flashbax's fields from it.

A uniform state that was made from flashbax's three fields holds those arrays instead, and is called
plain. Stored train states name the classes here and their fields, so neither may be renamed.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from operator import is_not
from typing import Any, ClassVar, Generic, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import Array

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.flashbax.records import Experience
from jaxreplay._src.flashbax.rings import cursors, flashbax_head, get_tree_shape_prefix, table_rows
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.compat import trace_of

PLAIN_FIELDS = "experience", "current_index", "is_full"


def _derived(method: Callable[[Any], Any]) -> Any:
    """A field that is computed from the buffer, also for a stack of states as `vmap` returns it.

    A plain state stores the field, and gives it as it is.
    """
    compute = jax.jit(lambda state: engine.Members.of(state.buffer).vmapped(method)(state))

    def read(state: "State") -> Any:
        return compute(state) if holds_buffer(state) else vars(state)[method.__name__]

    return property(read, doc=method.__doc__)


class State(Generic[Experience]):
    """An immutable pytree. A subclass adds fields by annotating them, as in a dataclass.

    Attributes:
        max_length_time_axis: The length of flashbax's ring. The buffer's own may be longer.
    """

    KIND: ClassVar[str]  # A bundle takes only states of its own kind.
    _extra_fields: ClassVar[tuple[str, ...]] = ()
    max_length_time_axis: int

    def __init__(self, *args: Any, **fields: Any) -> None:
        names = "buffer", "max_length_time_axis", *self._extra_fields
        defaults = {x: getattr(self, x) for x in self._extra_fields if hasattr(self, x)}
        fields = defaults | dict(zip(names[: len(args)], args, strict=True)) | fields
        is_plain = self.KIND == "uniform" and fields.keys() == {*PLAIN_FIELDS, *self._extra_fields}
        if not is_plain and fields.keys() != set(names):
            raise TypeError(
                f"a {type(self).__name__} has the fields {', '.join(names)}, so it cannot be made "
                f"from {', '.join(fields) or 'none'}. {_ONLY_UNIFORM}"
            )
        vars(self).update(fields)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._extra_fields += tuple(inspect.get_annotations(cls))
        _register(cls)

    @property
    def buffer(self) -> Buffer:
        """The jaxreplay buffer. Put a changed one back with `state.replace(buffer=...)`."""
        if not holds_buffer(self):
            raise AttributeError(
                "a state that was made from arrays has no buffer. Convert it with "
                "from_state(state, bundle)."
            )
        self._release_experience()
        return vars(self)["buffer"]

    @property
    def experience(self) -> PyTree:
        """The data, `[env, max_length_time_axis, ...]`, with zeros where none came yet.

        Unless the state is plain, this is a copy. The state keeps it until its buffer is next
        used, to serve further reads and to notice if it was edited.
        """
        if not holds_buffer(self):
            return vars(self)["experience"]
        experience, (leaves, _) = vars(self).get("_lent", (None, ([], None)))
        if leaves and not any(_is_donated(x) for x in leaves):
            return experience
        stored, experience = jax.tree.leaves(engine.tables(self.buffer))[0], self._experience
        trace = trace_of(jax.tree.leaves(experience)[0])
        if isinstance(stored, np.ndarray) and not trace:
            experience = jax.device_get(experience)
        if trace is trace_of(stored):  # Otherwise the copy's tracers would outlive their trace.
            vars(self)["_lent"] = experience, jax.tree.flatten(experience)
        return experience

    @_derived
    def is_full(self) -> Array:
        """Whether `max_length_time_axis` steps are held."""
        return self._held >= self.max_length_time_axis

    def replace(self, **changes: Any) -> Self:
        """A state with other fields. Under priorities, the cursors and the shapes must stay.

        It keeps its buffer, and so its structure, unless the new `experience` is shaped otherwise.
        """
        if "experience" in changes:  # An edit in place is fine if it is handed back.
            vars(self).pop("_lent", None)
        given = {x: changes.pop(x) for x in PLAIN_FIELDS if x in changes and holds_buffer(self)}
        state = type(self)(**self.__getstate__() | changes)
        return _with_fields(state, given) if given else state

    def __getstate__(self) -> dict[str, Any]:
        self._release_experience()
        return dict(vars(self))

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)

    def __contains__(self, name: str) -> bool:
        is_derived = holds_buffer(self) and isinstance(getattr(type(self), name, None), property)
        return not name.startswith("_") and (is_derived or name in vars(self))

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise dataclasses.FrozenInstanceError(f"Write state = state.replace({name}=...).")

    def __repr__(self) -> str:
        fields = (f"{name}={x!r}" for name, x in vars(self).items() if name != "_lent")
        return f"{type(self).__name__}({', '.join(fields)})"

    def _release_experience(self) -> None:
        """Drop the copy that `experience` gave out. Raises if that was edited in place."""
        if lent := vars(self).get("_lent"):
            experience, (old_leaves, old_structure) = lent
            leaves, structure = jax.tree.flatten(experience)
            if structure != old_structure or any(map(is_not, leaves, old_leaves)):
                raise ValueError(
                    "state.experience was edited in place, but it is only a copy of the data. "
                    "Write state = state.replace(experience=edited)."
                )
            vars(self).pop("_lent", None)

    def _children(self) -> dict[str, Any]:
        self._release_experience()
        names = ("buffer",) if holds_buffer(self) else PLAIN_FIELDS
        return {name: vars(self)[name] for name in names + self._extra_fields}

    @_derived
    def _experience(self) -> PyTree:
        (table,), time = engine.tables(self.buffer), self.max_length_time_axis
        if cursors(self.buffer).length != time:
            return table.read(table_rows(self.buffer, time))
        return jax.tree.map(lambda x: x.reshape(-1, time, *x.shape[1:]), table.whole())

    @_derived
    def _held(self) -> Array:
        """The steps of each environment. No data enters it, so `vmap` leaves it unbatched."""
        return jnp.minimum(cursors(self.buffer).held.min(), self.max_length_time_axis)


def _register(cls: type[State]) -> None:
    """Make `cls` a pytree, which flax can serialize too."""

    def flatten(state: State) -> tuple[Any, Any]:
        children = state._children()
        return children.values(), (tuple(children), vars(state).get("max_length_time_axis"))

    def flatten_with_keys(state: State) -> tuple[Any, Any]:
        children, static = flatten(state)
        return list(zip(map(jax.tree_util.GetAttrKey, static[0]), children, strict=True)), static

    def unflatten(static: Any, children: Any) -> State:
        (names, time), state = static, object.__new__(cls)
        vars(state).update(zip(names, children, strict=True))
        if time is not None:
            vars(state)["max_length_time_axis"] = time
        return state

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    serialization.register_serialization_state(
        cls,
        lambda state: serialization.to_state_dict(state._children()),
        lambda like, saved: like.replace(**serialization.from_state_dict(like._children(), saved)),
    )


def _is_donated(x: Any) -> bool:
    return isinstance(x, Array) and not trace_of(x) and x.is_deleted()


def holds_buffer(state: Any) -> bool:
    """False for a plain state, whether it is ours or flashbax's."""
    return isinstance(state, State) and "buffer" in vars(state)


def extent(state: Any) -> tuple[Array, Array]:
    """The position of the oldest step on flashbax's time axis, and how many steps are held."""
    index, is_full = jnp.asarray(state.current_index, jnp.int32), jnp.asarray(state.is_full, bool)
    time = get_tree_shape_prefix(state.experience, index.ndim + 2)[-1]
    index = jnp.clip(index, 0, time)  # A state that is filled to the end may say 0 or `time`.
    return jnp.where(is_full, index, 0), jnp.where(is_full, time, index)


def held_steps(state: Any) -> Array:
    """How many steps each environment has, in any state."""
    return state._held if holds_buffer(state) else extent(state)[1]


class TrajectoryBufferState(State[Experience]):
    """The state of an item, flat or trajectory buffer.

    As in flashbax, one can be made from `experience`, `current_index` and `is_full`. It then keeps
    those arrays as they are, and serves any uniform bundle.
    """

    KIND = "uniform"

    @_derived
    def current_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return flashbax_head(self.buffer, self.max_length_time_axis)[0]


class PrioritisedTrajectoryBufferState(TrajectoryBufferState[Experience]):
    """The state of a prioritised buffer."""

    KIND = "prioritised"

    @_derived
    def running_index(self) -> Array:
        """How many steps each environment has added."""
        ring = cursors(self.buffer)
        return (ring.laps.astype(jnp.int32) * ring.length + ring.head)[0]

    @property
    def sum_tree_state(self) -> NoReturn:
        raise AttributeError(
            "jaxreplay.flashbax has no sum_tree_state. Read priorities with "
            "state.buffer.priorities(state.buffer.index_of(indices)), and their mean and maximum "
            "with state.buffer.stats()."
        )


class TrajectoryQueueState(State[Experience]):
    """The state of a queue. An item of its buffer is one step of all the environments."""

    KIND = "queue"

    @_derived
    def _experience(self) -> PyTree:
        return jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), engine.tables(self.buffer)[0].whole())

    @_derived
    def write_index(self) -> Array:
        """The position on the time axis that the next step goes to."""
        return cursors(self.buffer).head[0]

    @_derived
    def read_index(self) -> Array:
        """The position of the oldest step that has not been sampled."""
        ring = cursors(self.buffer)
        return (ring.head - ring.held)[0] % ring.length


# Setting flashbax's fields on a state that holds a buffer

_ONLY_UNIFORM = (
    "Only a uniform buffer's state can be made from experience, current_index and is_full. For "
    "others, call from_state(dict(experience=..., current_index=..., is_full=...), buffer). To "
    "empty one, use state.replace(buffer=state.buffer.clear())."
)


def _with_fields(state: Any, given: dict[str, Any]) -> Any:
    old, new = jax.eval_shape(lambda x: (x._experience, given.get("experience")), state)
    is_alike = new is None or _forms(old) == _forms(new)
    is_new_data = state.KIND == "prioritised" and given.keys() == {"experience"} and is_alike
    if state.KIND != "uniform" and not is_new_data:
        raise TypeError(
            f"{', '.join(given)} cannot be set on a {type(state).__name__}. {_ONLY_UNIFORM}"
        )
    if not is_alike:
        names = *PLAIN_FIELDS, *state._extra_fields
        return type(state)(**{x: given[x] if x in given else getattr(state, x) for x in names})
    members, time = engine.Members.of(state.buffer), state.max_length_time_axis
    for name in given.keys() - {"experience"}:
        given[name] = jnp.broadcast_to(given[name], members.vmapped_axes)
    overwrite = members.vmapped(functools.partial(_overwritten, time))
    return state.replace(buffer=jax.jit(overwrite)(state.buffer, given))


def _forms(tree: PyTree) -> Any:
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _overwritten(time: int, buffer: Buffer, given: dict[str, Any]) -> Buffer:
    """`buffer`, changed so that a state with a time axis of `time` shows the `given` fields."""
    old: Any = TrajectoryBufferState(buffer, time)
    experience = given.get("experience")
    if given.keys() != {"experience"}:
        if experience is None and cursors(buffer).length != time:
            experience = old._experience  # In a longer ring, the rows move with the cursors.
        index, is_full = (given.get(x, getattr(old, x)) for x in ("current_index", "is_full"))
        written = index + time * jnp.asarray(is_full, bool).astype(jnp.int32)
        buffer = engine.with_cursors(buffer, written, jnp.minimum(written, time))
    if experience is None:
        return buffer
    (table,) = engine.tables(buffer)
    return engine.with_tables(buffer, [table.write(table_rows(buffer, time), experience)])
