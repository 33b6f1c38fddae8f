"""The layers' one door into the engine: all that they may know beyond a buffer's public methods.

Functions that take a `pool` take its position, which is 0 in a buffer that is no mixture.
"""

import functools
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array

from jaxreplay._src.buffers import moving
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.dealing import turns_taken as turns_taken
from jaxreplay._src.buffers.members import Members as Members
from jaxreplay._src.buffers.members import placement as placement
from jaxreplay._src.buffers.pools import Pools
from jaxreplay._src.buffers.routing import Change as Change
from jaxreplay._src.buffers.weights import Normalize as Normalize
from jaxreplay._src.config import Reach
from jaxreplay._src.inputs.options import Autoreset, Padding, Stacks
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.records import Index, PyTree
from jaxreplay._src.sampling.blend import Blend as Blend
from jaxreplay._src.sampling.custom import Custom as Custom
from jaxreplay._src.storage.episodes import OBS_ONLY as OBS_ONLY
from jaxreplay._src.storage.episodes import ORDINARY as ORDINARY
from jaxreplay._src.storage.episodes import TERMINAL as TERMINAL
from jaxreplay._src.storage.episodes import is_last as is_last
from jaxreplay._src.storage.returns import returns as returns
from jaxreplay._src.storage.table import Table as Table
from jaxreplay._src.structures.ring import Ring
from jaxreplay._src.xla.arrays import key_bits

B = TypeVar("B", bound=Buffer)
State = dict[str, Array]  # a pool's logical content, named as docs/reference.md lists it

# What a buffer was built for


class Settings(NamedTuple):
    """Of one pool, or of a buffer that has none. Sizes are those of one shard."""

    storage: str  # "items", "transitions" or "sequences"
    example: Spec
    stored: Spec  # what a row of the table holds
    capacity: int
    shards: int
    axis_name: str | None  # None unless the buffer is sharded
    reach: Reach
    tracks_episodes: bool
    has_priorities: bool
    states: Spec | None  # what `Custom` keeps for an example
    # Whether one long add without priorities leaves the very state that its parts would.
    ignores_grouping: bool

    # The constructors' options, with defaults for the storages that lack them
    num_envs: int = 1
    evict: str = "oldest"
    autoreset: Autoreset | None = None
    n_step: int | None = None
    stacks: Stacks = ()
    padding: Padding = "zero"
    keep_final_obs: bool = False
    length: int = 1
    period: int = 1
    end_leaves: tuple[int, ...] | None = None

    @property
    def lanes(self) -> int:
        """The environments of all shards. The items of a shard count as one."""
        return self.num_envs * self.shards

    @property
    def example_bytes(self) -> int:
        """About how much one row of a batch takes."""
        return (2 * (self.reach.past + 1) if self.stacks else self.length) * self.example.nbytes


def settings(buffer: Buffer) -> list[Settings]:
    def of(config: Any) -> Settings:
        given = {x: getattr(config, x) for x in Settings._fields if hasattr(config, x)}
        return Settings(**given, stacks=getattr(config, "frame_stack", ()))

    return list(map(of, buffer._router.config.pools))


def pool_names(buffer: Buffer) -> tuple[str, ...]:
    return buffer._router.names


def position(buffer: Buffer, pool: str | None) -> int:
    return buffer._router.config.position(pool)


def require_unstacked(buffer: Buffer) -> None:
    """Refuse a stack of buffers, such as `vmap` returns."""
    buffer._require("any operation")


def unpadded_frames(buffer: Buffer, index: Index) -> Array:
    """For transitions, how many of the newest frames of `obs` are not padding of zeros."""
    return buffer._router.read_at(Core.unpadded_frames, index)


# Checking a write now, and making it later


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


# Moving rows between buffers. `moving.py` says what the arguments mean.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def read_arrays(
    buffer: Buffer, members: Members, pool: int, names: tuple[str, ...] | None
) -> State:
    """Those of a pool's logical arrays that have these `names`, or all. Keys come as their bits."""
    state = export(buffer, members)[0][pool]
    return {name: key_bits(x) for name, x in state.items() if names is None or name in names}


@functools.partial(jax.jit, static_argnums=1)
def read_rows(buffer: Buffer, pool: int, rows: Any) -> list[Array]:
    """The table's leaves at flat `rows`, of which each shard reads its part. Keys come as bits."""

    def read(buffer: Buffer, rows: Array) -> list[Array]:
        return buffer._router.survey(moving.read, rows, pool=pool)

    return Members.of(buffer).vmapped(read)(buffer, rows)


def append_rows(pool: int, *args: Any) -> Change:
    return Change(moving.append, args, None, 1, pool, 2)


def assign_priorities(pool: int, *args: Any) -> Change:
    return Change(moving.assign, args, None, 1, pool)


def amend_arrays(pool: int, arrays: State) -> Change:
    return Change(moving.amend, (arrays,), None, 0, pool)


def end_all_episodes(pool: int, where: Any) -> Change:
    return Change(Core.end_episodes, (None, where), pool=pool)


# A buffer as its tables and the rest


def tables(buffer: Buffer) -> list[Any]:
    """Each pool's `Table`, or whatever stands in for it."""
    return [core.table for core in buffer._router.cores]


def with_tables(buffer: B, tables: list[Any]) -> B:
    cores = (x.replace(table=table) for x, table in zip(buffer._router.cores, tables, strict=True))
    return buffer._with(buffer._router.replace(cores=tuple(cores)))


def gammas(buffer: Buffer) -> list[Any]:
    """Each pool's leaf that holds gamma, for all its members, or None if it has no transitions."""
    views = (getattr(core.layout, "view", None) for core in buffer._router.cores)
    return [getattr(view, "gamma", None) for view in views]


def ring(buffer: Buffer) -> Ring:
    """The cursors of a buffer that has no pools."""
    return buffer._router.cores[0].layout.ring


def export(buffer: Buffer, members: Members) -> tuple[list[State], State]:
    """The logical content but for the tables: that of each pool, and that of the whole."""
    router = buffer._router
    shared = {"shares": router.shares} if isinstance(router, Pools) else {}
    return [members.each(Core.export, core.replace(table=None)) for core in router.cores], shared


def restore(like: B, members: Members, states: list[State], shared: State) -> B:
    """A buffer without tables, from what `export` gave. `like` may be abstract."""
    pairs = zip(like._router.cores, states, strict=True)
    cores = tuple(members.each(core.restore, state) for core, state in pairs)
    return like._with(like._router.replace(cores=cores, **shared))
