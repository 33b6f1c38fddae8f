"""Loads a checkpoint onto another number of shards, by dealing its rows to an empty buffer."""

import dataclasses
import functools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.reader import Checkpoint, restored, stored_types
from jaxreplay._src.checkpoints.source import saved_source
from jaxreplay._src.config import BufferConfig
from jaxreplay._src.moving.held import FIRST_LAPS, Arrays, from_words, to_words
from jaxreplay._src.moving.moves import BufferSink, Sink, move
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import Members
from jaxreplay._src.xla import compat
from jaxreplay._src.xla.sums import ceil_div

B = TypeVar("B", bound=Buffer)

# The arrays that describe examples, and so start as zeros. Every other is copied to each new shard.
_CONTENT = (
    *(f"storage-{x}" for x in ("head", "held", "laps", "added", "elapsed", "depth", "kind")),
    *(f"storage-{x}" for x in ("resetting", "birth", "offers", "priority", "claim")),
    *(f"sampler-{x}" for x in ("priority", "pending", "birth", "state-")),
)


def has_other_shards(checkpoint: Checkpoint, like: Buffer) -> bool:
    config = state.config_of(like).pools[0]
    return checkpoint.settings.get("shards") != (config.axis_name and config.shards)


def load_onto(checkpoint: Checkpoint, like: B) -> B:
    """The saved buffer, with the shards and the devices of a `like` that has passed `check`."""
    if not has_other_shards(checkpoint, like):
        return checkpoint.load(like)
    tables = zeros(state.tables(like), Members.of(like))
    sink = BufferSink(state.with_tables(emptied(checkpoint, like), tables))
    deal(checkpoint, sink, Team.of(like))
    return sink.buffer  # type: ignore[return-value]


def deal(checkpoint: Checkpoint, sink: Sink, team: Team) -> None:
    """Give the saved rows to a buffer that `emptied` has made."""
    # Only rounding can make the capacity smaller than it was.
    move({0: saved_source(checkpoint, 0, sink.pools[0], team)}, sink, "Loading", may_shrink=True)


def emptied(checkpoint: Checkpoint, like: B) -> B:
    """`like`, without tables or examples, and with the saved alpha, gamma and the like."""
    members, types = Members.of(like), stored_types(like)
    with Team.of(like).together():
        kept = _carried_over(checkpoint, like, [x for x in types if not x.startswith(_CONTENT)])
    kept = {
        name: x.astype(types[name].dtype).reshape(types[name].shape) for name, x in kept.items()
    }
    return restored(like, zeros({k: x for k, x in types.items() if k not in kept}, members) | kept)


def _carried_over(checkpoint: Checkpoint, like: Buffer, names: list[str]) -> Arrays:
    """The `[member, shard, ...]` arrays that the new shards start with."""
    axes, (config,) = Members.of(like).vmapped_axes, state.config_of(like).pools
    old, shard = checkpoint.settings.get("shards"), np.arange(config.shards)

    def saved(name: str) -> np.ndarray:
        x = checkpoint.array(name)
        return x.reshape(math.prod(axes), old or 1, *x.shape[len(axes) + bool(old) :])

    def for_each(x: np.ndarray) -> np.ndarray:
        return x[:, None].repeat(config.shards, 1)

    arrays = {name: saved(name)[:, shard % (old or 1)] for name in names}
    if config.has_priorities:
        total = saved("sampler-rejected").sum(1, np.int64).clip(max=2**31 - 1)
        arrays["sampler-rejected"] = for_each(total) * (shard == 0)
    if config.evict == "reservoir":  # Shards with one seed would keep items of the same ages.
        arrays["storage-seed"] = arrays["storage-seed"] + shard[:, None] // (old or 1)
    # New examples get laps that no old one had, so that old indices are stale.
    if config.evict == "oldest":
        lap = (int(saved("storage-laps").max()) // FIRST_LAPS + 1) * FIRST_LAPS
        arrays["storage-laps"] = np.full(math.prod(axes) * config.lanes, lap)
    else:
        arrays["storage-births"] = for_each(to_words(from_words(saved("storage-births")).max(1)))
    return arrays


def zeros(like: PyTree, members: Members) -> PyTree:
    """Zeros in the shapes of `like`, each member's part made on its own devices."""
    make = functools.partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), like)
    return jax.jit(make, out_shardings=members.placements(like))()


def rebuilt_here(checkpoint: Checkpoint) -> Buffer:
    """The abstract buffer of a checkpoint. Under `jax.set_mesh`, its shards are that mesh's."""
    like, mesh = checkpoint.rebuilt(), compat.current_mesh()
    saved = state.config_of(like).pools[0]
    if mesh is None or saved.axis_name is None:
        return like
    axis = mesh.axis_names[0] if len(mesh.axis_names) == 1 else saved.axis_name
    shards = state.shards_along(mesh, axis)
    if not shards or (saved.storage != "items" and saved.lanes % shards):
        cause = (
            f"no axis {axis!r}"
            if not shards
            else f"no equal part of {saved.lanes} environments for each device"
        )
        raise ValueError(
            f"{checkpoint.root} holds a sharded buffer, but the current mesh, {dict(mesh.shape)}, "
            f"has {cause}. Load it under a mesh that has, or outside jax.set_mesh."
        )
    sizes = {
        k: ceil_div(x, shards)
        for k, x in saved.arguments().items()
        if k in ("capacity", "num_envs")
    }
    config = dataclasses.replace(saved, shards=shards, axis_name=axis, **sizes)
    return state.abstract(BufferConfig((config,)), Members.of(like).vmapped_axes)
