"""Decides whether an episode goes on from one table into the next, as it does in shards."""

from typing import Any, Literal

import jax
import numpy as np

from jaxreplay._src.data.advice import call
from jaxreplay._src.data.columns import Columns
from jaxreplay._src.data.containers import read
from jaxreplay._src.data.layouts import ENDS
from jaxreplay._src.data.reader import TableSteps
from jaxreplay._src.records import PyTree


class Seams:
    """An episode goes on if no flag has ended it, and the next table begins with its id.

    But files may each number their episodes from the same start. So the data set's first id only
    counts if a next observation confirms it, or if some table begins with another id.
    """

    def __init__(self) -> None:
        self._first_id: Any = None
        self._open_id: Any = None  # of the last table's last episode, unless a flag has ended it
        self._next_obs: list[np.ndarray] = []  # after that table's last step, if it is known
        self._has_other_ids = self._ids_go_on = self._ids_restart = False
        # For the error, if the ids settle nothing: a table's key, and the call that ignores them
        self._doubt: tuple[Any, str] | None = None

    def before(self, part: TableSteps, data: Columns) -> Literal["end", "jump", "step"]:
        """What leads into `part` from the part that was passed before it.

        At a jump the episode goes on, but not from its next observation, so it is truncated.
        """
        open_id, next_obs, self._open_id = self._open_id, self._next_obs, None
        if (ids := part.ids) is None:
            return "end"
        self._first_id = ids[0] if self._first_id is None else self._first_id
        is_first_id = bool(ids[0] == self._first_id)
        self._ids_go_on |= not is_first_id
        self._ids_restart |= is_first_id and self._has_other_ids
        self._has_other_ids |= bool((ids != self._first_id).any())
        if part.is_open:
            self._open_id = ids[-1]
            self._next_obs = _row(part.steps.final_obs, len(part.steps.terminated) - 1)
        if open_id is None or open_id != ids[0]:
            return "end"
        if next_obs:
            pairs = zip(next_obs, _row(part.steps.obs, 0), strict=False)  # The survey checks.
            if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                return "end" if is_first_id else "jump"
        elif is_first_id:
            self._doubt = self._doubt or (data.key, _without_ids(data))
        return "step"

    def settle(self) -> None:
        """Refuse the data if tables were joined by an id that each of them may begin with."""
        if self._doubt and (self._ids_restart or not self._ids_go_on):
            key, arguments = self._doubt
            apart = "give each an id of its own" if self._has_other_ids else f"pass {arguments}"
            raise ValueError(
                f"table {key!r} begins with the episode id {self._first_id}, with which the table "
                f"before it ends, but the ids may start anew in each table. If that is one "
                f"episode, pass a single table, such as pandas.concat(data) or jax.tree.map(lambda "
                f"*x: np.concatenate(x), *data). If those are two episodes, {apart}."
            )


def _row(columns: PyTree, i: int) -> list[np.ndarray]:
    """Copies, in the precision in which they would be stored."""
    rows = (read(x, slice(i, i + 1)) for x in jax.tree.leaves(columns))
    return [x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for x in rows]


def _without_ids(data: Columns) -> str:
    """The call under which each table is one episode."""
    columns = data.naming.columns | {"episode_ids": None}
    columns |= dict.fromkeys(jax.tree.leaves(data.paths["episode_ids"]))
    if not data.layout.terminator and not data.has(*{*ENDS} - {"episode_ids"}):
        columns["timeouts"] = None
    return call(None, columns)
