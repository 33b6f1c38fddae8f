"""Follows the episodes of Gymnasium environments, and stores their steps."""

from typing import Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.error import ResetNeeded

from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.frames import FrameHistory, frame_history
from jaxreplay._src.host import spaces
from jaxreplay._src.host.memory import ReplayMemory
from jaxreplay._src.inputs.signature import Autoreset
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree, Step


class Recorder:
    """`envs` is `()` for a single environment, and `(num_envs,)` for a vector of them."""

    def __init__(
        self,
        obs_space: Space,
        action_space: Space,
        envs: Shape,
        autoreset: Autoreset,
        capacity: int,
        options: dict[str, Any],
    ) -> None:
        self._obs_space, self._action_space = obs_space, action_space
        self._envs, self._autoreset = envs, autoreset
        obs, action = spaces.example(obs_space, "obs"), spaces.example(action_space, "action")
        example = Step(obs, action, 0.0, False, False, None if autoreset == "next_step" else obs)
        self._ended = np.zeros(envs or 1, bool)  # by the last step, and not yet reset
        self.memory = ReplayMemory(
            transition_buffer,
            example,
            capacity,
            num_envs=self._ended.size,
            autoreset=autoreset,
            **options,
        )
        self._obs: PyTree = None  # our copy of what the agent acts on
        self._loads = 0

        signature: Any = self.memory._owner.like._router.cores[0].signature
        self._frames = jax.tree.unflatten(jax.tree.structure(obs), signature.stacks)
        self.obs_space, self._history = obs_space, None
        if any(signature.stacks):
            self.obs_space = spaces.stacked(obs_space, self._frames, signature.padding)
            blank = jax.tree.map(lambda x: np.zeros((self._ended.size, *x.shape), x.dtype), obs)
            self._history = frame_history(
                blank, options["frame_stack"], autoreset=autoreset, padding=signature.padding
            )

    def reset(self, obs: Any, where: np.ndarray | None) -> Any:
        """Take in what `reset` returned, and give back what the agent is to see."""
        where = np.ones_like(self._ended) if where is None else where
        self._follow_load()
        # Under "next_step", an ended episode still lacks its last observation.
        running = where if self._autoreset == "next_step" else where & ~self._ended
        if self._obs is not None and running.any():
            self.memory.end_episodes(where=running, final_obs=self._batched(self._obs))
        self._obs, self._ended = self._copied(obs), self._ended & ~where
        if self._history is not None:
            self._history = _restart(self._history, self._batched(self._obs), where)
        return self._shown(obs)

    def action(self, action: Any) -> PyTree:
        """Check and copy an action before the environment takes it."""
        if self._obs is None or (self._autoreset == "manual" and self._ended.any()):
            when = "after an episode has ended" if self._obs is not None else "after record"
            raise ResetNeeded(f"call env.reset {when}, before the next env.step.")
        return spaces.copied(self._action_space, "action", action, self._envs)

    def step(
        self, action: PyTree, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Any:
        """Take in what `step` returned, and give back what the agent is to see."""
        real = ~self._ended if self._follow_load() and self._autoreset == "next_step" else None
        acted_on, self._obs = self._obs, None  # If this step cannot be stored, a reset must follow.
        try:
            new, done = self._copied(obs), np.logical_or(terminated, truncated).reshape(-1)
            final_obs = self._final_obs(new, done, info)
            step = Step(acted_on, action, reward, terminated, truncated, final_obs)
            self.memory.add(step, mask=real)
        except BaseException:
            self.memory.end_episodes(final_obs=self._batched(acted_on))
            raise
        self._obs, self._ended = new, done & (self._autoreset != "same_step")
        if self._history is not None:
            self._history = _push(self._history, self._batched(new), done)
        return self._shown(obs)

    def _final_obs(self, obs: PyTree, done: np.ndarray, info: Any) -> PyTree:
        if self._autoreset == "next_step":
            return None
        if self._autoreset == "manual" or not done.any():
            return obs
        final_obs = jax.tree.map(np.copy, obs)
        for env in np.flatnonzero(done):
            last = info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
            last = spaces.copied(self._obs_space, "info['final_obs']", last, ())
            for array, value in zip(jax.tree.leaves(final_obs), jax.tree.leaves(last), strict=True):
                array[env] = value
        return final_obs

    def _follow_load(self) -> bool:
        """After `memory.load`, the open episodes are another run's, and must not go on."""
        loaded, self._loads = self._loads != self.memory._loads, self.memory._loads
        if loaded:
            self.memory.end_episodes()
        return loaded

    def _copied(self, obs: Any) -> PyTree:
        return spaces.copied(self._obs_space, "obs", obs, self._envs)

    def _batched(self, obs: PyTree) -> PyTree:
        return obs if self._envs else jax.tree.map(lambda x: x[None], obs)

    def _shown(self, obs: Any) -> Any:
        def leaf(space: Space, name: str, value: Any, stack: Any, frames: int | None) -> Any:
            return value if frames is None else np.array(stack)[... if self._envs else 0]

        if self._history is None:
            return obs
        return spaces.over(leaf, self._obs_space, "obs", obs, self._history.stack, self._frames)


_push = jax.jit(FrameHistory.push)
_restart = jax.jit(lambda history, obs, where: history.reset(obs, where=where))
