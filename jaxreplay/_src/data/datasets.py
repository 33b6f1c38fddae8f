"""Fills a transition buffer or a memory from an offline data set."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.rows import OBS_ONLY, ORDINARY, TERMINAL, Settings
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.data.columns import Columns, read, squeezed
from jaxreplay._src.data.layouts import LAYOUTS, MINARI, Layout
from jaxreplay._src.data.transfer import MemorySink
from jaxreplay._src.frames import stacks_of
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory.memory import ReplayMemory, owner_of
from jaxreplay._src.moving.held import Held
from jaxreplay._src.moving.moves import BufferSink, matched, move
from jaxreplay._src.progress import progress
from jaxreplay._src.records import PyTree, Step

_FIXED = {"num_envs": 1, "autoreset": "manual"}
_CACHED_BYTES = 2**27  # of episodes. A data set that is larger is read twice.


def from_dataset(
    data: Any,
    *,
    layout: Literal["d4rl", "ogbench", "jaxrl", "episodes"] = "d4rl",
    columns: Mapping[str, PyTree] | None = None,
    extras: str | Sequence[str] = (),
    capacity: int | None = None,
    into: ReplayMemory | None = None,
    pool: str | None = None,
    keep_newest: bool = False,
    **options: Any,
) -> Any:
    """A `transition_buffer` that holds an offline data set, ready to mix with an online buffer.

    It has one environment, `autoreset="manual"` and float32 rewards. An unfinished last episode is
    truncated. Without `next_observations`, a truncated episode's last step is only bootstrapped
    from. Call it outside `jit`.

    Args:
        data: A Minari data set, or a mapping of arrays with a row for each step, such as a dict,
            an open `h5py.File` or what `np.load` returns. For `layout="episodes"`, a sequence or a
            mapping of such mappings.
        layout: Whose names and meanings a mapping has: `"d4rl"`, `"ogbench"`, `"jaxrl"` or
            `"episodes"`.
        columns: Maps the layout's names to the data's, as in `{"timeouts": "episode_terminals"}`.
            A pytree of names picks leaves, and None ignores a column.
        extras: The names of further columns, or of Minari's infos, for the dict `extras`.
        capacity: By default, enough for all of it. Too small a one is an error.
        into: A `ReplayMemory` to fill and return, as `transfer` would, in place of a new buffer.
            The data is streamed, so it may be larger than the device's and the host's memory.
        pool: If that memory is a mixture, the pool to fill.
        keep_newest: With `into`, leave the oldest rows behind if not all fit. That is otherwise an
            error.
        **options: For `transition_buffer`, such as `n_step`, `gamma` or `sampler`.

    Example:
        >>> buffer = jaxreplay.from_dataset({
        ...     "observations": [0, 1, 10], "next_observations": [1, 2, 11],
        ...     "actions": [0, 0, 1], "rewards": [0, 0, 5], "terminals": [0, 0, 1]})
        >>> t = buffer.get(buffer.index_of([0, 1])).data
        >>> int(buffer.size), t.obs.tolist(), t.next_obs.tolist()
        (3, [0, 1], [1, 2])
    """
    opened = functools.partial(_Parts, data, layout, columns or {}, extras)
    if into is not None:
        position, settings = _pool_of(
            into, pool, options | ({} if capacity is None else {"capacity": capacity})
        )
        source = _Rows(opened(), settings)
        with owner_of(into).turn():
            move({position: source}, MemorySink(into), "Loading", keep_newest=keep_newest)
        return into
    if pool is not None:
        raise TypeError("pool= names a pool of the memory that into= gives. Leave it out.")
    for name, value in _FIXED.items():
        if options.setdefault(name, value) != value:
            raise ValueError(
                f"from_dataset makes a buffer with {name}={value!r}, got {options[name]!r}. Leave "
                f"it out, and move the result into another buffer with jaxreplay.transfer."
            )
    parts = opened()
    needed = parts.steps + len(parts.with_final_rows(bool(options.get("keep_final_obs"))))
    if capacity is None:
        frames = max(
            k or 1 for k in stacks_of(Spec.of(parts.example.obs), options.get("frame_stack"))
        )
        capacity = max(needed, arguments.integer(options.get("n_step", 1), "n_step") + frames)
    elif arguments.integer(capacity, "capacity") < needed:
        raise ValueError(
            f"capacity {capacity:,} is too small: the steps and their episodes' final "
            f"observations take {needed:,} rows. Leave it out, or make it at least {needed}."
        )
    sink = BufferSink(transition_buffer(parts.example, capacity, **options))
    move({0: _Rows(parts, sink.pools[0])}, sink, "Loading")
    return jax.block_until_ready(sink.buffer)


def _pool_of(memory: Any, pool: str | None, options: Mapping[str, Any]) -> tuple[int, Settings]:
    if not isinstance(memory, ReplayMemory):
        raise TypeError(
            f"into must be a ReplayMemory, got {type(memory).__name__}. For a pure buffer, use "
            f"jaxreplay.transfer(jaxreplay.from_dataset(data), buffer)."
        )
    if options:
        raise TypeError(f"a memory has its own {', '.join(options)}. With into=, leave that out.")
    like = owner_of(memory).like
    settings = rows.settings(like)[position := rows.position(like, pool)]
    if settings.storage != "transitions":
        raise TypeError(f"a data set holds transitions, but the memory holds {settings.storage}.")
    return position, settings


class _Parts:
    """A data set as a list of `Step`s of columns: one for each episode, or one for all of it.

    Only the flags of all steps are kept, so the data may be larger than the memory.
    """

    def __init__(self, data: Any, layout: Any, renamed: Mapping[str, Any], extras: Any) -> None:
        self._layout, self._data, self._keys = _opened(data, layout)
        self._renamed, self._extras = renamed, [extras] if isinstance(extras, str) else list(extras)
        self._check_renamed()
        self._warned: set[str] = set()
        self._cache: dict[int, tuple[Step, int]] = {}  # each part with its bytes, oldest first
        self._cached_bytes = 0

        flags, example, has_discount = [], None, False
        for i in progress(range(len(self._keys)), "Reading", 1, "episodes"):
            part = self[i]
            has_next = np.full(len(part.terminated), part.final_obs is not None)
            flags.append((part.terminated, part.truncated, has_next))
            has_discount |= part.discount is not None
            if example is None and len(has_next):
                example = _example(part)
        if example is None:
            raise ValueError("data holds no steps.")
        discount = jax.ShapeDtypeStruct((), np.float32) if has_discount else None
        self.example: Step = example.replace(discount=discount)
        self.terminated, self.truncated, self._has_next = map(
            np.concatenate, zip(*flags, strict=True)
        )
        self.firsts = np.cumsum([0, *(len(x[0]) for x in flags)])  # each part's first step
        self.steps = len(self.terminated)

    def _check_renamed(self) -> None:
        known = ["observations", "actions", "rewards", *self._layout.names, *self._extras]
        for name, paths in self._renamed.items():
            if not all(isinstance(x, str) for x in jax.tree.leaves(paths)):
                raise TypeError(f"columns[{name!r}] must name columns of the data, got {paths!r}.")
            if name not in known and paths is not None:
                raise ValueError(
                    f"columns maps the layout's names to the data's, but {name!r} is none of "
                    f"{known}."
                )

    def __getitem__(self, i: int) -> Step:
        if i not in self._cache:
            while self._cached_bytes > _CACHED_BYTES:
                self._cached_bytes -= self._cache.pop(next(iter(self._cache)))[1]
            key = self._keys[i]
            data, title = (
                (self._data, "data") if key is None else (self._data[key], f"episode {key}")
            )
            data = data if isinstance(data, Mapping) else getattr(data, "__dict__", data)
            if not isinstance(data, Mapping):
                raise TypeError(
                    f"{title} must be a mapping of arrays, got {type(data).__name__}. If the data "
                    f"has a row for each step, its layout is not 'episodes'."
                )
            part = self._layout.read(
                Columns(data, self._renamed, title, self._warned), self._extras
            )
            # An open HDF5 array takes some kilobytes too.
            size = sum(getattr(x, "nbytes", 0) + 2**13 for x in jax.tree.leaves(part))
            self._cache[i], self._cached_bytes = (part, size), self._cached_bytes + size
        return self._cache[i][0]

    def with_final_rows(self, keep_final_obs: bool) -> np.ndarray:
        """The steps whose next observation takes a row of its own."""
        if keep_final_obs and (self.terminated & ~self._has_next).any():
            raise ValueError(
                "keep_final_obs=True needs the observation after each termination, but data has "
                "no 'next_observations'. Add them, or leave the option out."
            )
        return np.flatnonzero(
            np.where(self.terminated, keep_final_obs, self.truncated) & self._has_next
        )

    @property
    def kinds(self) -> np.ndarray:
        """Of the steps' own rows."""
        others = np.where(self.truncated & ~self._has_next, np.uint8(OBS_ONLY), np.uint8(ORDINARY))
        return np.where(self.terminated, np.uint8(TERMINAL), others)


