"""Stores a recorder's steps in one pool, and ends the pool's episodes where the steps break off."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.gymnasium.description import Description
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.records import PyTree, Step


class Move(NamedTuple):
    """One step of the environments. It starts with the fields of a `Step`."""

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    final_obs: PyTree
    extras: PyTree
    next_obs: PyTree  # what `env.step` returned
    is_dummy: np.ndarray  # bool[env]: the step only reset the environment
    is_last: np.ndarray  # bool[env]: the episode needs no further step, not even a dummy
    lacks_final_obs: np.ndarray | None  # bool[env]: it was truncated, at an unknown observation


class _Episodes(NamedTuple):
    """The pool's episodes after the last step that was stored."""

    running: np.ndarray  # bool[env]: the episode still lacks its last observation
    next_obs: PyTree = None  # what followed that step
    lacks_next_obs: np.ndarray | None = None  # bool[env]: where `next_obs` is another episode's


class Writer:
    """Writes to a `pool` of a `memory`, which must fit `env`."""

    def __init__(self, env: Description, memory: ReplayMemory, pool: str | None) -> None:
        self._env, self._memory, self._pool = env, memory, pool
        whole = state.config_of(access.like(memory))
        self._position = whole.position(pool)
        self.config = env.checked(whole.pools[self._position])
        self._discount = jax.tree.map(
            lambda x: np.ones(env.envs + x.shape, x.dtype), self.config.step.discount
        )
        self._episodes = _Episodes(np.zeros(env.envs or 1, bool))
        # While a step is added: the pool's count of rows before it, and the episodes after it.
        self._adding: tuple[int, _Episodes] | None = None
        self._refills = access.refills(self._memory, self._position)
        self._token = object()  # The memory keeps it, and so must not keep the writer alive.

    def require_own_episodes(self) -> None:
        """Refuse to go on with episodes that another writer's steps have ended."""
        if self._added_last() or not self._episodes.running.any():
            return
        if self._refills == access.refills(self._memory, self._position):
            pool = "the memory" if self._pool is None else f"the pool {self._pool!r}"
            raise RuntimeError(
                f"another recorder, or memory.add, has written to {pool} in the middle of this "
                f"environment's episode, and so has ended it. To step several environments in "
                f"turn, record one vector environment, such as gymnasium.vector.SyncVectorEnv, or "
                f"give each writer its own pool of a jaxreplay.mixture. To go on, call env.reset."
            )

    def add(self, move: Move, wanted: Any) -> None:
        """Store the step of the environments `wanted`, and truncate the others' episodes."""
        self._catch_up()
        if not self._added_last():  # Another writer has ended any episodes of ours.
            self.end(self._episodes.running)
        # The memory recognizes a dummy step only if it has stored the end that came before it.
        wanted = np.where(move.is_dummy, self._episodes.running, wanted)
        mask = None if np.count_nonzero(wanted) == len(wanted) else wanted
        if mask is not None:
            self.end(~wanted)
            if not wanted.any():
                return
        truncated, final_obs, cut = move.truncated, move.final_obs, move.lacks_final_obs
        if self.config.step.final_obs is None:
            final_obs = cut = None
        elif cut is not None:  # The episode is ended apart, without a final observation.
            truncated, cut = np.logical_and(truncated, ~cut), cut & wanted
        step = Step(*move[:4], truncated, final_obs, move.extras, self._discount)
        after = _Episodes(wanted & ~move.is_last, move.next_obs, cut)
        self._adding = access.added(self._memory, self._position), after
        access.add_recorded(self._memory, step, mask=mask, pool=self._pool, recorder=self._token)
        self._episodes, self._adding = after, None
        if cut is not None:
            self._catch_up()

    def end(self, where: np.ndarray) -> None:
        """Truncate these environments' episodes, at the observations after their last steps."""
        self._catch_up()
        running, obs, _ = self._episodes
        if (where := where & running).any():
            if self._added_last():
                final_obs = self._env.batched(obs)
                self._memory.end_episodes(where=where, final_obs=final_obs, pool=self._pool)
            self._episodes = _Episodes(running & ~where, obs)

    def end_others(self) -> None:
        """End the episodes that an earlier run or a data set has left running."""
        self._memory.end_episodes(pool=self._pool)
        self._episodes = _Episodes(np.zeros_like(self._episodes.running))

    def _added_last(self) -> bool:
        return access.last_recorder(self._memory, self._position) is self._token

    def _catch_up(self) -> None:
        """Finish what an exception or a signal has interrupted, and notice a load or a transfer."""
        if self._adding:
            if access.added(self._memory, self._position) > self._adding[0]:
                self._episodes = self._adding[1]
            self._adding = None
        if self._refills != (refills := access.refills(self._memory, self._position)):
            self.end_others()
            self._refills = refills
        if (cut := self._episodes.lacks_next_obs) is not None:
            self._memory.end_episodes(where=cut, pool=self._pool)
            self._episodes = self._episodes._replace(lacks_next_obs=None)
