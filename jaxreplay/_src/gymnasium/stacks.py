"""Shows the agent the frame stacks that replay will return."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.frames import next_frames
from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.gymnasium.description import Description
from jaxreplay._src.records import PyTree


class Stacker:
    """Keeps the stacks on the host, so that no step waits for the device. `space` is theirs."""

    def __init__(self, env: Description, config: Config) -> None:
        self._env, self._counts, self._padding = env, config.frame_stack, config.padding
        self._stored, self._structure = jax.tree.flatten(config.step.obs)
        self._frames: dict[int, list[np.ndarray]] = {}  # of each stacked leaf, oldest first
        self.space = env.obs_space
        if any(self._counts):
            counts = jax.tree.unflatten(self._structure, self._counts)
            self.space = spaces.stacked(env.obs_space, counts, config.padding)

    def push(self, obs: Any, copy: PyTree, starts: np.ndarray, idle: Any = None) -> Any:
        """`obs`, with stacks in place of the leaves that are stacked.

        Args:
            obs: As the environment returned it.
            copy: Our copy of `obs`.
            starts: bool[env]: this is the first observation of an episode.
            idle: bool[env]: the environment has not moved, so its stack stays.
        """
        if not any(self._counts):
            return obs
        first = starts if np.count_nonzero(starts) else None
        stacks: list[np.ndarray | None] = [None] * len(self._counts)
        for i, frame in enumerate(jax.tree.leaves(self._env.batched(copy))):
            if (count := self._counts[i]) is None:
                continue
            frame = frame.astype(self._stored[i].dtype, copy=False)
            old = self._frames.get(i) or [frame] * count
            new = next_frames(old, frame, first, self._padding)
            if idle is not None:
                new = list(np.stack(new))
                for x, before in zip(new, old, strict=True):
                    x[idle] = before[idle]
            self._frames[i], stacks[i] = new, np.stack(new, -1)[... if self._env.envs else 0]

        def shown(space: Any, name: str, value: Any, stack: np.ndarray | None) -> Any:
            return value if stack is None else stack

        stacks = jax.tree.unflatten(self._structure, stacks)
        return spaces.over(shown, self._env.obs_space, "obs", obs, stacks)
