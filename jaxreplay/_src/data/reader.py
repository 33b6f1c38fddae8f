"""Turns one table into steps, by the facts of its layout."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.data.columns import Columns, Lacking, Reading, Unclear, numeric
from jaxreplay._src.data.containers import (
    as_column,
    length,
    native,
    read,
    squeezed,
    without_first_row,
)
from jaxreplay._src.data.layouts import ENDS
from jaxreplay._src.inputs.casts import cast, typed
from jaxreplay._src.inputs.spec import Spec, label
from jaxreplay._src.records import PyTree, Step

_COMPARED_BYTES = 2**20  # at a time, to stay in the cache


class TableSteps(NamedTuple):
    """The steps of one table, which is one *part* of a data set. The last is flagged as an end.

    In `steps`, the flags, rewards and discounts are arrays with a row for each step. The other
    columns may lie in a file, and have a spare last row. `final_obs` holds each step's next
    observation. If that is None, a truncated step is only an observation to bootstrap from.
    """

    steps: Step
    has_next_column: bool  # If not, `final_obs` is `obs` a row later.
    drops_reward: bool  # The last row is read as only an observation, yet it has a reward.
    ids: np.ndarray | None  # of its episodes
    is_open: bool  # Only the end of the table ends its last episode, which may go on in the next.


def read_part(data: Columns) -> TableSteps:
    layout = data.layout
    _require_roles(data)
    rows = length(actions := data.get("actions"), "actions")
    n = max(rows - (layout.last_row == "observation"), 0)
    spare = (rows + 1,) if layout.last_row == "either" else ()

    def by_step(role: str, columns: PyTree, *allowed: int) -> PyTree:
        """`columns`, from the first step's row on. A reset's row, as in Minari's infos, is cut."""
        data.sized(columns, role, rows, *allowed)
        is_late = role in layout.arriving or length(columns, role) > rows
        return jax.tree.map(without_first_row, columns) if is_late else columns

    def numbers(role: str) -> PyTree:
        return jax.tree.map(
            lambda x: typed(squeezed(read(x, slice(n))), np.dtype(np.float32), role),
            by_step(role, data.get(role)),
        )

    obs = data.sized(data.get("observations"), "observations", rows, *spare)
    has_next_column = length(obs, "observations") == n and data.has("next_observations")
    if has_next_column:
        next_obs = data.sized(data.get("next_observations"), "next_observations", rows)
    else:
        next_obs = jax.tree.map(without_first_row, obs) if length(obs, "") > n else None
    extras = {name: data.extra(name) for name in data.naming.extras}
    for name, columns in extras.items():
        extras[name] = by_step("extras", data.sized(columns, name, rows, *spare), *spare)

    ids = _episode_ids(data, rows)
    terminated, ends = _terminals(data, rows, n), _ends(data, ids, rows)[:n]
    is_open = not (layout.is_episodic or ends[-1:].any() or terminated[-1:].any())
    ends[-1:] = True
    reward, discount = numbers("rewards"), numbers("discounts")
    if layout.is_episodic:
        _require_one_episode(data, terminated, ends)
        if terminated[:-1].any():  # The episode goes on, so such a flag only stops returns.
            discount = jax.tree.map(
                lambda x: (x.T * ~terminated).T,
                np.ones(n, np.float32) if discount is None else discount,
            )
            terminated[:-1] = False
    if layout.terminator == "every end":
        terminated |= ends
    elif layout.terminator and discount is not None:
        terminated[-1:] |= not any(x[-1:].any() for x in jax.tree.leaves(discount))

    steps = Step(
        obs,
        by_step("actions", actions),
        np.zeros(n, np.float32) if reward is None else reward,
        terminated,
        ends,
        next_obs,
        extras or by_step("extras", data.get("extras"), *spare),
        discount,
    )
    drops_reward = (n < rows and "rewards" not in layout.arriving) and any(
        np.nan_to_num(read(x, slice(n, rows))).any() for x in jax.tree.leaves(data.get("rewards"))
    )
    ids = None if ids is None else ids[:n][ends]
    return TableSteps(steps, has_next_column, drops_reward, ids, is_open)


