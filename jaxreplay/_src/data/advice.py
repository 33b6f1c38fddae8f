"""Refuses a table that could be misread, and gives the call for each way to read it.

Another layout is only advised after the table has been read under it without a fault.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from jaxreplay._src.data.columns import Columns, Lacking, Reading, Unclear, numeric
from jaxreplay._src.data.containers import as_group, read, walk
from jaxreplay._src.data.layouts import ENDS, LAYOUTS
from jaxreplay._src.data.lookalikes import BOUNDED, Lookalike, absent_roles, are_flags, lookalikes
from jaxreplay._src.data.reader import TableSteps, may_begin_with_dummy, read_part

# What other libraries call the columns that values cannot identify. These only go into advice.
_OTHER_NAMES = {
    "observations": ("observations", "observation", "obs", "image", "states", "state"),
    "actions": ("actions", "action", "acts", "act"),
    "episode_ends": ("episode_ends",),
}
_MEANINGS = {
    "observations": "holds the observations",
    "actions": "holds the actions",
    "rewards": "holds the rewards",
    "next_observations": "holds the next observations",
    "terminals": "is true only where an episode terminates",
    "masks": "is 0 only where an episode terminates",
    "timeouts": "is true where an episode is cut off",
    "discounts": "multiplies gamma",
    "valids": "is false in the rows that hold only a last observation",
    "episode_ids": "numbers the episodes",
    "episode_ends": "has the offset past each episode's last row",
}
_WITHOUT = {
    "rewards": "every reward is 0",
    "terminals": "no episode terminates",
    "masks": "no episode terminates",
    "timeouts": "no episode is cut off before the last row",
}
_SHORT = 8  # steps
_SHOWN = 40  # names of columns


class Inspector:
    """Reads the tables of one data set, unless a column might be lost or misread."""

    def __init__(self) -> None:
        self._suspects: dict[str, tuple[Columns, Lookalike]] = {}
        self._unbounded: set[str] = set()  # columns that were too large for flags in some table

    def read(self, data: Columns) -> TableSteps:
        try:
            part = read_part(data)
        except Unclear as fault:
            raise _refusal(data, fault) from None
        if roles := absent_roles(data):
            for found in lookalikes(data, roles):
                self._suspects.setdefault(found.name, (data, found))
            self._unbounded |= {name for name, x in data.unused_numbers.items() if (x > 1).any()}
        # In a very short episode, a counter looks like a flag. So later episodes have their say.
        if len(part.steps.terminated) > _SHORT:
            self.settle()
        return part

    def settle(self) -> None:
        """Refuse the data if an unused column still looks like one that is absent."""
        for name, (data, found) in self._suspects.items():
            if name not in self._unbounded or not BOUNDED.issuperset(found.roles):
                roles = " or ".join(map(repr, found.roles))
                fault = f"has no {roles}, but its unused {name!r} could be that"
                raise _refusal(data, Unclear(fault, *_uses(found)))
        self._suspects.clear()


def _uses(found: Lookalike) -> Iterator[Reading]:
    roles = [*found.roles, "masks"] if "terminals" in found.roles else found.roles
    for role in dict.fromkeys(roles):
        yield Reading(f"{found.name!r} {_MEANINGS[role]}", {role: found.paths})
    yield Reading(f"{found.name!r} is to be ignored", {found.name: None})


def _refusal(data: Columns, fault: Unclear) -> ValueError:
    names = list(data.table)[:_SHOWN]
    groups = [name for name in names if _holds_groups(data, name)]
    leaves = [path for path, _ in walk(data.table, lambda x: x in groups or x.startswith("info"))]
    message = f"{data.title} {fault}. Its columns are {[*groups, *leaves][:_SHOWN]}."
    readings = _repairs(data, fault) if isinstance(fault, Lacking) else list(fault.readings)
    if isinstance(data.key, str) and not data.has("observations", "actions"):
        readings.append(Reading(f"{data.key!r} is no episode", {data.key: None}))
    doubtful = {x for reading in readings for x in reading.columns if x in data.unused}
    calls = _other_layouts(data, doubtful)
    if calls:  # Such a layout knows what the columns mean, so only ignoring one is another reading.
        readings = [x for x in readings if not any(x.columns.values())]
    calls += [(x.condition, call(None, data.naming.columns | dict(x.columns))) for x in readings]
    if "is_last" in data.table and not data.is_member:
        calls.insert(0, ("they are RLDS's or Dreamer's", "a list of their episodes"))
    if groups and not data.has("actions"):
        calls = [(f"{groups[0]!r} holds the episodes", "that group, with layout='episodes'")]
    return ValueError(" ".join([message, *(f"If {when}, pass {how}." for when, how in calls)]))


def call(layout: str | None, columns: Mapping[str, Any]) -> str:
    arguments = {"layout": layout, "columns": dict(columns)}
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items() if value)


def _holds_groups(data: Columns, name: Any) -> bool:
    """Whether this member is a group of episodes, as robomimic's 'data' is."""
    try:
        group = as_group(data.table[name])
        first = as_group(group[next(iter(group))]) if group else None
    except ValueError:
        return False
    return first is not None and any(x in first for x in _OTHER_NAMES["actions"])


