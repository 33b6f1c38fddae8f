"""What the columns of an offline data set mean. Other libraries open the files."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxreplay._src.inputs.casts import as_array, cast
from jaxreplay._src.inputs.spec import Spec, label, named_leaves
from jaxreplay._src.records import PyTree, Step

_COMPARED_BYTES = 2**20  # at a time, to stay in the cache


class Source(Protocol):
    example: Step
    steps: int

    def rows(self, keep_final_obs: bool, exactly: bool) -> int:
        """How many rows of a buffer hold it all. Unless `exactly`, a cheap bound will do."""

    def pieces(self, n: int) -> Iterator[Step]:
        """All the steps, best `n` at a time.

        Where `final_obs` is None, a truncated step is only an observation to bootstrap from.
        """


class Flat:
    """Columns with a row for each step, in D4RL's or OGBench's layout."""

    def __init__(self, data: Mapping[str, Any], layout: str, extras: Sequence[str]) -> None:
        self._data, self._keys = data, list(data.keys())
        self.obs = self._column("observations")
        self.steps = _length(self.obs, "observations")
        self.action = self._sized("actions")
        self.next_obs = self._sized("next_observations", required=False)
        self.extras = {name: self._sized(name) for name in extras} or None
        self.reward = self._sized("rewards", required=layout == "d4rl")
        self.discount: np.ndarray | None = None
        self.terminated, self.truncated = self._d4rl() if layout == "d4rl" else self._ogbench()
        self.example = _example(next(self.pieces(1)))
        self.truncated[-1] = True
        if self.next_obs is not None:
            self.truncated |= self._jumps()

    def _d4rl(self) -> tuple[np.ndarray, np.ndarray]:
        if "valids" in self._keys or ("masks" in self._keys and not self._has("timeouts")):
            raise ValueError(
                "data has 'valids' or 'masks', as OGBench's has, where 'terminals' marks the end "
                "of a trajectory and is no termination. Pass layout='ogbench', or else leave "
                "that column out."
            )
        terminated = self._flags("terminals")
        if self._has("timeouts"):
            return terminated, self._flags("timeouts")
        if self.next_obs is None:
            raise ValueError(
                "data has neither 'timeouts' nor 'next_observations', so nothing shows where a "
                "time limit ended an episode. Add either; if there was no limit, 'timeouts' is "
                "all false. For OGBench's files, pass layout='ogbench'."
            )
        return terminated, np.zeros(self.steps, bool)

    def _ogbench(self) -> tuple[np.ndarray, np.ndarray]:
        """Nothing terminates: a trajectory goes on past a goal, where its mask is 0."""
        if self.reward is None:
            self.reward = np.zeros(self.steps, np.float32)
        if self._has("masks"):
            self.discount = self._flags("masks")
        # The compact form has 'valids', and sets 'terminals' in the last two rows.
        compact = self._has("valids") and self.next_obs is None
        ends = ~self._flags("valids") if compact else self._flags("terminals")
        return np.zeros(self.steps, bool), ends

    def _has(self, name: str) -> bool:
        return name in self._keys

    def _column(self, name: str, required: bool = True) -> PyTree:
        if (found := _find(self._data, name)) is None and required:
            hint = " For OGBench's files, pass layout='ogbench'." if name == "rewards" else ""
            raise ValueError(f"data has no {name!r}. Its columns are {self._keys}.{hint}")
        return _columns(found, name)

    def _sized(self, name: str, required: bool = True) -> PyTree:
        column = self._column(name, required)
        if column is not None and (n := _length(column, name)) != self.steps:
            raise ValueError(
                f"{name} has {n:,} rows, but observations has {self.steps:,}. Every column needs "
                f"one for each step."
            )
        return column

    def _flags(self, name: str) -> np.ndarray:
        return _flags(self._sized(name), name)

    def _jumps(self) -> np.ndarray:
        """Where a step's next observation is not the next step's, so that an episode ended."""
        spec, jumps = Spec.of(self.example.obs), np.zeros(self.steps, bool)
        afters = spec.flatten(self.next_obs, "next_observations")
        for leaf, obs, after in zip(spec.leaves, jax.tree.leaves(self.obs), afters, strict=True):
            where = label("next_observations", leaf.path)
            if after.shape != obs.shape:
                raise ValueError(f"{where} has shape {after.shape}, but should have {obs.shape}.")
            n = max(_COMPARED_BYTES // max(int(np.prod(leaf.shape)) * leaf.dtype.itemsize, 1), 1)
            for start in range(0, self.steps - 1, n):
                stop = min(start + n, self.steps - 1)
                a = typed(_read(obs, slice(start + 1, stop + 1)), leaf.dtype, "observations")
                b = typed(_read(after, slice(start, stop)), leaf.dtype, where)
                a, b = (x.reshape(stop - start, x[0].size) for x in (a, b))
                rows, at = np.divmod(np.flatnonzero(a != b), max(a.shape[1], 1))
                both_nan = (a[rows, at] != a[rows, at]) & (b[rows, at] != b[rows, at])
                jumps[start + rows[~both_nan]] = True
        return jumps

    def rows(self, keep_final_obs: bool, exactly: bool) -> int:
        if self.next_obs is not None:
            return _rows(self.terminated, self.truncated, keep_final_obs)
        if keep_final_obs and self.terminated.any():
            raise ValueError(
                "keep_final_obs=True needs the observation after each termination, but data has "
                "no 'next_observations'. Add them, or leave the option out."
            )
        return self.steps

    def pieces(self, n: int) -> Iterator[Step]:
        flags = self.terminated, self.truncated
        whole = Step(
            self.obs, self.action, self.reward, *flags, self.next_obs, self.extras, self.discount
        )
        for start in range(0, self.steps, n):
            steps = jax.tree.map(functools.partial(_read, at=slice(start, start + n)), whole)
            yield steps.replace(reward=jax.tree.map(_squeezed, steps.reward))


class Episodic:
    """A Minari data set. Each episode has one observation more than it has steps."""

    def __init__(self, data: Any, extras: Sequence[str]) -> None:
        self._data, self._extras, self.steps = data, extras, int(data.total_steps)
        if (first := next(self.pieces(0), None)) is None:
            raise ValueError("data holds no steps.")
        self.example = _example(first)

    def rows(self, keep_final_obs: bool, exactly: bool) -> int:
        if not exactly:  # which would mean reading everything twice
            return self.steps + int(self._data.total_episodes)
        return sum(_rows(x.terminated, x.truncated, keep_final_obs) for x in self.pieces(0))

    def pieces(self, n: int) -> Iterator[Step]:
        for episode in self._data.iterate_episodes():
            if steps := len(episode.rewards):
                yield self._steps(episode, steps)

    def _steps(self, episode: Any, n: int) -> Step:
        def column(x: Any, name: str, lengths: tuple[int, ...]) -> PyTree:
            x = _columns(x, name)
            if (found := _length(x, name)) not in lengths:
                raise ValueError(
                    f"episode {episode.id} has {n:,} steps, so {name} should have {lengths[0]:,} "
                    f"rows, but it has {found:,}."
                )
            return x

        def info(name: str) -> PyTree:
            infos = episode.infos or {}
            for found in (_find(infos, name), _find({"infos": infos}, name)):
                if found is not None:
                    # The first row comes from the reset, and the others from the steps.
                    return jax.tree.map(lambda x: x[-n:], column(found, name, (n + 1, n)))
            raise ValueError(f"episode {episode.id} has no {name!r}. Its infos are {list(infos)}.")

        obs = column(episode.observations, "observations", (n + 1,))
        terminated, truncated = (
            _flags(column(getattr(episode, name), name, (n,)), name)
            for name in ("terminations", "truncations")
        )
        truncated[-1] = True
        return Step(
            obs=jax.tree.map(lambda x: x[:-1], obs),
            action=column(episode.actions, "actions", (n,)),
            reward=_squeezed(np.asarray(episode.rewards)),
            terminated=terminated,
            truncated=truncated,
            final_obs=jax.tree.map(lambda x: x[1:], obs),
            extras={name: info(name) for name in self._extras} or None,
        )


def typed(x: Any, dtype: Any, name: str) -> np.ndarray:
    """`cast`, without a copy where the dtype is already right."""
    x = np.asarray(x)
    return x if x.dtype == dtype else np.asarray(cast(x, dtype, name))


def _find(data: Mapping[str, Any], name: str) -> Any:
    """The column or group `name`. Slashes lead into groups, whether nested or flattened."""
    if name in data:
        return data[name]
    group, _, rest = name.partition("/")
    if rest and group in data and isinstance(data[group], Mapping):
        return _find(data[group], rest)
    below = [key for key in data if isinstance(key, str) and key.startswith(f"{name}/")]
    members = {key.removeprefix(f"{name}/").partition("/")[0] for key in below}
    return {member: _find(data, f"{name}/{member}") for member in members} or None


def _columns(x: Any, name: str) -> PyTree:
    """A pytree of things that can be sliced into arrays. Those in a file stay there."""
    if isinstance(x, Mapping):
        return {key: _columns(x[key], f"{name}.{key}") for key in x}
    if isinstance(x, tuple):
        return tuple(_columns(part, f"{name}.{i}") for i, part in enumerate(x))
    if x is None:
        return None
    listed = isinstance(x, list) or (isinstance(x, np.ndarray) and x.ndim == 1)
    if listed and any(isinstance(first, Mapping) for first in x[:1]):
        raise TypeError(
            f"{name} has a dict for each step, but must be one dict of arrays. Stack them: "
            f"jax.tree.map(lambda *xs: np.stack(xs), *{name})."
        )
    if isinstance(x, jax.Array) or not hasattr(x, "shape"):
        x = np.asarray(as_array(x, name))
    if not x.shape:
        raise ValueError(f"{name} is a single value, but a column has one for each step.")
    as_array(_read(x, slice(1)), name)
    return x


def _read(column: Any, at: slice) -> np.ndarray:
    x = np.asarray(column[at])
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def _length(column: PyTree, name: str) -> int:
    lengths = {label(name, path): len(x) for path, x in named_leaves(column)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the parts of {name} differ in length: {lengths}.")
    if not any(lengths.values()):
        raise ValueError(f"{name} holds no steps.")
    return max(lengths.values())


def _squeezed(x: np.ndarray) -> np.ndarray:
    return x[:, 0] if x.shape[1:] == (1,) else x


def _flags(column: Any, name: str) -> np.ndarray:
    flags = _squeezed(_read(column, slice(None)))
    if flags.ndim != 1:
        raise ValueError(f"{name} must have one flag for each step, but has shape {flags.shape}.")
    return np.asarray(cast(flags, np.dtype(bool), name))


def _example(steps: Step) -> Step:
    def one(x: np.ndarray, dtype: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(dtype or x.dtype))

    example = jax.tree.map(one, steps)
    floats = jax.tree.map(lambda x: one(x, np.float32), (steps.reward, steps.discount))
    return example.replace(reward=floats[0], discount=floats[1], final_obs=example.obs)


def has_final(terminated: np.ndarray, truncated: np.ndarray, keep_final_obs: bool) -> np.ndarray:
    """Which steps' final observations take a row of their own."""
    return terminated | truncated if keep_final_obs else truncated & ~terminated


def _rows(terminated: np.ndarray, truncated: np.ndarray, keep_final_obs: bool) -> int:
    return len(terminated) + int(has_final(terminated, truncated, keep_final_obs).sum())
