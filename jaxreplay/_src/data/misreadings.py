"""Refuses tables whose columns all fit a layout, though their rows cannot be its steps."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay._src.data.advice import call
from jaxreplay._src.data.columns import Columns
from jaxreplay._src.data.containers import as_group, read
from jaxreplay._src.data.layouts import ENDS, LAYOUTS
from jaxreplay._src.data.reader import read_part
from jaxreplay._src.records import Step

_FLAGS = ("terminals", "masks", "timeouts", "valids")
_CHECKED_ROWS = 2**16  # at a time


def refuse_stacked_episodes(data: Columns, is_only_table: bool) -> None:
    """Arrays of `[episode, time, ...]` have the shapes of a team's `[step, agent, ...]`.

    A column with one flag, id or reward in a row shows that the rows are steps. So does a series of
    tables without flags, each of which is then an episode.
    """
    try:
        obs, actions, rewards, flags = (
            [x.shape for x in jax.tree.leaves([data.get(role) for role in roles])]
            for roles in (["observations"], ["actions"], ["rewards"], _FLAGS)
        )
    except (TypeError, ValueError):  # The reader explains those.
        return
    if not obs or not actions or len(axes := actions[0][:2]) < 2 or axes[1] < 2:
        return
    if any(x[:2] != axes for x in actions + rewards + flags):
        return
    if any(x[:2] not in (axes, (axes[0], axes[1] + 1)) for x in obs):
        return
    has_ids = data.has("episode_ids", "episode_ends")
    is_vectors = not rewards and all(len(x) == 2 for x in obs)  # which happen to have one length
    if not flags and (has_ids or is_vectors or not is_only_table):
        return

    own = {role: x for role, x in data.paths.items() if role not in ("episode_ids", "episode_ends")}
    names, table = jax.tree.leaves(own), f"data[{data.key!r}]" if data.is_member else "data"
    cell = f"{table}[name][i]"
    if any(as_group(data.table[x]) is not None for x in names if x in data.table):
        cell = f"jax.tree.map(lambda x: x[i], {table}[name])"
    layout = data.layout.name if data.layout.is_episodic else "episodes"
    layout = "demos" if data.layout.terminator == "every end" else layout
    raise ValueError(
        f"the columns of {data.title} all begin with the axes {axes}. If those are [episode, "
        f"time], pass [{{name: {cell} for name in {names}}} for i in range({axes[0]})], "
        f"{call(layout, own)}, and cut off any padding. If each row is one step, as of a team, "
        f"give it 'terminals' or 'timeouts' with one flag for each step."
    )


def unusable_rows(steps: Step) -> np.ndarray:
    """For each step, whether its reward or discount is not finite, or its action is NaN."""
    found = np.zeros(n := len(steps.terminated), bool)
    for x in jax.tree.leaves((steps.reward, steps.discount)):
        found |= ~np.isfinite(x).all(tuple(range(1, x.ndim)))
    for column in jax.tree.leaves(steps.action):
        for start in range(0, n if column.dtype.kind == "f" else 0, _CHECKED_ROWS):
            x = read(column, at := slice(start, min(start + _CHECKED_ROWS, n)))
            found[at] |= np.isnan(x).any(tuple(range(1, x.ndim)))
    return found


def real_steps(steps: Step) -> np.ndarray:
    """False for the rows that are only an observation to bootstrap from."""
    return steps.terminated | ~steps.truncated | (steps.final_obs is not None)


def unusable_row(data: Columns, step: int) -> str:
    row = step + ("actions" in data.layout.arriving)
    return (
        f"row {row:,} of {data.title} has a NaN action, or a reward or discount that is NaN or "
        f"infinite, and layout={data.layout.name!r} reads it as a step."
    )


def repairs_for_unusable(data: Columns, steps: Step, unusable: np.ndarray) -> Iterator[str]:
    """A layout is only advised after the table has been read under it without such a step."""
    own = {x: data.paths[x] for x in ("observations", "actions", "rewards") if data.has(x)}
    flags = {x: data.paths[x] for x in ("terminals", "masks", "discounts") if data.has(x)}
    ends = {x: data.paths[x] for x in ENDS if data.has(x)} or {"timeouts": None}
    cut_off = "each episode is cut off, and its last row holds only an observation"
    readings = [(LAYOUTS[x].condition, x, own | flags) for x in ("rlds", "drq")]
    if not data.layout.is_episodic:
        readings.append((cut_off, "d4rl", own | ends | {"terminals": None}))
    for when, layout, columns in readings:
        with contextlib.suppress(TypeError, ValueError):
            other = read_part(data.under(LAYOUTS[layout], columns)).steps
            if not (unusable_rows(other) & real_steps(other)).any():
                yield f"If {when}, pass {call(layout, columns)}."
    if steps.terminated[unusable].all():
        flag = "" if data.layout.terminator else ", and flag the rows before them as terminal"
        yield f"If such rows hold only the observation after a termination, leave them out{flag}."
    else:
        yield "If it is a real step, mend its values."
