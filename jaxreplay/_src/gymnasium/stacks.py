"""The actor's frame stacks, made with NumPy so that no step waits for the device."""

from typing import Any

import jax
import numpy as np
from gymnasium import Space

from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.inputs.options import Padding, Stacks
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree


class Stacker:
    """Shows the agent the stacks that replay will return. `space` is the space of those.

    `stored` is an observation as the memory keeps it.
    """

    def __init__(self, space: Space, stored: PyTree, stacks: Stacks, padding: Padding) -> None:
        leaves, self._structure = jax.tree.flatten(stored)
        self._dtypes = [x.dtype for x in leaves]
        self._frame_space, self._stacks, self._padding = space, stacks, padding
        frames = jax.tree.unflatten(self._structure, stacks)
        self.space = spaces.stacked(space, frames, padding) if any(stacks) else space
        self._history: dict[int, np.ndarray] = {}  # by leaf: [frames, env, ...], oldest first

    def push(
        self, obs: Any, frames: PyTree, starts: np.ndarray, idle: np.ndarray, envs: Shape
    ) -> Any:
        """`obs`, with stacks in place of the leaves that are stacked.

        Args:
            obs: As the environment returned it.
            frames: Our copy of `obs`, with an axis of environments.
            starts: bool[env]: this is the first observation of an episode.
            idle: bool[env]: the environment has not moved, so its stack stays.
            envs: The axes of environments that `obs` has.
        """
        if not any(self._stacks):
            return obs
        stacks: list[np.ndarray | None] = [None] * len(self._stacks)
        for i, (frame, k) in enumerate(zip(jax.tree.leaves(frames), self._stacks, strict=True)):
            if k is None:
                continue
            if (history := self._history.get(i)) is None:
                history = self._history[i] = np.zeros((k, *frame.shape), self._dtypes[i])
            moved = ~idle if idle.any() else slice(None)
            history[:-1, moved], history[-1, moved] = history[1:, moved], frame[moved]
            history[:-1, starts] = frame[starts] if self._padding == "repeat" else 0
            stacks[i] = np.stack(list(history), -1)[... if envs else 0]

        def shown(space: Space, name: str, value: Any, stack: np.ndarray | None) -> Any:
            return value if stack is None else stack

        stacks = jax.tree.unflatten(self._structure, stacks)
        return spaces.over(shown, self._frame_space, "obs", obs, stacks)
