"""Frame stacks, built the same way for replay and for the actor."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.options import (
    Autoreset,
    FrameStack,
    Padding,
    Stacks,
    autoreset_mode,
    stacks_of,
)
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.selects import select


def next_frames(frames: list[Any], frame: Any, starts: Any, padding: Padding) -> list[Any]:
    """The `frames` of one leaf's stack, oldest first, after one more. Each is `[env, ...]`.

    `starts` is bool[env]: the new frame is an episode's first. None means that for no environment.
    NumPy arrays stay on the host.
    """
    older = frames[1:]
    if starts is not None:
        xp: Any = np if isinstance(frame, np.ndarray) else jnp
        pad = frame if padding == "repeat" else xp.zeros_like(frame)
        older = [xp.where(starts.reshape(-1, *[1] * (frame.ndim - 1)), pad, x) for x in older]
    return [*older, frame]


class FrameHistory(struct.PyTreeNode):
    """The actor's recent frames. Make one with `frame_history`.

    Attributes:
        stack: What the policy acts on: the very stacks that replay will return for these steps.
    """

    stack: PyTree  # [env, ..., frames] where stacked
    _ended: Array  # bool[env]: under "next_step", the next observation starts an episode
    _obs: Spec = struct.field(pytree_node=False)
    _stacks: Stacks = struct.field(pytree_node=False)
    _autoreset: Autoreset = struct.field(pytree_node=False)
    _padding: Padding = struct.field(pytree_node=False)

    def push(self, obs: PyTree, done: Any, *, mask: Any = True) -> Self:
        """Take in what `env.step` returned.

        Args:
            obs: The new observations, `[env, ...]`.
            done: `terminated | truncated` from the same call. Under `"manual"`, only `reset`
                starts an episode.
            mask: False for an environment that did not step.
        """
        frames, done = self._frames(obs), self._flags(done, "done")
        first, ended = done, self._ended
        if self._autoreset == "next_step":
            first, ended = ended, done & ~ended
        elif self._autoreset == "manual":
            first = jnp.zeros_like(done)
        stack = self._stacked(jax.tree.leaves(self.stack), frames, first)
        return select(self._flags(mask, "mask"), self.replace(stack=stack, _ended=ended), self)

    def reset(self, obs: PyTree, *, where: Any = True) -> Self:
        """Start again from `obs` in the environments that you reset by hand."""
        fresh = self.replace(
            stack=self._fresh(self._frames(obs)), _ended=jnp.zeros_like(self._ended)
        )
        return select(self._flags(where, "where"), fresh, self)

    def _frames(self, obs: PyTree) -> list[Array]:
        obs, shape = self._obs.conform(obs, "obs")
        if shape != self._ended.shape:
            raise ValueError(f"obs has batch axes {shape}, expected {self._ended.shape}.")
        return [jnp.asarray(leaf) for leaf in jax.tree.leaves(obs)]

    def _flags(self, flags: Any, name: str) -> Array:
        shape = self._ended.shape
        return jnp.broadcast_to(arguments.per_row(flags, name, shape, bool), shape)

    def _fresh(self, frames: list[Array]) -> PyTree:
        return self._stacked([None] * len(frames), frames, jnp.ones_like(self._ended))

    def _stacked(self, stacks: list[Any], frames: list[Array], starts: Array) -> PyTree:
        def one(stack: Array | None, frame: Array, k: int | None) -> Array:
            if k is None:
                return jnp.array(frame)
            old = [frame] * k if stack is None else list(jnp.unstack(stack, axis=-1))
            return jnp.stack(next_frames(old, frame, starts, self._padding), -1)

        return self._obs.unflatten(map(one, stacks, frames, self._stacks))


def frame_history(
    obs: PyTree, frame_stack: FrameStack, *, autoreset: Autoreset, padding: Padding = "zero"
) -> FrameHistory:
    """Stack frames for the actor exactly as `transition_buffer` does for the learner.

    Args:
        obs: What `env.reset` returned, with a leading axis of environments.
        frame_stack: As given to `transition_buffer`.
        autoreset: Likewise.
        padding: Likewise.

    Example:
        >>> history = jaxreplay.frame_history(jnp.array([1]), 3, autoreset="same_step")
        >>> history = history.push(jnp.array([2]), done=False)
        >>> history.stack.tolist()
        [[0, 1, 2]]
    """
    autoreset = autoreset_mode(autoreset)
    arguments.choice(padding, "padding", ("zero", "repeat"))
    batched = Spec.of(obs, "obs")
    envs = {leaf.shape[:1] for leaf in batched.leaves}
    if len(envs) != 1 or () in envs:
        raise ValueError(f"every leaf of obs needs the same leading [env] axis, got {batched}.")
    spec = Spec(batched.structure, tuple(x._replace(shape=x.shape[1:]) for x in batched.leaves))
    stacks = stacks_of(spec, frame_stack)
    empty = FrameHistory(None, jnp.zeros(envs.pop(), bool), spec, stacks, autoreset, padding)
    return empty.replace(stack=empty._fresh(empty._frames(obs)))
