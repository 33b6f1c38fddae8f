"""What a buffer was built for: it checks each call's data, and refuses what cannot be done."""

import dataclasses
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.inputs.arguments import per_row
from jaxreplay._src.inputs.spec import Shape, Spec, label, named_leaves
from jaxreplay._src.records import PyTree, Step

Autoreset = Literal["next_step", "same_step"]
Padding = Literal["zero", "repeat"]
Stacks = tuple[int | None, ...]  # for each leaf of the observation, its frames; None: not stacked


@dataclasses.dataclass(frozen=True)
class Signature:
    """The static arguments of a constructor. In a sharded buffer, they are those of one shard."""

    spec: Spec  # of the example
    capacity: int

    STORAGE: ClassVar[str]

    def items(self, items: PyTree, shards: int) -> tuple[PyTree, Shape]:
        """What `add` was given, in the example's dtypes, and its batch axes."""
        raise NotImplementedError

    def require(self, operation: str) -> None:
        """Refuse an operation that only other kinds of buffer have."""
        kinds, message = _NEEDS.get(operation, (Signature, ""))
        if not isinstance(self, kinds):
            raise TypeError(message)


@dataclasses.dataclass(frozen=True)
class ItemSignature(Signature):
    STORAGE = "items"

    def items(self, items: PyTree, shards: int) -> tuple[PyTree, Shape]:
        items, shape = self.spec.conform(items, "items")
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

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, PyTree]:
        """The arguments of `end_episodes`, with a value for each environment."""
        raise NotImplementedError

    def _steps(self, steps: PyTree, name: str, shards: int) -> tuple[PyTree, Shape]:
        (steps, shape), envs = self.spec.conform(steps, name), self.num_envs * shards
        if len(shape) not in (1, 2) or shape[-1] != envs:
            raise ValueError(
                f"steps have batch axes {shape}, but add takes [env] or [time, env] with "
                f"num_envs={envs}. Time comes first; a single environment needs its axis too "
                f"(x[None]); all environments go in one call, not under vmap; and the example "
                f"must be one step of one environment."
            )
        return steps, shape

    def _which_envs(self, where: Any, shards: int) -> Array:
        shape = (self.num_envs * shards,)
        return jnp.broadcast_to(per_row(where, "where", shape, bool), shape)


@dataclasses.dataclass(frozen=True)
class TransitionSignature(LaneSignature):
    autoreset: Autoreset
    n_step: int
    stacks: Stacks
    padding: Padding

    STORAGE = "transitions"

    def items(self, items: PyTree, shards: int) -> tuple[PyTree, Shape]:
        if not isinstance(items, Step):
            raise TypeError(
                f"a transition_buffer takes a jaxreplay.Step, got {type(items).__name__}."
            )
        return self._steps(items, "step", shards)

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, PyTree]:
        where = self._which_envs(where, shards)
        if final_obs is not None:
            final_obs, shape = Spec.of(self.spec.abstract().obs).conform(final_obs, "final_obs")
            if shape != where.shape:
                raise ValueError(f"final_obs has batch axes {shape}, expected {where.shape}.")
        return where, final_obs


@dataclasses.dataclass(frozen=True)
class SequenceSignature(LaneSignature):
    length: int
    period: int
    end_leaves: tuple[int, ...] | None  # the positions of the flags that mark a last step
    within_episode: bool

    STORAGE = "sequences"

    def items(self, items: PyTree, shards: int) -> tuple[PyTree, Shape]:
        return self._steps(items, "steps", shards)

    def ending(self, where: Any, final_obs: PyTree, shards: int) -> tuple[Array, None]:
        if self.end_leaves is None:
            raise ValueError(
                "this sequence_buffer does not track episodes. Build it with episode_end=..."
            )
        if final_obs is not None:
            raise ValueError("final_obs is for a transition_buffer; add the last step instead.")
        return self._which_envs(where, shards), None

    def values(self, values: PyTree, shape: Shape, name: str) -> dict[str, Array]:
        """New `values` for the examples of an index of `shape`, by the paths of their leaves."""
        known, shape, found = {x.path: x for x in self.spec.leaves}, (*shape, self.length), {}
        for path, value in named_leaves(values):
            where = label(name, path)
            if path not in known:
                raise ValueError(f"{where} is not among the example's leaves, {list(known)}.")
            one = Spec(jax.tree.structure(0), (known[path]._replace(path=""),))
            found[path], axes = one.conform(value, where)
            if axes != shape:
                raise ValueError(
                    f"{where} has leading axes {axes}, expected [batch, length] {shape}."
                )
        return found


_NEEDS: dict[str, tuple[type[Signature], str]] = {
    "peek": (ItemSignature, "peek and pop need an item_buffer."),
    "end_episodes": (LaneSignature, "end_episodes needs a transition_buffer or a sequence_buffer."),
    "update_steps": (SequenceSignature, "update_steps needs a sequence_buffer."),
    "gamma": (
        TransitionSignature,
        "gamma is for a transition_buffer; this buffer computes no returns.",
    ),
}
