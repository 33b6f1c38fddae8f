"""Under autoreset="manual", refuses a step that does not start where the last one ended.

A buffer takes each step's next observation from the following step. If steps were left out in
between, it would hold a transition that never happened.
"""

import functools
from typing import Self

import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory.adds import Add


class Gaps:
    """Follows the episodes of one pool. Call `check` before an add is queued, and `follow` after.

    In between, the add's environments count as having no episode. So an interrupt can cause a
    missed check, but never a wrong refusal.
    """

    def __init__(self, example: Spec, envs: int) -> None:
        self._obs, self._final_obs = (example.find(x, x) for x in ("obs", "final_obs"))
        self._flags = [
            i for i, x in enumerate(example.leaves) if x.path in ("terminated", "truncated")
        ]
        self._paths = [example.leaves[i].path for i in self._obs]
        self._running = np.zeros(envs, bool)
        self._expected: dict[int, np.ndarray] = {}  # by leaf, each environment's last final_obs
        # The newest single steps, by their `envs`, which the two above do not show yet. Comparing
        # their bytes with the next step's is many times quicker than using NumPy.
        self._newest: dict[bytes, Add] = {}
        groups = self._obs, self._final_obs, self._flags
        self._places = functools.cache(lambda form: [form.place(x) for x in groups])

    @classmethod
    def of(cls, pool: Config) -> Self | None:
        is_checked = pool.autoreset == "manual" and pool.step.final_obs is not None
        return cls(pool.example, pool.lanes) if is_checked else None

    def check(self, add: Add) -> None:
        last = self._newest.pop(add.envs, None)
        if last is None:
            self._take_newest()
        elif add.is_one_step and self._surely_follows(last, add):
            return
        else:
            self._take(last)
        form, envs = add.form, self._envs(add)
        kept, columns = form.kept(add), np.arange(form.columns)
        # For each row, its column's previous step, counted from 1. Before the add's own, it is 0.
        previous = np.roll(np.maximum.accumulate(_numbered(kept)), 1, 0)
        previous[0] = 0
        goes_on = kept & np.vstack([self._running[envs], ~self._ends(add)])[previous, columns]
        for path, obs, final in zip(self._paths, self._obs, self._final_obs, strict=True):
            finals = form.leaf_bytes(add, final)
            finals = np.vstack([self._expected_of(final, finals)[None, envs], finals])
            differs = (finals[previous, columns] != form.leaf_bytes(add, obs)).any(-1)
            if (gaps := np.argwhere(goes_on & differs)).size:
                time, column = gaps[0]
                when = f", at time {time} of this add" if add.time > 1 else ""
                raise ValueError(
                    f"step.{path} of environment {envs[column]}{when} is not the final_obs of its "
                    f"last step, whose episode has not ended. Nothing was stored. If you reset it "
                    f"or left steps out, first call memory.end_episodes(final_obs=...) with that "
                    f"step's final_obs, or add that step with truncated=True. If final_obs is a "
                    f"placeholder, or is normalized otherwise, use autoreset='same_step', which "
                    f"stores the same without this check."
                )
        self._running[envs] = self._running[envs] & ~kept.any(0)

    def follow(self, add: Add) -> None:
        if add.is_one_step:
            self._newest[add.envs] = add
        else:
            self._take(add)

    def forget(self, where: np.ndarray | None = None) -> None:
        """Do not check the next step of these environments, or of any."""
        if where is None:
            self._newest.clear()
            self._running.fill(False)
        else:
            self._take_newest()
            self._running &= ~where

    def _surely_follows(self, last: Add, add: Add) -> bool:
        (words, apart), (last_words, last_apart), (flags, _) = self._places(add.form)
        is_same = add.words[words] == last.words[last_words]
        if is_same and add.apart[apart] == last.apart[last_apart]:
            return True
        return add.form.columns == 1 and any(last.words[flags])

    def _take_newest(self) -> None:
        while self._newest:
            self._take(self._newest.popitem()[1])

    def _take(self, add: Add) -> None:
        """Note how each of its environments stands after `add`."""
        last = _numbered(add.form.kept(add)).max(0) - 1
        columns = np.flatnonzero(last >= 0)
        envs, at = self._envs(add)[columns], (last[columns], columns)
        for final in self._final_obs:
            finals = add.form.leaf_bytes(add, final)
            self._expected_of(final, finals)[envs] = finals[at]
        self._running[envs] = ~self._ends(add)[at]

    def _expected_of(self, leaf: int, like: np.ndarray) -> np.ndarray:
        if leaf not in self._expected:
            self._expected[leaf] = np.zeros((len(self._running), like.shape[-1]), np.uint8)
        return self._expected[leaf]

    def _ends(self, add: Add) -> np.ndarray:
        return np.concatenate([add.form.leaf_bytes(add, i) for i in self._flags], -1).max(-1) > 0

    def _envs(self, add: Add) -> np.ndarray:
        return np.frombuffer(add.envs, np.int32) if add.envs else np.arange(len(self._running))


def _numbered(kept: np.ndarray) -> np.ndarray:
    """For `[time, column]` flags, the time counted from 1, and 0 where they are false."""
    return kept * np.arange(1, len(kept) + 1)[:, None]
