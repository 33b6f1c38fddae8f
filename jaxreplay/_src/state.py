"""The layers' one door into the engine: all that they may know beyond a buffer's public methods.

A buffer is its config, its rows, and a few more *logical arrays*, which have the names and the
meanings that the checkpoint format gives them. Each array starts with the axes of the buffer's
`Members`. A `pool` is a position, which is 0 in a buffer that is no mixture.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src import constructors
from jaxreplay._src.buffers import moving, stats
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.dealing import turns_taken as turns_taken
from jaxreplay._src.buffers.describe import describe as describe
from jaxreplay._src.buffers.describe import in_units as in_units
from jaxreplay._src.buffers.members import Members as Members
from jaxreplay._src.buffers.members import placement as placement
from jaxreplay._src.buffers.mixture import mixture
from jaxreplay._src.buffers.routing import Change as Change
from jaxreplay._src.buffers.sharded import placed
from jaxreplay._src.buffers.sharded import shards_along as shards_along
from jaxreplay._src.buffers.weights import Normalize as Normalize
from jaxreplay._src.config import BufferConfig, Config
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.progress import progress
from jaxreplay._src.records import Index, PyTree
from jaxreplay._src.storage.bits import from_plain as from_plain
from jaxreplay._src.storage.bits import plain as plain
from jaxreplay._src.storage.episodes import OBS_ONLY as OBS_ONLY
from jaxreplay._src.storage.episodes import ORDINARY as ORDINARY
from jaxreplay._src.storage.episodes import TERMINAL as TERMINAL
from jaxreplay._src.storage.episodes import is_last as is_last
from jaxreplay._src.storage.returns import returns as returns
from jaxreplay._src.storage.table import Table as Table
from jaxreplay._src.xla.sums import ceil_div

B = TypeVar("B", bound=Buffer)
Arrays = dict[str, Any]
CHUNK_BYTES = 2**24

# The config


def config_of(buffer: Buffer) -> BufferConfig:
    return buffer._router.config


def abstract(config: BufferConfig, vmapped_axes: Shape = ()) -> Buffer:
    """A buffer of this config that takes no memory.

    Shards go on the current mesh or the first devices or, where those do not suit, all on one.
    """

    def one(pool: Config) -> Buffer:
        if pool.axis_name is None:
            return constructors.empty(pool)
        return placed(functools.partial(constructors.empty, pool), pool.shards, pool.axis_name)

    def make() -> Buffer:
        pools, names = [one(pool) for pool in config.pools], config.names
        if not names:
            return pools[0]
        return mixture(dict(zip(names, pools, strict=True)), dict.fromkeys(names, 1))

    for leaf in (leaf for pool in config.pools for leaf in pool.example.leaves):
        if jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True) != leaf.dtype:
            raise ValueError(
                f"{leaf.path or 'the template'} is {leaf.dtype}, which needs "
                f"jax.config.update('jax_enable_x64', True)."
            )
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(vmapped_axes + x.shape, x.dtype), jax.eval_shape(make)
    )


# The logical arrays


def to_arrays(buffer: Buffer, members: Members | None = None) -> Arrays:
    """All but the rows. Under `jit`, pass the `members` that the buffer had outside it."""
    return _to_arrays(with_tables(buffer, None), members or Members.of(buffer))


@functools.partial(jax.jit, static_argnums=1)
def _to_arrays(buffer: Buffer, members: Members) -> Arrays:
    router: Any = buffer._router
    arrays = {"shares": router.shares} if router.names else {}
    for i, core in enumerate(router.cores):
        own = members.each(Core.export, core)
        arrays |= {router.config.prefix(i) + name: x for name, x in own.items()}
    return arrays


def from_arrays(like: B, arrays: Mapping[str, Array], members: Members | None = None) -> B:
    """The inverse of `to_arrays`, with the tables of `like`, which may be abstract. Jit it."""
    router, members = like._router, members or Members.of(like)

    def restored(i: int, core: Core) -> Core:
        prefix = router.config.prefix(i)
        own = {k.removeprefix(prefix): x for k, x in arrays.items() if k.startswith(prefix)}
        return members.each(core.restore, own).replace(table=core.table)

    cores = tuple(restored(i, core) for i, core in enumerate(router.cores))
    shares = {"shares": arrays["shares"]} if router.names else {}
    return like._with(router.replace(cores=cores, **shares))


def gammas(buffer: Buffer) -> list[Any]:
    """Each pool's "storage-gamma", even if that is abstract, or None if it has no transitions."""
    cores = buffer._router.cores
    return [x.layout.view.gamma if x.config.storage == "transitions" else None for x in cores]


def cursors(buffer: Buffer) -> tuple[Array, Array, Array]:
    """Without pools, the arrays "storage-head", "-held" and "-laps", at no cost."""
    ring = buffer._router.cores[0].layout.ring
    return ring.head, ring.held, ring.laps


