"""Fills a transition buffer from an offline data set, a chunk at a time."""

import functools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.frames import stacks_of
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.io.progress import progress
from jaxreplay._src.io.sources import Episodic, Flat, Source, has_final, typed
from jaxreplay._src.records import Step
from jaxreplay._src.storage.episodes import OBS_ONLY, ORDINARY, TERMINAL
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.view import Rows
from jaxreplay._src.xla.arrays import ceil_div, iota

CHUNK_BYTES = 2**22
_CHUNK_ROWS = 2**16
_FIXED = {"num_envs": 1, "autoreset": "manual"}

Piece = tuple[Step, np.ndarray]  # consecutive rows as the table holds them, and their kinds


def from_dataset(
    data: Any,
    *,
    layout: Literal["d4rl", "ogbench"] = "d4rl",
    capacity: int | None = None,
    extras: str | Sequence[str] = (),
    **options: Any,
) -> Buffer:
    """A `transition_buffer` that holds an offline data set, ready to mix with an online buffer.

    It has one environment, `autoreset="manual"` and float32 rewards. An unfinished last episode is
    truncated. Without `next_observations`, a truncated episode's last step is only bootstrapped
    from. Call it outside `jit`.

    Args:
        data: A Minari data set, or a mapping of arrays with a row for each step, such as a dict,
            an open `h5py.File` or what `np.load` returns.
        layout: Whose names and meanings a mapping has: `"d4rl"` or `"ogbench"`.
        capacity: By default, enough for all of it. Too small a one is an error.
        extras: The names of further columns, or of Minari's infos, for the dict `extras`.
        **options: For `transition_buffer`, such as `n_step`, `gamma` or `sampler`.

    Example:
        >>> buffer = jaxreplay.from_dataset({
        ...     "observations": [0, 1, 10], "next_observations": [1, 2, 11],
        ...     "actions": [0, 0, 1], "rewards": [0, 0, 5], "terminals": [0, 0, 1]})
        >>> t = buffer.get(buffer.index_of([0, 1])).data
        >>> int(buffer.size), t.obs.tolist(), t.next_obs.tolist()
        (3, [0, 1], [1, 2])
    """
    for name, value in _FIXED.items():
        if options.setdefault(name, value) != value:
            raise ValueError(
                f"from_dataset makes a buffer with {name}={value!r}, got {options[name]!r}. Leave "
                f"it out, and move the result into another buffer with jaxreplay.transfer."
            )
    source = _source(data, arguments.choice(layout, "layout", ("d4rl", "ogbench")), extras)
    keep = bool(options.get("keep_final_obs"))
    rows = source.rows(keep, exactly=False)
    if capacity is None:
        capacity = max(rows, _least_capacity(source.example, options))
    elif arguments.integer(capacity, "capacity") < rows and capacity < (
        rows := source.rows(keep, exactly=True)
    ):
        raise ValueError(
            f"capacity {capacity:,} is too small: the steps and their episodes' final "
            f"observations take {rows:,} rows. Leave it out, or make it at least {rows}."
        )
    buffer = transition_buffer(source.example, capacity, **options)

    (core,) = buffer._router.cores
    spec = core.table.spec
    row_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in spec.leaves)
    chunks = ceil_div(rows, max(min(CHUNK_BYTES // row_bytes, _CHUNK_ROWS), 1))
    n = ceil_div(rows, chunks)
    pieces = _evenly((_as_rows(steps, spec, keep) for steps in source.pieces(n)), n)
    for piece, count in progress(pieces, "Loading", n, "rows", chunks):
        # Waiting keeps chunks from piling up, while the next is read during this one's write.
        core = _append(jax.block_until_ready(core), piece, count)
    core = jax.block_until_ready(core).replace(added=jnp.int32(source.steps))
    return buffer._with(buffer._router.replace(cores=(core,)))


def _source(data: Any, layout: str, extras: str | Sequence[str]) -> Source:
    names = [extras] if isinstance(extras, str) else list(extras)
    if hasattr(data, "iterate_episodes"):
        return Episodic(data, names)
    if isinstance(data, Mapping):
        return Flat(data, layout, names)
    named = isinstance(data, str | os.PathLike)
    raise TypeError(
        f"data must be a Minari data set or a mapping of arrays, got {type(data).__name__}."
        + (" Open it with minari.load_dataset, h5py.File or np.load." if named else "")
    )


def _least_capacity(example: Step, options: dict[str, Any]) -> int:
    stacks = stacks_of(Spec.of(example.obs), options.get("frame_stack"))
    return arguments.integer(options.get("n_step", 1), "n_step") + max(k or 1 for k in stacks)


def _as_rows(steps: Step, spec: Spec, keep_final_obs: bool) -> Piece:
    """`add` would offer a second row for every step. Here the few that are needed are known."""
    kind = np.where(steps.terminated, np.uint8(TERMINAL), np.uint8(ORDINARY))
    final = has_final(steps.terminated, steps.truncated, keep_final_obs)
    data = _typed(steps.replace(terminated=None, truncated=None, final_obs=None), spec)
    if steps.final_obs is None:
        kind[final] = OBS_ONLY
        return data, kind
    ended = np.flatnonzero(final)
    source = np.insert(np.arange(len(kind)), ended, ended)
    data, kind = jax.tree.map(lambda x: x.take(source, 0), (data, kind))
    lone = ended + np.arange(1, len(ended) + 1)
    kind[lone] = OBS_ONLY
    for obs, after in zip(*map(jax.tree.leaves, (data.obs, steps.final_obs)), strict=True):
        obs[lone] = typed(after[ended], obs.dtype, "the data's final observations")
    return data, kind


def _typed(steps: Step, spec: Spec) -> Step:
    leaves = zip(spec.leaves, spec.flatten(steps, "data"), strict=True)
    return spec.unflatten(typed(x, leaf.dtype, f"the data's {leaf.path}") for leaf, x in leaves)


def _evenly(pieces: Iterator[Piece], n: int) -> Iterator[tuple[Piece, int]]:
    """The same rows in pieces of `n`, so that one compilation serves, and how many are real."""

    def cut(piece: Piece, at: slice) -> Piece:
        return jax.tree.map(lambda x: x[at], piece)

    def joined(pieces: list[Piece]) -> Piece:
        return jax.tree.map(lambda *xs: np.concatenate(xs) if xs[1:] else xs[0], *pieces)

    waiting, held = [], 0
    for piece in pieces:
        waiting.append(piece)
        held += len(piece[1])
        if held >= n:
            whole, (full, held) = joined(waiting), divmod(held, n)
            yield from ((cut(whole, slice(i * n, (i + 1) * n)), n) for i in range(full))
            waiting = [cut(whole, slice(full * n, None))] if held else []
    if held:
        padding = jax.tree.map(lambda x: np.zeros((n - held, *x.shape[1:]), x.dtype), waiting[0])
        yield joined([*waiting, padding]), held


@functools.partial(jax.jit, donate_argnums=0)
def _append(core: Core, piece: Piece, count: jax.Array) -> Core:
    data, kind = jax.tree.map(lambda x: x[:, None], piece)
    nth, total = iota(len(kind))[:, None], jnp.int32(count)
    kept = Kept(nth < total, jnp.minimum(nth, total), total[None])
    core, offered = core.admit(None, kept.flags)
    rows = Rows(data, kept, core.layout.view.ends(kind), kind)
    return core.adopt(core.layout.append(rows), offered)