def _require_roles(data: Columns) -> None:
    layout = data.layout
    foreign = [x for x in layout.foreign if x in data.table and x not in data.naming.ignored]
    # Open X's demonstrations have such names too, but they begin with a real action.
    if foreign and (layout.terminator != "every end" or may_begin_with_dummy(data)):
        raise Unclear(
            f"has {' and '.join(map(repr, foreign))}, which layout={layout.name!r} does not know. "
            f"Other layouts do, and read the same rows otherwise",
            Reading("every row is a real step, as this layout takes it", dict.fromkeys(foreign)),
        )
    for role in ("observations", "actions", *layout.required):
        is_end = role == "timeouts" and data.has(*ENDS)
        is_vital = role in ("observations", "actions")
        if not (data.has(role) or is_end) and (is_vital or data.lacks(role)):
            raise Lacking(f"has no {layout.names[role][0]!r}", role)
    if layout.is_episodic and not data.is_member:
        raise Unclear(
            f"is a single table, but layout={layout.name!r} takes a list or a group of episodes, "
            f"such as [data]"
        )
    if layout.terminator == "a last discount of 0" and all(
        map(data.lacks, ("discounts", "terminals"))
    ):
        fault = "has neither 'discount' nor 'is_terminal' to show how it ended"
        raise Lacking(fault, "terminals", "discounts")
    if layout.is_episodic or data.has(*ENDS) or not data.lacks("timeouts"):
        return
    if layout.terminator == "every end":
        if not data.is_member and not data.has("terminals"):
            fault = "has no column that shows where its episodes end"
            raise Lacking(fault, "timeouts", "episode_ids", "episode_ends")
    elif not data.has("next_observations"):
        fault = "has neither 'timeouts' nor 'next_observations' to show where time limits fell"
        raise Lacking(fault, "timeouts", "episode_ids", "episode_ends", "next_observations")


def may_begin_with_dummy(data: Columns) -> bool:
    """Whether the first action is zeros, as in the files whose first row stands for the reset."""
    actions = jax.tree.leaves(data.get("actions"))
    return not data.has_steps and not any(read(x, slice(1)).any() for x in actions)


def _terminals(data: Columns, rows: int, n: int) -> np.ndarray:
    flags, first = np.zeros(n, bool), int("terminals" in data.layout.arriving)
    if data.has("terminals"):
        whole = numeric(data.raw("terminals"))
        if data.layout.is_episodic and whole is not None and not whole.shape:  # as d3rlpy's
            flags[-1:] = cast(whole[()], np.dtype(bool), "terminals")
        else:
            flags |= data.flags("terminals", rows)[first : first + n]
    if data.has("masks"):
        flags |= ~data.flags("masks", rows)[first : first + n]
    return flags


def _episode_ids(data: Columns, rows: int) -> np.ndarray | None:
    """Each row's id, which may be text. A table's single id tells none of its rows apart."""
    if not data.has("episode_ids") or not (ids := np.asarray(data.raw("episode_ids"))).shape:
        return None
    if (ids := squeezed(data.sized(ids, "episode_ids", rows))).ndim != 1:
        raise ValueError(f"episode_ids must have one value for each step, but has {ids.shape}.")
    if (ids != ids).any():
        raise ValueError(f"episode_ids has no value in row {np.flatnonzero(ids != ids)[0]}.")
    return ids


