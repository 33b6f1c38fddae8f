"""Finds the column that fills each role, by a layout's names and the user's `columns=`."""

import fnmatch
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.data.containers import (
    LazyMapping,
    as_column,
    as_columns,
    find,
    length,
    read,
    squeezed,
    walk,
)
from jaxreplay._src.data.layouts import ROLES, DataLayout
from jaxreplay._src.inputs.casts import cast
from jaxreplay._src.records import PyTree


class Reading(NamedTuple):
    """One way to understand a data set: under `condition`, add `columns` to the call."""

    condition: str
    columns: Mapping[str, PyTree]


class Unclear(ValueError):
    """The columns do not settle what a table means. `advice.py` completes the message."""

    def __init__(self, fault: str, *readings: Reading) -> None:
        super().__init__(fault)
        self.readings = readings


class Lacking(Unclear):
    """A column that fills one of `roles` is needed."""

    def __init__(self, fault: str, *roles: str) -> None:
        super().__init__(fault)
        self.roles = roles


class Naming:
    """The arguments of `from_dataset` that say what the columns mean."""

    def __init__(
        self, layout: DataLayout, columns: Mapping[str, PyTree], extras: list[str]
    ) -> None:
        if not isinstance(columns, Mapping):
            raise TypeError(f"columns must be a dict from the layout's names, got {columns!r}.")
        self.layout, self.columns, self.extras = layout, dict(columns), extras
        # A key is a role or the layout's name for one. The name counts first.
        roles = {x: x for x in [*extras, *ROLES]}
        roles |= {name: role for role, names in layout.names.items() for name in names}
        self.ignored = {key for key, paths in columns.items() if paths is None}
        self.declined = {roles[key] for key in self.ignored if key in roles}
        self.paths: dict[str, PyTree] = {}
        for key, paths in columns.items():
            if not all(isinstance(x, str) for x in jax.tree.leaves(paths)):
                raise TypeError(f"columns[{key!r}] must name columns of the data, got {paths!r}.")
            if key not in roles and paths is not None:
                raise ValueError(
                    f"columns maps the layout's names to the data's, but {key!r} is none of "
                    f"{list(roles)}."
                )
            if paths is not None or key in ROLES:
                self.paths[roles[key]] = self.paths.get(roles[key]) or paths

    def locate(self, table: LazyMapping, role: str) -> PyTree:
        """The paths of the columns that fill `role`, or None."""
        if role in self.paths:
            return self.paths[role]
        for name in self.layout.names.get(role, ()):
            if name.endswith("*"):
                own = [x for x in fnmatch.filter(map(str, table), name) if x not in self.ignored]
                stem = name[:-1]
                return {x.removeprefix(stem): x for x in own if not x.endswith("_is_pad")} or None
            if name not in self.ignored and find(table, name) is not None:
                return name
        return None