def _repairs(data: Columns, fault: Lacking) -> list[Reading]:
    role = fault.roles[0]
    if role in ("observations", "actions"):
        guesses = _guesses(data) if role in _guesses(data) else {role: "..."}
        named = " and ".join(f"{path!r} {_MEANINGS[x]}" for x, path in guesses.items())
        return [Reading(named.replace("'...'", "one of them"), guesses)]
    try:
        # One flag often stands for both kinds of end.
        also = ["timeouts"] * (role == "terminals" and not data.has(*ENDS))
        found = list(lookalikes(data, [*fault.roles, *also]))[:4]
    except (TypeError, ValueError):
        found = []
    if found:
        return [reading for x in found for reading in _uses(x)]
    namings = [Reading(f"one of them {_MEANINGS[x]}", {x: "..."}) for x in fault.roles]
    return [*namings, Reading(_WITHOUT[role], {role: None})]


def _guesses(data: Columns) -> dict[str, str]:
    """For the roles that no column fills, the columns whose names suggest them."""
    paths = [path for path, _ in walk(data.table, lambda x: x.startswith("info"))]
    paths = [*paths, *(path.rpartition("/")[0] for path in paths), *map(str, data.table)]
    by_name = {path.rpartition("/")[2]: path for path in paths}
    found = {role: [by_name[x] for x in own if x in by_name] for role, own in _OTHER_NAMES.items()}
    return {role: own[0] for role, own in found.items() if own and not data.has(role)}


def _other_layouts(data: Columns, doubtful: set[str]) -> list[tuple[str, str]]:
    """The condition and the call for each layout that reads the table with the fewest guesses.

    It must account for one of the `doubtful` columns, if there are any. None is given if the
    user's own layout needs no more guesses.
    """
    fits, given, own_guesses = [], data.naming.columns, math.inf
    for layout in LAYOUTS.values():
        guesses, is_own = {}, layout.name == data.layout.name
        try:
            guesses = _guesses(data.under(layout, given))
            other = data.under(layout, given | guesses)
            if not (guesses if is_own else _is_plausible(other)):
                continue
            part = read_part(other)
            if any(lookalikes(other, absent_roles(other))) or (
                doubtful and doubtful <= {*other.unused}
            ):
                continue
            if part.drops_reward and not has_rewards(part):
                fits.append((len(guesses), *demonstrations(other)))
                continue
        except ValueError:
            continue
        except TypeError:  # The names fit, and the next error says how to leave out the text.
            pass
        if is_own:
            own_guesses = len(guesses)
        else:
            fits.append((len(guesses), layout.condition, call(layout.name, given | guesses)))
    fewest = min([own_guesses - 1, *(guessed for guessed, _, _ in fits)])
    return [(when, how) for guessed, when, how in fits if guessed == fewest]


def has_rewards(part: TableSteps) -> bool:
    return any(x.any() for x in jax.tree.leaves(part.steps.reward))


def demonstrations(data: Columns) -> tuple[str, str]:
    """The condition and the call for RLDS's episodes whose last row is a step too."""
    own = {x: data.paths[x] for x in ("observations", "actions", "rewards")}
    own |= {x: None for x in LAYOUTS["demos"].foreign if x in data.table and not data.has_steps}
    return "that last row is a real step, as in Open X's files", call("demos", own)


def _is_plausible(data: Columns) -> bool:
    """Whether the table has the marks of its layout. Some layouts can read almost anything."""
    if not data.has("observations") or not data.has("actions"):
        return False
    match data.layout.name:
        case "ogbench":
            has_marks = data.has("discounts", "valids") or not data.has("rewards")
            return has_marks and "terminals" in data.table
        case "lerobot":
            return isinstance(data.paths["observations"], dict) and "action" in data.table
        case "drq":
            return may_begin_with_dummy(data)
        case "rlds":
            return data.has_steps or "is_last" in data.table
        case "demos":  # Flags would say that some episodes do not terminate.
            own = [data.paths.get(x) for x in ("observations", "actions", "rewards", "episode_ids")]
            others = (numeric(x) for _, x in walk(data.table, lambda path: path in own))
            single = (x for x in others if x is not None and x.shape and x.shape[1:] in ((), (1,)))
            return not any(are_flags(read(x)) for x in single)
    return True
