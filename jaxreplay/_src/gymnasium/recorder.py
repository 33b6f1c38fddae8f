"""Follows the episodes of Gymnasium environments, and stores their steps.

An exception or a signal may come at any line, and the environment may by then have moved on. So
the recorder counts as out of step from the moment it calls the environment until it has taken in
the result. If it is left so, the next step is refused until there has been a reset.
"""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np
from gymnasium.error import ResetNeeded

from jaxreplay._src.buffers import rows
from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.gymnasium.description import Description
from jaxreplay._src.gymnasium.extras import Extras
from jaxreplay._src.gymnasium.stacks import Stacker
from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory.memory import ReplayMemory, owner_of
from jaxreplay._src.records import PyTree, Step

_PATIENCE = 3  # So many final observations in a row may equal the next episode's first.


class _Position(NamedTuple):
    """Where the environments stood after the last step that was stored, or the last reset."""

    obs: PyTree  # our copy of what the agent acts on; None before the first reset
    ended: np.ndarray  # bool[env]: the episode is over, and the environment has not been reset
    may_reset: np.ndarray  # bool[env]: it was reset by hand, but its next step may reset again


class Recorder:
    """Stores an environment's steps in a `pool` of a `memory`, which must fit it."""

    def __init__(self, env: Description, memory: ReplayMemory, pool: str | None) -> None:
        self._obs_space, self._action_space, self._envs, self._autoreset = env
        self._none = np.zeros(env.envs or 1, bool)
        self.memory, self._owner, self._pool = memory, owner_of(memory), pool
        self._position = rows.position(self._owner.like, pool)
        settings = rows.settings(self._owner.like)[self._position]
        example = env.checked(settings)
        self.stacker = Stacker(env.obs_space, example.obs, settings.stacks, settings.padding)
        self._reward = Spec.of(example.reward)
        self._extras = example.extras and Extras(example.extras, env.envs)
        self._discount = jax.tree.map(
            lambda x: np.ones(env.envs + x.shape, x.dtype), example.discount
        )
        if memory.added:
            memory.end_episodes(pool=pool)
        self._at = _Position(None, self._none, self._none)
        # While a step is added: the memory's count of rows before it, and the position after it.
        self._adding: tuple[int, _Position] | None = None
        self._in_step = False
        self._refills, self._suspect_ends = self._owner.refills[self._position], 0

    def before_reset(self) -> bool:
        """Call it before the environment's `reset`. Returns whether the recorder was in step."""
        was_in_step, self._in_step = self._in_step, False
        if self._adding and self._owner.pending.rows_so_far > self._adding[0]:
            self._at = self._adding[1]  # The step was stored, and then interrupted.
        self._adding = None
        return was_in_step

    def reset(self, obs: Any, where: np.ndarray, may_reset_again: bool, was_in_step: bool) -> Any:
        """Take in what `reset` returned, and give back what the agent is to see."""
        new, old = self._copied(obs), self._at
        self._follow_refill()
        # Under "next_step", an ended episode still lacks its last observation.
        running = where if self._autoreset == "next_step" else where & ~old.ended
        if old.obs is not None and running.any():
            self.memory.end_episodes(
                where=running, final_obs=self._batched(old.obs), pool=self._pool
            )
        doubtful = where & old.ended & may_reset_again & (self._autoreset == "next_step")
        self._at = _Position(new, old.ended & ~where, old.may_reset | doubtful)
        shown = self.stacker.push(obs, self._batched(new), where, ~where, self._envs)
        self._in_step = was_in_step or bool(where.all())
        return shown

    def changed(self, obs: Any) -> np.ndarray:
        """For each environment, whether `obs` differs from what the agent last saw."""
        return (
            ~self._none if self._at.obs is None else self._differ(self._copied(obs), self._at.obs)
        )

    def before_step(self, action: Any) -> PyTree:
        """Check and copy an action. Call it before the environment's `step`."""
        if not self._in_step:
            raise ResetNeeded(
                "call env.reset, without a reset_mask, before the next env.step. It is needed "
                "after record, and after a step or a reset that raised or was interrupted."
            )
        if self._autoreset == "manual" and self._at.ended.any():
            raise ResetNeeded(
                "call env.reset after an episode has ended, before the next env.step."
            )
        action = spaces.copied(self._action_space, "action", action, self._envs)
        self._in_step = False
        return action

    def step(
        self, action: PyTree, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> Any:
        """Take in what `step` returned, and give back what the agent is to see."""
        new, old, rewards = self._copied(obs), self._at, self._reward_leaves(reward)
        done = np.logical_or(terminated, truncated).reshape(-1)
        starts = {"next_step": old.ended, "same_step": done, "manual": self._none}[self._autoreset]
        # The memory knows of a dummy step only if it has seen the end that came before it.
        unknown_dummy = self._follow_refill() and self._autoreset == "next_step" and old.ended
        if old.may_reset.any():
            is_paid = np.any([np.reshape(x, (len(done), -1)).any(1) for x in rewards], 0)
            again = old.may_reset & ~done & ~is_paid
            starts, unknown_dummy = starts | again, unknown_dummy | again
        ended = done & ~starts if self._autoreset != "manual" else done
        position = _Position(new, ended, self._none)

        extras = self._extras and self._extras.of(info, done, self._autoreset == "same_step")
        final_obs = self._final(new, done, info)
        step = Step(
            old.obs, action, reward, terminated, truncated, final_obs, extras, self._discount
        )
        self._adding = self._owner.pending.rows_so_far, position
        self.memory.add(
            step, mask=None if unknown_dummy is False else ~unknown_dummy, pool=self._pool
        )
        self._at, self._adding = position, None
        shown = self.stacker.push(obs, self._batched(new), starts, self._none, self._envs)
        self._in_step = True
        return shown

    def _reward_leaves(self, reward: Any) -> list[Any]:
        with contextlib.suppress(TypeError, ValueError):
            leaves = self._reward.structure.flatten_up_to(reward)
            if all(
                not isinstance(x, dict) and np.shape(x) == self._envs + leaf.shape
                for x, leaf in zip(leaves, self._reward.leaves, strict=True)
            ):
                return leaves
        shapes = jax.tree.map(np.shape, reward, is_leaf=lambda x: isinstance(x, list))
        raise ValueError(
            f"the environment gave a reward of shape {shapes}, which is not one "
            f"{self._reward.abstract()} for each environment. Give record or make_buffer an "
            f"example of one environment's reward, as in reward=np.zeros(2)."
        )

    def _final(self, obs: PyTree, done: np.ndarray, info: Any) -> PyTree:
        """The `final_obs` of a step that returned `obs`."""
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
        self._warn_if_overwritten(final_obs, obs, done)
        return final_obs

    def _warn_if_overwritten(self, final_obs: PyTree, first_obs: PyTree, done: np.ndarray) -> None:
        telling = done & self._differ(final_obs, self._at.obs)  # not those that stood still
        for is_distinct in self._differ(final_obs, first_obs)[telling]:
            self._suspect_ends = 0 if is_distinct else self._suspect_ends + 1
            if self._suspect_ends == _PATIENCE:
                warn(
                    "info['final_obs'] keeps equalling the next episode's first observation, so "
                    "truncated steps are stored with the wrong next_obs. The environment probably "
                    "refills one array: make its step and reset return copies."
                )

    def _differ(self, a: PyTree, b: PyTree) -> np.ndarray:
        """For each environment, whether two observations differ. NaNs count as equal."""
        pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
        unequal = ((x != y) & ((x == x) | (y == y)) for x, y in pairs)
        return np.any([x.reshape(self._none.size, -1).any(1) for x in unequal], 0)

    def _follow_refill(self) -> bool:
        """After a load or a transfer, the open episodes are another run's, and must not go on."""
        if refilled := self._refills != (refills := self._owner.refills[self._position]):
            self.memory.end_episodes(pool=self._pool)
            self._refills = refills
        return refilled

    def _copied(self, obs: Any) -> PyTree:
        return spaces.copied(self._obs_space, "obs", obs, self._envs)

    def _batched(self, obs: PyTree) -> PyTree:
        return obs if self._envs else jax.tree.map(lambda x: x[None], obs)