class Columns:
    """The columns of one table, by role.

    `key` is the table's number or name, if the data set has several. With `has_steps`, it stood
    under "steps", as in RLDS.
    """

    def __init__(
        self, table: LazyMapping, naming: Naming, key: Any = None, has_steps: bool = False
    ) -> None:
        self.table, self.naming, self.layout = table, naming, naming.layout
        self.key, self.is_member, self.has_steps = key, key is not None, has_steps
        self.title = f"episode {key!r}" if self.is_member else "data"
        self._converted: dict[str, PyTree] = {}
        located = {role: naming.locate(table, role) for role in ROLES}
        self.paths = {role: paths for role, paths in located.items() if paths is not None}

    def under(self, layout: DataLayout, columns: Mapping[str, PyTree]) -> "Columns":
        """The same table, as another call would name it."""
        naming = Naming(layout, columns, self.naming.extras)
        return Columns(self.table, naming, self.key, self.has_steps)

    def has(self, *roles: str) -> bool:
        return any(role in self.paths for role in roles)

    def lacks(self, role: str) -> bool:
        """Whether no column fills `role`, and the user has not said that none does."""
        return role not in self.paths and role not in self.naming.declined

    def raw(self, role: str) -> Any:
        """What the table holds for `role`, or None."""
        return self._found(self.paths.get(role), role)

    def _found(self, paths: PyTree, role: str) -> Any:
        def one(path: str) -> Any:
            if (found := find(self.table, path)) is None and path not in self.table:
                raise Unclear(f"has no {path!r}, which is named for {role!r}")
            return found

        return jax.tree.map(one, paths)

    def get(self, role: str) -> PyTree:
        """The role's numeric arrays, or None."""
        if role in self.paths and role not in self._converted:
            self._converted[role] = self._numeric(self.paths[role], role)
        return self._converted.get(role)

    def extra(self, name: str) -> PyTree:
        """The column that `extras=` names. Minari's stand under `infos`."""
        if name in self.naming.paths:
            return self._numeric(self.naming.paths[name], name)
        for path in name, f"infos/{name}", f"extras/{name}":
            if find(self.table, path) is not None:
                return self._numeric(path, name)
        infos = [path for path, _ in walk(find(self.table, "infos") or {})]
        known = f". Its infos are {infos}" if infos else ""
        raise Unclear(f"has no {name!r} for extras={known}")

    def _numeric(self, paths: PyTree, role: str) -> PyTree:
        found = jax.tree.map(_side_by_side, paths, self._found(paths, role), is_leaf=_is_names)
        try:
            return as_columns(found, role)
        except TypeError as error:
            picks = {
                path.replace("/", "."): f"{paths}/{path}" if isinstance(paths, str) else paths[path]
                for path, x in walk(found)
                if path and (isinstance(paths, str) or path in paths) and numeric(x) is not None
            }
            if not picks:
                raise
            repair = self.naming.columns | {role: picks}
            raise TypeError(f"{error} To keep the other leaves, pass columns={repair}.") from None

    def sized(self, columns: PyTree, name: str, *allowed: int) -> PyTree:
        """`columns`, which must have one of these numbers of rows, unless it is None."""
        if columns is not None and (n := length(columns, name)) not in allowed:
            raise Unclear(f"has {n:,} rows of {name}, where its actions call for {allowed[0]:,}")
        return columns

    def flags(self, role: str, rows: int) -> np.ndarray:
        column = self.sized(self.get(role), role, rows)
        if not hasattr(column, "shape") or (flags := squeezed(read(column))).ndim != 1:
            shape = jax.tree.map(lambda x: x.shape, column)
            raise ValueError(f"{role} must have one flag for each step, but has shape {shape}.")
        return np.asarray(cast(flags, np.dtype(bool), role))

    @functools.cached_property
    def unused(self) -> dict[str, Any]:
        """By path, the numeric columns that nothing accounts for."""
        naming, roles = self.naming, self.paths | self.naming.paths
        named = {*jax.tree.leaves(roles), *naming.ignored, *naming.extras, "info", "infos"}
        named |= {name for names in self.layout.names.values() for name in names}
        # Where the user picked some leaves of the observations, the others were left out by choice.
        observed = [roles.pop(role, None) for role in ("observations", "next_observations")]
        named |= _parents(observed) - _parents(roles)
        patterns = (*self.layout.others, *(x for x in named if x.endswith(".*")))

        def skip(path: str) -> bool:
            is_named = any(path == x or path.startswith(f"{x}/") for x in named)
            return is_named or any(fnmatch.fnmatchcase(path, x) for x in patterns)

        found = {path: numeric(x) for path, x in walk(self.table, skip)}
        return {path: x for path, x in found.items() if x is not None}

    @functools.cached_property
    def unused_numbers(self) -> dict[str, np.ndarray]:
        """The values of those unused columns that are scalars, or have one number in a row."""
        return {
            path: squeezed(read(x)) if x.shape else np.asarray(x[()])
            for path, x in self.unused.items()
            if x.shape[1:] in ((), (1,))
        }


def numeric(x: Any) -> Any:
    """`x` as a column or a scalar, or None if it is text, ragged or the like."""
    try:
        return as_column(x, "")
    except (TypeError, ValueError):
        return None


def _is_names(paths: PyTree) -> bool:
    return isinstance(paths, list) and bool(paths) and all(isinstance(x, str) for x in paths)


def _side_by_side(paths: str | list[str], found: Any) -> Any:
    """The columns that a list names, as one vector in each row."""
    if isinstance(paths, str):
        return found
    columns = [as_columns(x, path) for x, path in zip(found, paths, strict=True)]
    if not all(len(getattr(x, "shape", ())) in (1, 2) for x in columns):
        raise ValueError(
            f"a list of names makes one vector, but not all of {paths} hold numbers or vectors. "
            f"To keep them apart, pass a dict or a tuple of the names."
        )
    length(dict(zip(paths, columns, strict=True)), "columns")
    return np.column_stack([read(x) for x in columns])


def _parents(paths: PyTree) -> set[str]:
    return {path.rpartition("/")[0] for path in jax.tree.leaves(paths)} - {""}
