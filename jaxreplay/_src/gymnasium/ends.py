"""Finds out what happened at an episode's end, where the flags alone do not tell."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.gymnasium.description import Description
from jaxreplay._src.gymnasium.infos import Info
from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.records import PyTree

_PATIENCE = 3  # So many final observations may equal the next episode's first without a warning.


class AtariGames:
    """With `life_loss_info=True`, ALE's vector environment terminates without resetting."""

    def __init__(self) -> None:
        self._began: Any = -1  # for each environment, the frame at which its game began

    def go_on(self, info: Info) -> np.ndarray:
        """bool[env]: who is in the same game as at the last call. Call it at every step."""
        keys = "frame_number", "episode_frame_number"
        everyone = np.ones(info.envs, bool)
        total, in_game = (list(info.lookup([key], everyone).values()) for key in keys)
        if not total or not in_game:  # A wrapper has removed them.
            return ~everyone
        before, self._began = self._began, np.subtract(total, in_game)
        return before == self._began


class FinalObservations:
    """Reads `info["final_obs"]` of a vector environment that resets in the step of an end."""

    def __init__(self, env: Description, are_required: bool) -> None:
        self._env, self._are_required = env, are_required
        # An environment that refills one array overwrites each final observation as it resets. So
        # they are trusted only once one has differed from the first observation after it.
        self._are_trusted, self._doubts = env.is_atari, 0

    def of(
        self, info: Info, before: PyTree, after: PyTree, went_on: np.ndarray
    ) -> tuple[PyTree, np.ndarray]:
        """The `final_obs` of a step between two observations, and bool[env]: it is unknown.

        Where it is unknown, `before` stands in for it. `went_on` marks who was not reset after all.
        """
        found = info.lookup(["final_obs"], info.was_reset)
        for env in np.flatnonzero(info.was_reset & went_on).tolist():
            found[env] = jax.tree.map(lambda x, env=env: x[env], after)
        unknown = info.was_reset.copy()
        unknown[list(found)] = False
        if self._are_required and unknown.any():
            raise ValueError(
                "keep_final_obs=True needs info['final_obs'] at each episode's end, and this "
                "environment gives none. Leave the option out, or wrap the environment to add it."
            )
        final_obs = self._merged(before, found)
        if not self._are_trusted:
            self._are_trusted = (spaces.differ(final_obs, after) & info.was_reset & ~unknown).any()
        if not self._are_trusted:
            doubtful = spaces.differ(final_obs, before)  # Who stood still has lost nothing.
            self._count(int(doubtful.sum()))
            final_obs, unknown = before, unknown | doubtful
        return final_obs, unknown

    def _merged(self, obs: PyTree, found: dict[int, Any]) -> PyTree:
        return spaces.replaced(self._env.obs_space, "info['final_obs']", obs, found, self._env.envs)

    def _count(self, doubts: int) -> None:
        earlier, self._doubts = self._doubts, self._doubts + doubts
        if earlier < _PATIENCE <= self._doubts:
            warn(
                "info['final_obs'] keeps equalling the next episode's first observation, so it is "
                "ignored, and truncated steps are only bootstrapped from. The environment probably "
                "refills one array: make its step and reset return copies."
            )