def _ends(data: Columns, ids: np.ndarray | None, rows: int) -> np.ndarray:
    """For each row, whether a column says that its episode ends there."""
    ends = np.zeros(rows, bool)
    # OGBench's compact form has 'valids', and sets 'terminals' in each trajectory's last two rows.
    if data.has("valids") and not data.has("next_observations"):
        ends |= ~data.flags("valids", rows)
    elif data.has("timeouts"):
        ends |= data.flags("timeouts", rows)
    if ids is not None:
        changes = np.flatnonzero(ids[1:] != ids[:-1])
        if 2 * len(changes) > rows and 2 * len(set(ids.tolist())) <= len(changes) + 1:
            raise ValueError(
                f"the episodes of {data.title} are interleaved or shuffled: its episode ids change "
                f"in most rows, and come back. Sort the rows by episode, and then by time."
            )
        ends[changes] = True
    if data.has("episode_ends"):
        offsets = squeezed(read(as_column(data.raw("episode_ends"), "episode_ends")))
        if not are_offsets(offsets, rows):
            raise ValueError(
                f"episode_ends must have the offset past each episode's last row, and so rise to "
                f"{rows:,}, but has {np.array2string(offsets, threshold=6)}. For lengths, pass "
                f"their cumulative sum; for the numbers of last rows, add 1."
            )
        ends[offsets[offsets > 0].astype(int) - 1] = True
    return ends


def are_offsets(x: np.ndarray, rows: int) -> bool:
    if x.ndim != 1 or x.dtype == bool or (x[-1] if len(x) else 0) != rows:
        return False
    return bool((x[1:] >= x[:-1]).all() and (x >= 0).all() and (x % 1 == 0).all())


def _require_one_episode(data: Columns, terminated: np.ndarray, ends: np.ndarray) -> None:
    # Beside D4RL's 'timeouts', a terminal with ordinary steps after it ends an episode too.
    goes_on = (terminated[:-1] & ~terminated[1:]).any()
    if ends[:-1].any() or (goes_on and data.paths.get("timeouts") == "timeouts"):
        raise Unclear(
            "holds several episodes, by its flags",
            Reading("it is one episode all the same", {x: None for x in ENDS if data.has(x)}),
        )
    for name, inner in ("is_first", slice(1, None)), ("is_last", slice(-1)):
        is_there = name in data.table and name not in data.naming.ignored
        flags = numeric(data.table[name]) if is_there else None
        if flags is not None and flags.shape and read(flags)[inner].any():
            raise ValueError(
                f"{data.title} holds several episodes, by its {name!r}. Split it there, and pass "
                f"a list or a generator of the episodes."
            )


def jumps(part: TableSteps) -> np.ndarray:
    """For each step, whether its next observation is not the following step's observation."""
    steps = part.steps
    found = np.zeros(len(steps.terminated), bool)
    if not part.has_next_column:
        return found
    spec = Spec.of(jax.tree.map(row_of, steps.obs))
    afters = spec.flatten(steps.final_obs, "next_observations")
    for leaf, obs, after in zip(spec.leaves, jax.tree.leaves(steps.obs), afters, strict=True):
        where, size = label("next_observations", leaf.path), math.prod(leaf.shape)
        if (shape := getattr(after, "shape", None)) != obs.shape:
            raise ValueError(f"{where} has shape {shape}, but should have {obs.shape}.")
        n = max(_COMPARED_BYTES // max(size * leaf.dtype.itemsize, 1), 1)
        for start in range(0, len(found) - 1, n):
            stop = min(start + n, len(found) - 1)
            a = typed(read(obs, slice(start + 1, stop + 1)), leaf.dtype, "observations")
            b = typed(read(after, slice(start, stop)), leaf.dtype, where)
            a, b = (x.reshape(stop - start, size) for x in (a, b))
            rows, at = np.divmod(np.flatnonzero(a != b), max(size, 1))
            both_nan = (a[rows, at] != a[rows, at]) & (b[rows, at] != b[rows, at])
            found[start + rows[~both_nan]] = True
    return found


def row_of(column: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(native(column.dtype))
    return jax.ShapeDtypeStruct(column.shape[1:], dtype)
