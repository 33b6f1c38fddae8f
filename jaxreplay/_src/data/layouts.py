"""What the columns of an offline data set mean, in each library's layout.

A layout turns `Columns` into a `Step` of columns, with its flags as arrays. `final_obs` holds each
step's next observation. If it is None, a truncated step is only an observation to bootstrap from.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.data.columns import Columns, length, read
from jaxreplay._src.inputs.casts import cast, typed
from jaxreplay._src.inputs.spec import Spec, label
from jaxreplay._src.records import PyTree, Step

_COMPARED_BYTES = 2**20  # at a time, to stay in the cache


def _d4rl(data: Columns, extras: Sequence[str]) -> Step:
    if data.has("valids") or (data.has("masks") and not data.has("timeouts")):
        if not data.has("terminals"):
            raise data.refusal("has no 'terminals'", "terminals")
        raise ValueError(
            f"data has 'valids' or 'masks', as OGBench's has, where 'terminals' marks the end of a "
            f"trajectory and is no termination. Its columns are {data.names}. Pass "
            f"layout='ogbench', or if 'terminals' are terminations, columns={{'masks': None}}."
        )
    steps = _flat(data, extras).replace(reward=data.sized("rewards"))
    steps = steps.replace(terminated=data.flags("terminals"))
    if data.has("timeouts"):
        steps = steps.replace(truncated=data.flags("timeouts"))
    elif steps.final_obs is None:
        fault = "has neither 'timeouts' nor 'next_observations' to show where time limits fell"
        if data.unused:
            raise data.refusal(fault, "timeouts", "next_observations")
        raise data.refusal(f"{fault}. If there were none, add 'timeouts' that are all false")
    data.warn_of_likely("next_observations", "timeouts")
    return _ended(steps)


def _ogbench(data: Columns, extras: Sequence[str]) -> Step:
    """Nothing terminates: a trajectory goes on past a goal, where its mask is 0."""
    steps, reward = _flat(data, extras), data.sized("rewards", required=False)
    # The compact form has 'valids', and sets 'terminals' in the last two rows.
    is_compact = data.has("valids") and steps.final_obs is None
    steps = steps.replace(
        reward=np.zeros(data.steps, np.float32) if reward is None else reward,
        truncated=~data.flags("valids") if is_compact else data.flags("terminals"),
        discount=data.flags("masks") if data.has("masks") else None,
    )
    data.warn_of_likely("next_observations", "rewards")
    data.warn_of(
        "timeouts",
        "If 'terminals' are terminations, as in D4RL's files, pass layout='d4rl'.",
    )
    return _ended(steps)


def _jaxrl(data: Columns, extras: Sequence[str]) -> Step:
    dones = "dones" if data.has("dones") or not data.has("dones_float") else "dones_float"
    steps = _flat(data, extras).replace(
        reward=data.sized("rewards"), terminated=~data.flags("masks"), truncated=data.flags(dones)
    )
    data.warn_of_likely("next_observations")
    return _ended(steps)


def _episode(data: Columns, extras: Sequence[str]) -> Step:
    steps = _episodic(data, spare=(1, 0))
    if (terminals := data.raw("terminals")) is not None and not np.ndim(terminals):  # as d3rlpy's
        steps.terminated[-1:] = cast(terminals, np.dtype(bool), "terminals")
    elif terminals is not None:
        flags = data.flags("terminals")
        steps.terminated[-1:] = flags[-1:]
        steps = steps.replace(discount=~flags if flags[:-1].any() else None)
    steps = steps.replace(extras={name: data.sized(name) for name in extras} or None)
    if steps.final_obs is None:
        steps = steps.replace(final_obs=data.sized("next_observations", required=False))
        data.warn_of_likely("next_observations")
        steps = _ended(steps)
    data.warn_of_likely("terminals")
    return steps


def _minari(data: Columns, extras: Sequence[str]) -> Step:
    def info(name: str) -> PyTree:
        if data.raw(name) is None and data.raw(name := f"infos/{name}") is None:
            infos = list(data.raw("infos") or {})
            raise ValueError(f"{data.title} has no {name[6:]!r}. Its infos are {infos}.")
        # The first row comes from the reset, and the others from the steps.
        return jax.tree.map(lambda x: x[len(x) - data.steps :], data.sized(name, spare=(1, 0)))

    steps = _episodic(data, spare=(1,))
    return steps.replace(
        terminated=data.flags("terminations"),
        truncated=steps.truncated | data.flags("truncations"),
        extras={name: info(name) for name in extras} or None,
    )


class Layout(NamedTuple):
    read: Callable[[Columns, Sequence[str]], Step]
    names: tuple[str, ...]  # of its columns, beside observations, actions and rewards


LAYOUTS = {
    "d4rl": Layout(_d4rl, ("next_observations", "terminals", "timeouts")),
    "ogbench": Layout(_ogbench, ("next_observations", "terminals", "masks", "valids")),
    "jaxrl": Layout(_jaxrl, ("next_observations", "masks", "dones", "dones_float")),
    "episodes": Layout(_episode, ("next_observations", "terminals")),
}
MINARI = Layout(_minari, ("terminations", "truncations"))


def _flat(data: Columns, extras: Sequence[str]) -> Step:
    """What all layouts with one row for each step share. It has no reward yet, and no ends."""
    data.steps = length(obs := data.get("observations"), "observations")
    no_ends = np.zeros(data.steps, bool)
    action, next_obs = data.sized("actions"), data.sized("next_observations", required=False)
    return Step(
        obs, action, None, no_ends, no_ends, next_obs, {x: data.sized(x) for x in extras} or None
    )


def _episodic(data: Columns, spare: tuple[int, ...]) -> Step:
    """One episode that ends in a truncation. A spare observation is the last step's next."""
    data.steps = length(reward := data.get("rewards"), "rewards")
    obs, next_obs = data.sized("observations", spare=spare), None
    if length(obs, "observations") > data.steps:
        next_obs = jax.tree.map(_Shifted, obs)
    flags = np.zeros(data.steps, bool), np.arange(data.steps) == data.steps - 1
    return Step(obs, data.sized("actions"), reward, *flags, next_obs)


