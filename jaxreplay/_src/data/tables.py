"""Opens a data set as a series of tables: one for all of it, or one for each episode or shard."""

import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.data.columns import Columns, Naming, numeric
from jaxreplay._src.data.containers import LazyMapping, as_group, find, holds_objects, walk
from jaxreplay._src.data.layouts import MINARI

_SAMPLED = 8  # members of a group, to see whether they are episodes


class Tables:
    """Iterating gives each table's `Columns`. If `is_indexable`, so does indexing."""

    def __init__(self, data: Any, naming: Naming) -> None:
        if hasattr(data, "iterate_episodes") and naming.layout.name in ("d4rl", "episodes"):
            naming = Naming(MINARI, naming.columns, naming.extras)
        self.naming, self._data = naming, data
        self._keys: list[Any] | range | None = None
        self._fetch: Callable[[Any], Any] = lambda key: data[key]
        self._whole: LazyMapping | None = None
        self._begun: Iterator[Any] | None = None  # the first pass, if it has had to look ahead
        if not (isinstance(data, list) or holds_objects(data)):
            self._whole = as_group(data)
        if self._whole is None:
            self._open_series(data)
        elif (keys := self._episodes_in(self._whole)) is not None:
            self._keys, self._fetch, self._whole = keys, self._whole.fetch, None
        self.is_indexable = self._whole is not None or self._keys is not None
        self.is_read_once = not self.is_indexable and isinstance(data, Iterator)
        self.count = None if self._keys is None else len(self._keys)

    def _open_series(self, data: Any) -> None:
        is_path = isinstance(data, str | bytes | os.PathLike)
        is_sequence = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        is_array = hasattr(data, "shape") and not holds_objects(data)
        if is_path or is_array or not (is_sequence or isinstance(data, Iterable)):
            hint = " Open it with minari.load_dataset, h5py.File, zarr.open or np.load."
            raise TypeError(
                f"data must be a table, a mapping of arrays or an iterable of episodes, got "
                f"{type(data).__name__}.{hint if is_path else ''}"
            )
        is_stream = isinstance(data, Iterable) and not isinstance(data, Sequence | np.ndarray)
        if is_sequence and (not is_stream or hasattr(data, "iterate_episodes")):
            self._keys = range(len(data))
        members = self._members()
        seen = list(itertools.islice(members, 1))

        def second() -> Any:
            seen.extend(itertools.islice(members, 1))
            return seen[1] if len(seen) > 1 else None

        if seen and _is_step(seen[0], second, self.naming):
            self._whole, self._keys = as_group([*seen, *members]), None
        else:
            self._begun = itertools.chain((seen.pop(0) for _ in range(len(seen))), members)

    def _episodes_in(self, group: LazyMapping) -> list[Any] | None:
        """The names of the group's episodes, by the numbers in them. None if it has columns."""
        if _has_actions(group, self.naming) or "steps" in group:
            return None
        names = [name for name in group if name not in self.naming.ignored]
        try:
            members = [group[name] for name in names[:_SAMPLED]]
        except ValueError:  # It is pickled.
            return None
        tables = [x for x in map(self._table, members) if x is not None]
        is_uniform = len(tables) > 1 and all({*x} == {*tables[0]} for x in tables)
        has_arrays = any(as_group(x) is None and getattr(x, "shape", ()) for x in members)
        if any(_has_actions(x, self.naming) or "steps" in x for x in tables) or (
            is_uniform and not has_arrays
        ):
            return sorted(names, key=lambda x: list(map(int, re.findall(r"\d+", str(x)))))
        return None

    def _members(self) -> Iterator[Any]:
        return iter(self._data) if self._keys is None else map(self._fetch, self._keys)

    def __iter__(self) -> Iterator[Columns | None]:
        """None stands for a member that is no table, such as a scalar beside a file's episodes."""
        if self._whole is not None:
            yield self[0]
            return
        members, self._begun = self._begun or self._members(), None
        for i, member in enumerate(members):
            yield self._columns(member, i if self._keys is None else self._keys[i])

    def __getitem__(self, i: int) -> Any:
        if self._whole is not None:
            return Columns(self._whole, self.naming)
        assert self._keys is not None
        return self._columns(self._fetch(self._keys[i]), self._keys[i])

    def _table(self, member: Any) -> LazyMapping | None:
        """As `as_group`, but any object will do whose attributes are an episode's columns."""
        if (table := as_group(member)) is not None or hasattr(member, "shape"):
            return table
        table = as_group(getattr(member, "__dict__", None))
        if table is None or not isinstance(member, Iterable) or _has_actions(table, self.naming):
            return table
        return None

    def _columns(self, member: Any, key: Any) -> Columns | None:
        table, has_steps = self._table(member), False
        is_value = member is None or np.isscalar(member) or hasattr(member, "shape")
        if table is None and is_value and isinstance(self._keys, list):
            return None
        if table is not None and "steps" in table and not _has_actions(table, self.naming):
            table, has_steps = as_group(member := table["steps"]), True
        if table is None and isinstance(member, Iterable) and not isinstance(member, str):
            if not (steps := list(member)):
                return None
            table = as_group(steps)
        if table is None:
            raise TypeError(
                f"episode {key!r} must be a mapping of arrays, a table or a list of steps that are "
                f"mappings, got {type(member).__name__}. Give its parts names, as in "
                f"{{'observations': ..., 'actions': ...}}."
            )
        return Columns(table, self.naming, key, has_steps)


def _has_actions(table: LazyMapping, naming: Naming) -> bool:
    paths = jax.tree.leaves(naming.locate(table, "actions"))
    return bool(paths) and find(table, paths[0]) is not None


def _is_step(member: Any, second: Callable[[], Any], naming: Naming) -> bool:
    """Whether the first member of a series is a single step. `second()` gives the next member."""
    if isinstance(member, list) or (table := as_group(member)) is None:
        return False
    data = Columns(table, naming)

    def shape(role: str) -> tuple[int, ...] | None:
        """That of the role's first numeric leaf."""
        paths = jax.tree.leaves(data.paths.get(role))
        found = (numeric(x) for path in paths for _, x in walk(find(table, path)))
        return next((x.shape for x in found if x is not None), None)

    obs, action, reward = map(shape, ("observations", "actions", "rewards"))
    if obs is None or action is None:  # That is an error, whose advice should suit the data.
        return any(np.isscalar(table.get(name)) for name in ("rewards", "reward", "rew"))
    if () in (obs, action, reward) or (reward and reward[0] != 1):
        return () in (obs, action, reward)
    spare = naming.layout.last_row == "either"
    if not 0 <= obs[0] - action[0] <= spare or (reward and action[0] != 1):
        return True
    # A step whose observation and action are vectors of one length looks like an episode.
    if shape("episode_ids") != () or len(action) > 1 or (other := as_group(second())) is None:
        return False
    return np.array_equal(Columns(other, naming).raw("episode_ids"), data.raw("episode_ids"))
