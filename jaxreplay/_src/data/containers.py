"""Reaches tables and arrays through their common protocols. Other libraries open the files."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.inputs.casts import as_array
from jaxreplay._src.inputs.spec import label, named_leaves
from jaxreplay._src.records import PyTree

_LARGE_CELL = 2**10  # bytes. A list of such arrays is stacked a slice at a time.


class LazyMapping(Mapping[Any, Any]):
    """Named members, each fetched when it is first asked for. An `.npz` decodes at every fetch."""

    def __init__(self, names: Iterable[Any], fetch: Callable[[Any], Any]) -> None:
        self._names, self.fetch = dict.fromkeys(names), fetch
        self._fetched: dict[Any, Any] = {}

    def __getitem__(self, name: Any) -> Any:
        if name not in self._fetched:
            x = self.fetch(name)
            # A column of pandas or Arrow has labels or chunks, and its cells may hold arrays.
            is_series = hasattr(type(x), "value_counts") and not hasattr(type(x), "columns")
            self._fetched[name] = np.asarray(x) if is_series else x
        return self._fetched[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def as_group(x: Any) -> LazyMapping | None:
    """`x` as named members, if it is a mapping, a table, a record or a list of steps."""
    if isinstance(x, LazyMapping):
        return x
    if isinstance(x, np.ndarray) and x.dtype == object and not x.shape:  # as np.save wraps a dict
        return as_group(x.item())
    if hasattr(type(x), "dtype"):
        if names := getattr(x.dtype, "names", None):
            return LazyMapping(names, x.__getitem__)
        return _transposed(x) if holds_objects(x) else None
    for attribute in "column_names", "keys", "columns":  # Arrow; mappings, pandas and zarr; Polars
        if hasattr(type(x), attribute):
            names = getattr(x, attribute)
            return LazyMapping(names() if callable(names) else names, x.__getitem__)
    if hasattr(x, "_fields") or dataclasses.is_dataclass(x):
        names = getattr(x, "_fields", None) or [field.name for field in dataclasses.fields(x)]
        return LazyMapping(names, lambda name: getattr(x, name))
    return _transposed(x) if isinstance(x, list) else None


def holds_objects(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == object and x.ndim == 1


def _transposed(steps: Any) -> LazyMapping | None:
    """A record for each step, as a list of values for each name."""
    if not len(steps) or isinstance(steps[0], list) or (first := as_group(steps[0])) is None:
        return None
    records = [x if isinstance(x, dict) else as_group(x) or {} for x in steps]

    def column(name: Any) -> list[Any]:
        if lacking := [i for i, x in enumerate(records) if name not in x]:
            raise ValueError(f"step 0 has {name!r}, but step {lacking[0]} has not.")
        return [x[name] for x in records]

    return LazyMapping(first, column)


def find(data: Any, name: str) -> Any:
    """The column or group `name`, or None. Slashes lead into groups, nested or flattened."""
    if (group := _members(data)) is None:
        return None
    if name in group:
        return group[name]
    head, _, rest = name.partition("/")
    if rest and head in group:
        return find(group[head], rest)
    below = [key for key in group if isinstance(key, str) and key.startswith(f"{name}/")]
    members = {key.removeprefix(f"{name}/").partition("/")[0] for key in below}
    return {member: find(group, f"{name}/{member}") for member in members} or None


def _members(x: Any) -> Mapping[Any, Any] | None:
    group = as_group(x)
    if group is None and isinstance(x, tuple):
        return {str(i): part for i, part in enumerate(x)}
    return group


def walk(
    data: Any, skip: Callable[[str], bool] = lambda _: False, path: str = ""
) -> Iterator[tuple[str, Any]]:
    """The members that are no groups, with their paths. Those to `skip` are never fetched."""
    if (group := _members(data)) is None:
        yield path, data
        return
    for name in group:
        if not skip(below := f"{path}/{name}" if path else str(name)):
            try:
                yield from walk(group[name], skip, below)
            except ValueError:  # It is pickled, or only some steps have it. So it is no column.
                continue


def as_columns(x: Any, name: str) -> PyTree:
    """`x` as a pytree of numeric arrays. Those that lie in a file stay there."""
    if x is None or (isinstance(x, np.ndarray) and x.shape and x.dtype.kind in "biuf"):
        return x
    if not isinstance(x, dict | list) and not jax.tree_util.all_leaves([x]):  # It keeps its type.
        parts, structure = jax.tree.flatten_with_path(x, lambda part: part is not x)
        named = ((part, label(name, jax.tree_util.keystr(key, simple=True))) for key, part in parts)
        return jax.tree.unflatten(structure, [as_columns(*pair) for pair in named])
    if (group := as_group(x)) is not None:
        return {key: as_columns(group[key], label(name, str(key))) for key in group}
    if not (column := as_column(x, name)).shape:
        raise ValueError(f"{name} is a single value, but a column has one for each step.")
    return column


def as_column(x: Any, name: str) -> Any:
    """`x` as something numeric, with a shape and a dtype, whose slices NumPy can read."""
    if isinstance(dtype := getattr(x, "dtype", None), np.dtype) and dtype.kind != "O":
        if dtype.kind not in "biuf":
            as_array(np.zeros(0, native(dtype)), name)  # It refuses what is no number.
        return np.asarray(x) if isinstance(x, jax.Array) else x
    cells = x if isinstance(x, list) else np.asarray(x)
    if isinstance(cells, np.ndarray) and (cells.dtype != object or not cells.shape):
        return as_array(cells, name)
    if len(cells) and (first := _stacked(cells[:1], name)).nbytes >= _LARGE_CELL:
        shape = (len(cells), *first.shape[1:])
        return Sliceable(shape, first.dtype, lambda at: _stacked(cells[at], name))
    return _stacked(cells, name)


def _stacked(cells: Sequence[Any] | np.ndarray, name: str) -> np.ndarray:
    def plain(x: Any) -> Any:  # Arrow gives a cell with several axes as arrays of arrays.
        is_nested = isinstance(x, np.ndarray) and x.dtype == object and x.shape
        return list(map(plain, x)) if is_nested else x

    return np.asarray(as_array(list(map(plain, cells)), name))


@dataclasses.dataclass(frozen=True)
class Sliceable:
    """A column whose rows are made when a slice of them is asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype
    rows: Callable[[slice], Any]

    def __getitem__(self, at: slice) -> Any:
        return self.rows(slice(*at.indices(self.shape[0])))


def without_first_row(column: Any) -> Any:
    """`column[1:]`, which for a column in a file would read all of it."""
    shape = (max(column.shape[0] - 1, 0), *column.shape[1:])
    return Sliceable(shape, column.dtype, lambda at: column[at.start + 1 : at.stop + 1])


def read(column: Any, at: slice = slice(None)) -> np.ndarray:
    x = np.asarray(column[at])
    return x.astype(native(x.dtype), copy=False)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def length(columns: PyTree, name: str) -> int:
    if columns is None or isinstance(columns, np.ndarray):
        return 0 if columns is None else len(columns)
    lengths = {label(name, path): x.shape[0] for path, x in named_leaves(columns)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of {name} differ in length: {lengths}.")
    return max(lengths.values(), default=0)


def squeezed(x: np.ndarray) -> np.ndarray:
    return x[:, 0] if x.shape[1:] == (1,) else x