class _Shifted:
    """A column without its first row. Slicing it at once would read all of a file."""

    def __init__(self, column: Any) -> None:
        self._column = column

    def __getitem__(self, at: slice) -> Any:
        return self._column[at.start + 1 : at.stop + 1]


def _ended(steps: Step) -> Step:
    """Truncate the last step, and each whose next observation is not the following step's."""
    ends = steps.truncated.copy()
    ends[-1:] = True
    if steps.final_obs is None:
        return steps.replace(truncated=ends)
    spec = Spec.of(
        jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape[1:], read(x, slice(1)).dtype), steps.obs
        )
    )
    afters = spec.flatten(steps.final_obs, "next_observations")
    for leaf, obs, after in zip(spec.leaves, jax.tree.leaves(steps.obs), afters, strict=True):
        where, size = label("next_observations", leaf.path), math.prod(leaf.shape)
        if after.shape != obs.shape:
            raise ValueError(f"{where} has shape {after.shape}, but should have {obs.shape}.")
        n = max(_COMPARED_BYTES // max(size * leaf.dtype.itemsize, 1), 1)
        for start in range(0, len(ends) - 1, n):
            stop = min(start + n, len(ends) - 1)
            a = typed(read(obs, slice(start + 1, stop + 1)), leaf.dtype, "observations")
            b = typed(read(after, slice(start, stop)), leaf.dtype, where)
            a, b = (x.reshape(stop - start, size) for x in (a, b))
            rows, at = np.divmod(np.flatnonzero(a != b), max(size, 1))
            both_nan = (a[rows, at] != a[rows, at]) & (b[rows, at] != b[rows, at])
            ends[start + rows[~both_nan]] = True
    return steps.replace(truncated=ends)
