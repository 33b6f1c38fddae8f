"""Tells, by its values, whether an unused column could fill a role."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.data.columns import Columns
from jaxreplay._src.data.containers import find, length, read, walk
from jaxreplay._src.data.layouts import ENDS
from jaxreplay._src.data.reader import are_offsets
from jaxreplay._src.inputs.spec import named_leaves
from jaxreplay._src.records import PyTree

_FLAGS = ("terminals", "timeouts", "masks")
BOUNDED = {*_FLAGS, "valids", "discounts"}  # the roles whose values are at most 1
_COMPARED_ROWS = 64


class Lookalike(NamedTuple):
    name: str
    roles: list[str]
    paths: PyTree  # what `columns=` would map such a role to


def absent_roles(data: Columns) -> list[str]:
    """The optional roles that no column fills, and that would change the steps if one did."""
    unneeded = set()
    if data.has(*ENDS):
        unneeded |= {"timeouts", "episode_ids", "episode_ends"}
    if data.has("masks"):
        unneeded.add("terminals")
    if data.has("next_observations"):
        unneeded.add("valids")
    elif length(data.get("observations"), "") > length(data.get("actions"), ""):
        unneeded.add("next_observations")
    return [x for x in data.layout.optional if data.lacks(x) and x not in unneeded]


def lookalikes(data: Columns, roles: Sequence[str]) -> Iterator[Lookalike]:
    """The unused columns that could fill some of `roles`."""
    if not roles or not data.unused:
        return
    rows = length(data.get("actions"), "actions")
    waives_flags = any(x in data.naming.ignored and x not in data.table for x in _FLAGS)
    for name, x in data.unused_numbers.items():
        if x.any() and not (waives_flags and are_flags(x)):
            could = _roles_of(x, rows, data)
            if own := [role for role in roles if role in could]:
                yield Lookalike(name, own, name)
    if "next_observations" in roles and (found := _next_observations(data)):
        yield found


def are_flags(x: np.ndarray) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _roles_of(x: np.ndarray, rows: int, data: Columns) -> set[str]:
    """What a column of single numbers, which are not all 0, could be."""
    if not x.shape:
        return {"terminals"} if x.dtype == bool and data.is_member else set()
    is_integer, is_whole = x.dtype.kind in "iu", data.layout.is_episodic or data.layout.terminator
    if len(x) != rows:
        return {"episode_ends"} if is_integer and len(x) > 1 and are_offsets(x, rows) else set()
    roles, rises = set(), (x[1:] >= x[:-1]).all()
    if are_flags(x):
        roles |= {"terminals", "masks"}
        # Where each table is taken for an episode, flags that stay set until its end cut nothing.
        if not (is_whole and data.is_member):
            roles |= {"timeouts", "valids", "discounts"}
        elif not rises:
            roles.add("timeouts")
    counts_steps = is_integer and x.max() > 1 and ((x[1:] == x[:-1] + 1) | (x[1:] == x[0])).all()
    if x.dtype != bool and not (counts_steps and x[0] == 0):
        roles.add("rewards")
    if is_integer and rises and x[0] != x[-1] and (x[1:] == x[:-1]).any():
        roles.add("episode_ids")
    # Discounts are mostly not 0, and their largest is 1 or comes again. Other fractions differ.
    size = np.abs(x.astype(np.float32))
    top = size.max()
    is_capped = top == 1 or (0.5 <= top < 1 and np.count_nonzero(size == top) > 1)
    if is_capped and 2 * np.count_nonzero(x) > rows and (x != 1).any():
        roles.add("discounts")
    return roles


def _next_observations(data: Columns) -> Lookalike | None:
    """Unused columns that hold the observations a row later."""
    obs, found = data.get("observations"), {}
    leaves = {path.replace(".", "/"): x for path, x in named_leaves(obs)}
    for path, leaf in leaves.items():
        for name, column in data.unused.items():
            if column.shape == leaf.shape and _is_a_row_later(column, leaf):
                found[path] = name
                break
    if not found:
        return None
    path, name = next(iter(found.items()))
    group = name.removesuffix(f"/{path}") if path else name
    members = {path for path, _ in walk(find(data.table, group))}
    if members == {*leaves}:
        return Lookalike(group, ["next_observations"], group)
    paths = [f"{group}/{x}" if x in members else found.get(x, "...") for x in leaves]
    return Lookalike(
        group, ["next_observations"], jax.tree.unflatten(jax.tree.structure(obs), paths)
    )


def _is_a_row_later(column: Any, obs: Any) -> bool:
    """It is judged on the first rows in which the observation changes. Rounding is allowed for."""
    changed = matched = 0
    for start in range(0, obs.shape[0] - 1, _COMPARED_ROWS):
        x = read(obs, slice(start, start + _COMPARED_ROWS + 1))
        later = read(column, slice(start, start + len(x) - 1))
        x, later = (np.nan_to_num(y.reshape(len(y), -1).astype(np.float32)) for y in (x, later))
        with np.errstate(over="ignore"):
            step, miss = (np.abs(y - x[1:]).sum(1) for y in (x[:-1], later))
        changed += int((step > 0).sum())
        matched += int((4 * miss < step).sum())
        if changed >= _COMPARED_ROWS:
            break
    # The rows at which episodes end do not match. Single numbers often match by chance.
    return matched > changed * (0.6 if math.prod(obs.shape[1:]) == 1 else 0.25)