def _opened(data: Any, layout: Any) -> tuple[Layout, Any, Sequence[Any]]:
    """The layout, the data, and the keys of its episodes. The key None stands for all of it."""
    chosen = LAYOUTS[arguments.choice(layout, "layout", tuple(LAYOUTS))]
    if hasattr(data, "iterate_episodes"):
        return MINARI, data, range(len(data))
    if isinstance(data, Mapping) and layout != "episodes":
        return chosen, data, [None]
    if isinstance(data, Mapping):
        return chosen, data, sorted(data, key=lambda x: list(map(int, re.findall(r"\d+", str(x)))))
    is_path = isinstance(data, str | os.PathLike)
    is_list = isinstance(data, Sequence | np.ndarray) and not is_path
    if is_list and layout == "episodes":
        return chosen, data, range(len(data))
    raise TypeError(
        f"data must be a Minari data set or a mapping of arrays, got {type(data).__name__}."
        + (" Open it with minari.load_dataset, h5py.File or np.load." if is_path else "")
        + (" For a list of episodes, pass layout='episodes'." if is_list else "")
    )


def _example(part: Step) -> Step:
    def one(x: np.ndarray, dtype: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(dtype or x.dtype))

    first = jax.tree.map(lambda x: read(x, slice(0, 1)), part)
    example = jax.tree.map(one, first)
    reward = jax.tree.map(lambda x: one(squeezed(x), np.float32), first.reward)
    return example.replace(reward=reward, final_obs=example.obs)


