"""Follows the episodes of Gymnasium environments, and hands their steps to writers.

An exception or a signal may come at any line, and the environment may by then have moved on. So
the recorder counts as out of step from the moment it calls the environment until it has taken in
the result. If it is left so, the next step is refused until there has been a reset.

Each step tests flags with `np.count_nonzero`, which takes a fifth of the time of `any` or `all`.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.error import ResetNeeded

from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.gymnasium.description import Description
from jaxreplay._src.gymnasium.ends import AtariGames, FinalObservations
from jaxreplay._src.gymnasium.infos import Extras, Info, Spelling
from jaxreplay._src.gymnasium.stacks import Stacker
from jaxreplay._src.gymnasium.writer import Move, Writer
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.records import PyTree


class _Position(NamedTuple):
    """Where the environments stood after the last step or reset."""

    obs: PyTree  # our copy of what the agent acts on; None before the first reset
    ended: np.ndarray  # bool[env]: the episode is over, and the environment has not been reset
    may_reset: np.ndarray  # bool[env]: it was reset by hand, but its next step may reset again


class Recorder:
    """Stores an environment's steps. The arguments mean what those of `record` do."""

    def __init__(
        self,
        env: Description,
        memory: ReplayMemory,
        pool: str | None,
        action_key: str | None,
        copy_to: Mapping[str, str],
    ) -> None:
        self._env, self._action_key = env, action_key
        self._none = np.zeros(env.envs or 1, bool)
        own = Writer(env, memory, pool)
        # Each writer, and the key of `info` that marks its steps. None stands for every step.
        self._writers: dict[Writer, str | None] = {own: None}
        self._writers |= {Writer(env, memory, name): key for name, key in copy_to.items()}
        if copy_to and any(any(x.config.frame_stack) for x in self._writers):
            raise ValueError(
                "copy_to does not work with frame_stack, since a run of copied steps lacks the "
                "frames before it. Build the pools without frame_stack, and wrap the environment "
                "in gymnasium.wrappers.FrameStackObservation before you record it."
            )
        example, self.stacker = own.config.step, Stacker(env, own.config)
        self._reward = Spec.of(example.reward)
        is_bare = isinstance(example.reward, jax.ShapeDtypeStruct)
        self._bare_reward_shape = env.envs + example.reward.shape if is_bare else None
        self._extras = example.extras and Extras(example.extras)
        self._spelling = Spelling(x for x in (action_key, *copy_to.values()) if x is not None)
        self._finals = FinalObservations(env, any(x.config.keep_final_obs for x in self._writers))
        self._games = AtariGames() if env.is_atari else None
        self._at = _Position(None, self._none, self._none)
        self._in_step, self._is_paused = False, False
        if memory.added:
            for writer in self._writers:
                writer.end_others()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused = self._is_paused
        try:
            self._is_paused = True
            self._end(~self._none)
            yield
        finally:
            self._in_step, self._is_paused = was_paused and self._in_step, was_paused

    def before_reset(self) -> bool:
        """Call it before the environment's `reset`. Returns whether the recorder was in step."""
        was_in_step, self._in_step = self._in_step, False
        return was_in_step

    def reset(self, obs: Any, where: np.ndarray, may_reset_again: bool, was_in_step: bool) -> Any:
        """Take in what `reset` returned, and give back what the agent is to see."""
        new, old = self._copied(obs), self._at
        self._end(where)
        doubtful = where & old.ended & may_reset_again & (self._env.autoreset == "next_step")
        self._at = _Position(new, old.ended & ~where, old.may_reset | doubtful)
        shown = self.stacker.push(obs, new, where, ~where)
        self._in_step = was_in_step or bool(where.all())
        return shown

    def changed(self, obs: Any) -> np.ndarray:
        """For each of a vector's environments, whether `obs` differs from what the agent saw."""
        last = self._at.obs
        return ~self._none if last is None else spaces.differ(self._copied(obs), last)

    def before_step(self, action: Any) -> PyTree:
        """Check and copy an action. Call it before the environment's `step`."""
        if not self._in_step:
            raise ResetNeeded(
                "call env.reset, without a reset_mask, before the next env.step. It is needed "
                "after record, after a pause, and after a step or a reset that raised or was "
                "interrupted."
            )
        if self._env.autoreset == "manual" and np.count_nonzero(self._at.ended):
            raise ResetNeeded(
                "call env.reset after an episode has ended, before the next env.step."
            )
        if not self._is_paused:
            for writer in self._writers:
                writer.require_own_episodes()
        action = spaces.copied(self._env.action_space, "action", action, self._env.envs)
        self._in_step = False
        return action

    def step(
        self, action: PyTree, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Any:
        """Take in what `step` returned, and give back what the agent is to see."""
        env, old, none = self._env, self._at, self._none
        new, rewards = self._copied(obs), self._reward_leaves(reward)
        done = np.logical_or(terminated, truncated).reshape(-1)
        info = Info(info, env.envs, done if env.autoreset == "same_step" else none)
        went_on = self._games.go_on(info) if self._games else none

        is_dummy, is_last, starts = none, done, info.was_reset
        if env.autoreset == "next_step":
            is_dummy = old.ended & ~went_on if self._games else old.ended
            if np.count_nonzero(old.may_reset):
                is_paid = np.any([np.reshape(x, (len(done), -1)).any(1) for x in rewards], 0)
                is_dummy = is_dummy | (old.may_reset & ~done & ~is_paid)
            is_last = starts = is_dummy
        self._at = _Position(new, done & ~starts, none)
        if self._games:
            # After a lost life, the terminal observation is also the first of the next episode.
            self._end(old.ended & went_on)
            starts = starts | terminated

        if not self._is_paused:
            final_obs, lacks_final_obs = None if env.autoreset == "next_step" else new, None
            if env.autoreset == "same_step" and np.count_nonzero(done):
                final_obs, unknown = self._finals.of(info, old.obs, new, went_on)
                unknown = unknown & np.logical_not(terminated)
                lacks_final_obs = unknown if unknown.any() else None
            if self._spelling.unseen:
                self._spelling.check(info)
            action = self._executed(action, info, is_dummy)
            extras = self._extras and self._extras.of(info, done)
            fields = old.obs, action, reward, terminated, truncated, final_obs, extras
            move = Move(*fields, new, is_dummy, is_last, lacks_final_obs)
            wanted = {
                writer: key is None or info.flags(key, action, key == self._action_key)
                for writer, key in self._writers.items()
            }
            for writer, where in wanted.items():
                writer.add(move, where)
        shown = self.stacker.push(obs, new, starts)
        self._in_step = True
        return shown

    def _end(self, where: np.ndarray) -> None:
        for writer in self._writers:
            writer.end(where)

    def _executed(self, action: PyTree, info: Info, is_dummy: np.ndarray) -> PyTree:
        if self._action_key is None:
            return action
        found = {env: x for env, x in info.find(self._action_key).items() if not is_dummy[env]}
        name = f"info[{self._action_key!r}]"
        return spaces.replaced(self._env.action_space, name, action, found, self._env.envs)

    def _reward_leaves(self, reward: Any) -> list[Any]:
        shape = () if type(reward) is float else getattr(reward, "shape", None)
        if shape is not None and shape == self._bare_reward_shape:
            return [reward]
        with contextlib.suppress(TypeError, ValueError):
            leaves = self._reward.structure.flatten_up_to(reward)
            if all(
                not isinstance(x, dict) and np.shape(x) == self._env.envs + leaf.shape
                for x, leaf in zip(leaves, self._reward.leaves, strict=True)
            ):
                return leaves
        shapes = jax.tree.map(np.shape, reward, is_leaf=lambda x: isinstance(x, list))
        raise ValueError(
            f"the environment gave a reward of shape {shapes}, which is not one "
            f"{self._reward.abstract()} for each environment. Give record or make_buffer a "
            f"template of one environment's reward, as in reward=np.zeros(2)."
        )

    def _copied(self, obs: Any) -> PyTree:
        return spaces.copied(self._env.obs_space, "obs", obs, self._env.envs)