def with_cursors(buffer: B, written: Any, held: Any) -> B:
    """`buffer` as if each lane had taken `written` rows, and kept the last `held`."""
    arrays, (pool,) = to_arrays(buffer), config_of(buffer).pools
    laps, head = divmod(written, pool.capacity // pool.num_envs)
    for name, x in ("storage-laps", laps), ("storage-head", head), ("storage-held", held):
        arrays[name] = jnp.full_like(arrays[name], x)
    return from_arrays(buffer, arrays)


def census(buffer: Buffer, pool: int) -> stats.Census:
    """The age, probability and priority of each of a pool's slots."""
    return stats.census(with_tables(buffer, None)._router, pool)


def can_draw(buffer: Buffer, pool: int) -> Array:
    """Whether any example of that pool has a positive probability. It takes no pass over them."""
    return buffer._router.survey(_can_draw, pool=pool).any()


def _can_draw(core: Core) -> Array:
    return core.supply(1)[None] > 0


# The rows


def tables(buffer: Buffer) -> list[Any]:
    """Each pool's `Table`, or whatever stands in for it. Its `read` and `write` move rows."""
    return [core.table for core in buffer._router.cores]


def with_tables(buffer: B, tables: list[Any] | None) -> B:
    """`buffer` over other tables, or over none."""
    cores = buffer._router.cores
    pairs = zip(cores, tables or [None] * len(cores), strict=True)
    cores = tuple(core.replace(table=table) for core, table in pairs)
    return buffer._with(buffer._router.replace(cores=cores))


@functools.partial(jax.jit, static_argnums=1)
def read_rows(buffer: Buffer, pool: int, rows: Any) -> list[Array]:
    """The table's leaves at flat `rows`, of which each shard reads its part. Keys come as bits."""

    def read(buffer: Buffer, rows: Array) -> list[Array]:
        return buffer._router.survey(moving.read, rows, pool=pool)

    return Members.of(buffer).vmapped(read)(buffer, rows)


@functools.partial(jax.jit, static_argnums=(1, 2))
def read_steps(buffer: Buffer, pool: int, leaves: tuple[int, ...], rows: Any) -> Any:
    """`read_rows` of some `leaves`, and the "kind" and "depth" of those rows, where they exist."""
    read = functools.partial(moving.read_steps, leaves=leaves)
    return buffer._router.survey(read, rows, pool=pool)


def unpadded_frames(buffer: Buffer, index: Index) -> Array:
    """For transitions, how many of the newest frames of `obs` are not padding of zeros."""
    return buffer._router.read_at(Core.unpadded_frames, index)


def mapped_rows(buffer: Buffer, pool: int, rows: Any, fn: Any, args: Any) -> tuple[Arrays, Array]:
    """One chunk of `map_data`, without shards: the new values by path, and the rows to write."""
    return buffer._router.cores[pool].mapped(rows, args, fn)


def rewrite_rows(pool: int, values: Arrays, rows: Any) -> Change:
    """Writes what `mapped_rows` gave."""
    return Change(Core.rewrite, (values, rows), pool=pool, data_axes=1)


def append_rows(pool: int, *args: Any) -> Change:
    """Appends rows that know their episodes' ends. `buffers/moving.py` has the arguments."""
    return Change(moving.append, args, None, 1, pool, 2)


def assign_priorities(pool: int, *args: Any) -> Change:
    return Change(moving.assign, args, None, 1, pool)


def amend_arrays(pool: int, arrays: Arrays) -> Change:
    return Change(moving.amend, (arrays,), None, 0, pool)


def end_all_episodes(pool: int, where: Any) -> Change:
    return Change(Core.end_episodes, (None, where), pool=pool)


class Chunks:
    """The one loop over many rows. It yields each chunk's first row, and every chunk has `size`.

    So a program compiles once. The last chunk may reach past the end, by less than a row for each
    chunk. If `doing` names the work, a long loop shows its progress.
    """

    def __init__(
        self, rows: int, row_bytes: int, doing: str | None = None, limit: int | None = None
    ) -> None:
        """A chunk takes at most `limit` bytes, by default `CHUNK_BYTES`, or else one row."""
        most = max((limit or CHUNK_BYTES) // max(row_bytes, 1), 1)
        self.size = max(ceil_div(rows, max(ceil_div(rows, most), 1)), 1)
        self._starts, self._doing = range(0, rows, self.size), doing

    def __iter__(self) -> Iterator[int]:
        if self._doing is None:
            return iter(self._starts)
        return iter(progress(self._starts, self._doing, self.size, "rows"))


# Checking a write now, and making it later


def require_unstacked(buffer: Buffer) -> None:
    """Refuse a stack of buffers, such as `vmap` returns."""
    buffer._require("any operation")


def checker(buffer: Buffer) -> Any:
    """A view of `buffer` whose writes check their arguments, and return a `Change` unmade."""
    view = buffer._with(buffer._router)
    vars(view)["_apply"] = lambda change, drawn=None: change
    return view


def check_add(
    buffer: Buffer, items: PyTree, priority: Any, mask: Any, pool: str | None, envs: Any
) -> tuple[Change, Shape]:
    """An add, in NumPy arrays of its own, and its batch axes. A lone environment needs none.

    The change's arguments are the items, the priority, the mask and the environments.
    """
    return buffer._check_add(items, priority, mask, pool, envs, on_host=True)


def padded_add(
    pool: int, items: PyTree, priority: Any, mask: Any, envs: Any, is_real: Any
) -> Change:
    """An add of checked `[time, column]` rows. Those that are not real must be masked out."""
    axis = 1 if envs is None else None
    return Change(Core.add, (items, priority, mask, envs, is_real), None, axis, pool, 2)


def apply(buffer: B, change: Change) -> B:
    """Make a change. For a stack of buffers, its arguments start with the same axes."""
    return Members.of(buffer).vmapped(type(buffer)._apply)(buffer, change)