class _Rows:
    """A data set as a `Source` of one lane, for a target with these settings."""

    is_sequential = False

    def __init__(self, parts: _Parts, new: Settings) -> None:
        self._parts, self._spec = parts, new.stored
        own = parts.example.replace(terminated=None, truncated=None, final_obs=None)
        if own.discount is None:
            own = own.replace(discount=new.stored.abstract().discount)
        self._own, self._has_discount = Spec.of(own), own.discount is not None
        self._leaves = matched(self._own, new.stored)
        self.settings = new._replace(num_envs=1, shards=1, autoreset="manual", has_priorities=False)

        ended = parts.with_final_rows(new.keep_final_obs)
        # The positions of those rows, and then one past all rows, so that the list is never empty.
        self._finals = np.append(ended + np.arange(1, len(ended) + 1), parts.steps + len(ended))
        kind = np.insert(parts.kinds, ended + 1, OBS_ONLY)
        self.held = [Held.of_episodes(kind, parts.steps)]

    def data(self, positions: np.ndarray) -> PyTree:
        wanted = np.flatnonzero(positions >= 0)
        at = positions.ravel()[wanted]
        finals = np.searchsorted(self._finals, at, "right")  # so many, up to and with each row
        is_final, step = self._finals.take(finals - 1, mode="clip") == at, at - finals
        part = np.searchsorted(self._parts.firsts, step, "right") - 1
        # Files are read in slices, so the rows are taken in runs of consecutive ones.
        breaks = (np.diff(at) != 1) | (np.diff(wanted) != 1) | (np.diff(part) != 0)
        leaves = [np.zeros((positions.size, *x.shape), x.dtype) for x in self._spec.leaves]
        for start, stop in itertools.pairwise([0, *np.flatnonzero(breaks) + 1, len(at)]):
            steps = step[start:stop] - self._parts.firsts[part[start]]
            run = [x[wanted[start] : wanted[start] + len(steps)] for x in leaves]
            self._fill(run, self._parts[part[start]], steps, is_final[start:stop])
        return self._spec.unflatten(x.reshape(positions.shape + x.shape[1:]) for x in leaves)

    def _fill(self, run: list[np.ndarray], part: Step, steps: np.ndarray, is_final: Any) -> None:
        """Write these steps of a part into `run`, with the next observation where `is_final`."""
        at, nth, has_finals = slice(steps[0], steps[-1] + 1), steps - steps[0], is_final.any()
        own = part.replace(terminated=None, truncated=None, final_obs=None)
        if self._has_discount and own.discount is None:
            own = own.replace(discount=np.broadcast_to(np.float32(1), part.terminated.shape))
        columns = self._own.flatten(own, "the episode")
        afters = jax.tree.leaves(part.final_obs)  # The observation's leaves come first in a Step.
        for out, i, leaf in zip(run, self._leaves, self._spec.leaves, strict=True):
            x = read(columns[i], at)
            x = squeezed(x) if leaf.within("reward") and not leaf.shape else x
            if x.shape[1:] != leaf.shape:
                raise ValueError(
                    f"{leaf.path} has shape {leaf.shape} in the first episode, but {x.shape[1:]} "
                    f"in a later one. Every step needs the same shapes."
                )
            x = typed(x, leaf.dtype, leaf.path)
            if has_finals:
                x.take(nth, 0, out, mode="clip")
            else:
                out[:] = x
            if has_finals and leaf.within("obs"):
                after = read(afters[i], at)[nth[is_final]]
                out[is_final] = typed(after, leaf.dtype, "next_observations")
