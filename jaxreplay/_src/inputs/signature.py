"""What a buffer was built for: it checks each call's data, and refuses what cannot be done."""

import dataclasses
import functools
from typing import Any, ClassVar, Literal

import jax
import numpy as np
from jax import Array

from jaxreplay._src.inputs.arguments import per_row
from jaxreplay._src.inputs.casts import as_array
from jaxreplay._src.inputs.spec import Leaf, Shape, Spec, label, named_leaves
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.slots import PriorityFrom

Autoreset = Literal["next_step", "same_step", "manual"]
Evict = Literal["oldest", "reservoir", "lowest_priority", "lowest"]
Align = Literal["time", "episode"]
Padding = Literal["zero", "repeat"]
Stacks = tuple[int | None, ...]  # for each leaf of the observation, its frames; None: not stacked


@dataclasses.dataclass(frozen=True)
class Signature:
    """The static arguments of a constructor. In a sharded buffer, they are those of one shard."""

    spec: Spec  # of the example
    capacity: int

    STORAGE: ClassVar[str]
    BATCH_AXES: ClassVar[int] = 1  # of what `contents` gives

    def items(self, items: PyTree, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
        """What `add` was given for so many `envs`, in the example's dtypes, and its batch axes.

        If `on_host`, which is for a Python loop, the result holds NumPy arrays, and a step of a
        single environment may come without that axis.
        """
        raise NotImplementedError

    @property
    def lanes(self) -> int:
        """How many environments there are. Items count as one."""
        return 1

    @property
    def tracks_episodes(self) -> bool:
        return False

    def values(self, values: PyTree, mask: Any, shape: Shape, name: str) -> tuple[Any, Any]:
        """The arguments of `update_data` for an index of `shape`, with `values` by their paths."""
        known, found, axes = self._writable, {}, self.value_axes(shape)
        named = named_leaves(values)
        if not all(path in known for path, _ in named):  # lists may stand for arrays
            named = named_leaves(values, lambda x: isinstance(x, list))
        for path, value in named:
            where = label(name, path)
            if path not in known:
                raise ValueError(
                    f"{where} is not among the leaves that can be written, {list(known)}."
                )
            one = Spec(jax.tree.structure(0), (known[path]._replace(path=""),))
            found[path], came = one.conform(value, where)
            if came != axes:
                wanted = "the index's shape" if axes == shape else "[batch, length]"
                raise ValueError(f"{where} has leading axes {came}, expected {wanted} {axes}.")
        if mask is not None:
            mask = per_row(
                mask, "mask", shape if as_array(mask, "mask").shape == shape else axes, bool
            )
        return found, mask

    @property
    def _writable(self) -> dict[str, Leaf]:
        return {leaf.path: leaf for leaf in self.spec.leaves}

    def value_axes(self, shape: Shape) -> Shape:
        return shape

    def require(self, operation: str) -> None:
        """Refuse an operation that only other kinds of buffer have."""
        kinds, message = _NEEDS.get(operation, (Signature, ""))
        if not isinstance(self, kinds):
            raise TypeError(message)


@dataclasses.dataclass(frozen=True)
class ItemSignature(Signature):
    evict: Evict = "oldest"
    by: str | None = None  # under "lowest", the path of the leaf

    STORAGE = "items"

    def require(self, operation: str) -> None:
        if operation == "peek" and self.evict != "oldest":
            raise TypeError(
                f"peek and pop need evict='oldest'; under {self.evict!r} the items form no queue. "
                f"To read them all, use contents()."
            )
        if operation == "index_at" and self.evict != "oldest":
            raise TypeError(
                f"index_at needs evict='oldest'; under {self.evict!r} an item's age does not tell "
                f"where it lies. Use index_of with age, or top."
            )
        super().require(operation)

    def items(self, items: PyTree, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
        items, shape = self.spec.conform(items, "items", on_host)
        if len(shape) > 2:
            raise ValueError(
                f"items have batch axes {shape}, but add takes none, [n] or [time, env]. Check "
                f"the example's shapes, {self.spec}, or reshape the items."
            )
        return items, shape


@dataclasses.dataclass(frozen=True)
class LaneSignature(Signature):
    """Of a buffer that takes steps from parallel environments."""

    num_envs: int

    BATCH_AXES = 2

    @property
    def lanes(self) -> int:
        return self.num_envs

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, PyTree]:
        """The checked arguments of `end_episodes`."""
        raise NotImplementedError

    def _steps(self, steps: PyTree, name: str, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
        steps, shape = self.spec.conform(steps, name, on_host)
        if on_host and envs == 1 and not shape:
            return jax.tree.map(lambda x: x[None], steps), (1,)
        if len(shape) not in (1, 2) or shape[-1] != envs:
            repair = "x[:, None]" if envs == len(shape) == 1 else "x[None]"
            raise ValueError(
                f"steps have batch axes {shape}, but add takes [env] or [time, env] with "
                f"num_envs={envs}, or as many as `envs` lists. Time comes first; a single "
                f"environment needs its axis too ({repair}); all environments go in one call, not "
                f"under vmap; and the example must be one step of one environment."
            )
        return steps, shape

    def _which_envs(self, where: Any, shards: int) -> Array:
        return per_row(where, "where", (self.num_envs * shards,), bool)


@dataclasses.dataclass(frozen=True)
class TransitionSignature(LaneSignature):
    autoreset: Autoreset
    n_step: int
    stacks: Stacks
    padding: Padding
    keep_final_obs: bool = False

    STORAGE = "transitions"

    @property
    def tracks_episodes(self) -> bool:
        return True

    @functools.cached_property
    def _example(self) -> Step:
        return self.spec.abstract()

    def items(self, items: PyTree, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
        if not isinstance(items, Step):
            raise TypeError(
                f"a transition_buffer takes a jaxreplay.Step, got {type(items).__name__}."
            )
        example = self._example
        for name in "truncated", "final_obs", "discount":
            if (getattr(items, name) is None) == (getattr(example, name) is None):
                continue
            if getattr(items, name) is None:
                raise ValueError(
                    f"step.{name} is None, but the example has one. Pass it in every step, or "
                    f"build the buffer from an example with {name}=None."
                )
            raise ValueError(
                f"got an unexpected step.{name}: the example has none. Leave it out, or build the "
                f"buffer from an example that has one."
            )
        flags = items.terminated, items.truncated
        if (
            flags[1] is not None
            and type(flags[0]) is not bool
            and np.ndim(flags[0]) > np.ndim(flags[1]) == 0
        ):
            raise ValueError(
                "step.truncated is a scalar, but step.terminated has batch axes; nothing is "
                "broadcast. Pass a flag for each environment or, if the environment has none, "
                "truncated=None here and in the example."
            )
        return self._steps(items, "step", envs, on_host)

    @property
    def _writable(self) -> dict[str, Leaf]:
        fields = "action", "reward", "extras"
        return {x.path: x for x in self.spec.leaves if any(map(x.within, fields))}

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, PyTree]:
        where = self._which_envs(where, shards)
        if final_obs is not None:
            final_obs, shape = Spec.of(self.spec.abstract().obs).conform(final_obs, "final_obs")
            if shape != (wanted := (self.num_envs * shards,)):
                raise ValueError(f"final_obs has batch axes {shape}, expected {wanted}.")
        return where, final_obs


@dataclasses.dataclass(frozen=True)
class SequenceSignature(LaneSignature):
    length: int
    period: int
    end_leaves: tuple[int, ...] | None  # the positions of the flags that mark a last step
    within_episode: bool
    align: Align = "time"
    priority_from: PriorityFrom = "max"
    autoreset: Autoreset | None = None  # "next_step" if dummy steps are dropped

    STORAGE = "sequences"

    @property
    def tracks_episodes(self) -> bool:
        return self.end_leaves is not None

    def items(self, items: PyTree, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
        return self._steps(items, "steps", envs, on_host)

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, None]:
        if final_obs is not None:
            raise ValueError("final_obs is for a transition_buffer; add the last step instead.")
        return self._which_envs(where, shards), None

    def value_axes(self, shape: Shape) -> Shape:
        return (*shape, self.length)

    def require(self, operation: str) -> None:
        if operation in ("end_episodes", "episode_starts") and self.end_leaves is None:
            raise ValueError(
                "this sequence_buffer does not track episodes. Build it with episode_end=..."
            )
        super().require(operation)


_NEEDS: dict[str, tuple[type[Signature], str]] = {
    "peek": (ItemSignature, "peek and pop need an item_buffer."),
    "end_episodes": (LaneSignature, "end_episodes needs a transition_buffer or a sequence_buffer."),
    "envs": (LaneSignature, "envs is for a transition_buffer or a sequence_buffer. Leave it out."),
    "shift": (SequenceSignature, "shift needs a sequence_buffer. For transitions, use ahead."),
    "episode_starts": (SequenceSignature, "episode_starts needs a sequence_buffer."),
    **{
        name: (
            TransitionSignature,
            f"{name} is for a transition_buffer, and this holds another kind.",
        )
        for name in ("gamma", "n_step", "keep_final_obs", "steps_left", "ahead", "around")
    },
}
