"""Finds and checks the columns of a data set. Other libraries open the files."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.inputs.casts import as_array, cast
from jaxreplay._src.inputs.spec import label, named_leaves
from jaxreplay._src.records import PyTree

# What other libraries call the layouts' columns. These names only ever go into advice.
_OTHER_NAMES = {
    "observations": ("obs", "observation", "states", "state"),
    "next_observations": ("next_obs", "next_observation", "next_states", "next_state"),
    "actions": ("action", "acts"),
    "rewards": ("reward", "rews"),
    "terminals": ("terminations", "terminated", "terminal", "is_terminal", "dones", "done"),
    "timeouts": (
        *("episode_terminals", "truncations", "truncated", "truncateds", "timeout", "is_last"),
        *("dones", "dones_float", "done"),
    ),
}


class Columns:
    """The arrays in `data`, by a layout's names. `renamed` is the user's `columns=`.

    `title` names the data in messages. Each warning is given once for all that share `warned`.
    """

    def __init__(
        self, data: Mapping[str, Any], renamed: Mapping[str, Any], title: str, warned: set[str]
    ) -> None:
        self._data, self._renamed, self.title, self._warned = data, renamed, title, warned
        self.names = list(data.keys())
        self._used = set(jax.tree.leaves(dict(renamed)))
        self.steps = 0  # A layout sets it, before it asks for a `sized` column.

    def has(self, name: str) -> bool:
        return self._renamed.get(name, name if name in self.names else None) is not None

    @property
    def unused(self) -> list[str]:
        return [x for x in self.names if x not in self._used and x not in self._renamed]

    def get(self, name: str, required: bool = True) -> PyTree:
        """A pytree of things that can be sliced into arrays. Those in a file stay there."""
        found = self.raw(name)
        if found is None and required:
            raise self.refusal(f"has no {name!r}", name)
        return _sliceable(found, name)

    def raw(self, name: str) -> Any:
        def named(path: str) -> Any:
            if (found := find(self._data, path)) is None:
                raise self.refusal(f"has no {path!r}, which columns= names for {name!r}")
            return found

        self._used.add(name)
        if name in self._renamed:
            return jax.tree.map(named, self._renamed[name])
        return find(self._data, name)

    def sized(self, name: str, required: bool = True, spare: tuple[int, ...] = (0,)) -> PyTree:
        """A column with a row for each step, and one of these numbers of `spare` rows."""
        column = self.get(name, required)
        if column is not None and (n := length(column, name)) - self.steps not in spare:
            raise ValueError(
                f"{name} has {n:,} rows, but {self.title} has {self.steps:,} steps, so {name} "
                f"should have {self.steps + spare[0]:,} rows."
            )
        return column

    def flags(self, name: str) -> np.ndarray:
        flags = squeezed(read(self.sized(name), slice(None)))
        if flags.ndim != 1:
            raise ValueError(
                f"{name} must have one flag for each step, but has shape {flags.shape}."
            )
        return np.asarray(cast(flags, np.dtype(bool), name))

    def refusal(self, fault: str, *lacking: str) -> ValueError:
        """An error that lists the columns, and shows how to name those that are `lacking`."""
        message = f"{self.title} {fault}. Its columns are {self.names[:40]}."
        groups = [x for x in self.names[:40] if isinstance(self._data[x], Mapping)]
        if "masks" in self.names and {"dones", "dones_float"} & {*self.names}:
            return ValueError(f"{message} Those are jaxrl's, so pass layout='jaxrl'.")
        if lacking and groups == self.names[:40] and not self._used & {*groups}:
            return ValueError(
                f"{message} If each is an episode, pass layout='episodes'. If one holds the "
                f"episodes, as robomimic's 'data' does, pass that one as the data too."
            )
        if lacking == ("rewards",) and not self._candidates("rewards"):
            message += " For OGBench's files, pass layout='ogbench'."
        if lacking:
            guesses = {name: found[0] for name in lacking if (found := self._candidates(name))}
            repair = dict(self._renamed) | (guesses or {lacking[0]: "..."})
            message += f" If one of them has that meaning, name it: columns={repair}."
        return ValueError(message)

    def warn_of_likely(self, *absent: str) -> None:
        """Warn if an optional column is `absent` while an unused one seems to be it."""
        for name in absent:
            if name not in self._renamed and not self.has(name):
                for other in self._candidates(name)[:1]:
                    repair = dict(self._renamed) | {name: other}
                    self.warn_of(other, f"If it means {name!r}, pass columns={repair}.")

    def warn_of(self, name: str, repair: str) -> None:
        if name in self.unused and name not in self._warned:
            self._warned.add(name)
            warn(
                f"the column {name!r} is ignored, so episodes may be read wrongly. {repair} To "
                f"ignore it without a warning, add {name!r}: None to columns=."
            )

    def _candidates(self, name: str) -> list[str]:
        return [x for x in _OTHER_NAMES.get(name, ()) if x in self.unused]


def find(data: Any, name: str) -> Any:
    """The column or group `name`. Slashes lead into groups, whether nested or flattened."""
    if isinstance(data, tuple):
        data = {str(i): part for i, part in enumerate(data)}
    if name in data:
        return data[name]
    group, _, rest = name.partition("/")
    if rest and group in data and isinstance(data[group], Mapping | tuple):
        return find(data[group], rest)
    below = [key for key in data if isinstance(key, str) and key.startswith(f"{name}/")]
    members = {key.removeprefix(f"{name}/").partition("/")[0] for key in below}
    return {member: find(data, f"{name}/{member}") for member in members} or None


def _sliceable(x: Any, name: str) -> PyTree:
    if isinstance(x, Mapping):
        return {key: _sliceable(x[key], f"{name}.{key}") for key in x}
    if isinstance(x, tuple):
        return tuple(_sliceable(part, f"{name}.{i}") for i, part in enumerate(x))
    if x is None:
        return None
    listed = isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim == 1)
    if listed and any(isinstance(first, Mapping) for first in x[:1]):
        raise TypeError(
            f"{name} has a dict for each step, but must be one dict of arrays. Stack them: "
            f"jax.tree.map(lambda *xs: np.stack(xs), *{name})."
        )
    try:
        if isinstance(x, jax.Array) or not hasattr(x, "shape"):
            x = np.asarray(as_array(x, name))
        if not x.shape:
            raise ValueError(f"{name} is a single value, but a column has one for each step.")
        as_array(read(x, slice(1)), name)
    except TypeError as error:
        column, *path = name.split(".")
        if not path:
            raise
        raise TypeError(
            f"{error} Or pick the other leaves, as in "
            f"columns={{{column!r}: {{'image': '{column}/image'}}}}."
        ) from None
    return x


def read(column: Any, at: slice) -> np.ndarray:
    x = np.asarray(column[at])
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def length(column: PyTree, name: str) -> int:
    lengths = {label(name, path): len(x) for path, x in named_leaves(column)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of {name} differ in length: {lengths}.")
    return max(lengths.values(), default=0)


def squeezed(x: np.ndarray) -> np.ndarray:
    return x[:, 0] if x.shape[1:] == (1,) else x
