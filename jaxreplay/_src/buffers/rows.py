"""What the layers may know of a buffer, beyond its public methods."""

from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, Sharding

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Change as Change
from jaxreplay._src.inputs.signature import Padding, Stacks
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.records import Index, PyTree
from jaxreplay._src.sampling.rank import RankBased
from jaxreplay._src.sampling.uniform import Uniform
from jaxreplay._src.storage.table import Table as Table


class Settings(NamedTuple):
    """Of one pool, or of a buffer that has none."""

    example: Spec
    num_envs: int  # of each shard; 1 for items
    shards: int
    is_sharded: bool
    n_step: int | None
    stacks: Stacks
    padding: Padding
    example_bytes: int  # about how much one row of a batch takes
    has_priorities: bool
    # Whether one long add without priorities leaves the very state that its parts would.
    ignores_grouping: bool


def settings(buffer: Buffer) -> list[Settings]:
    def of(core: Core) -> Settings:
        signature, sampler = core.signature, core.selector.sampler
        stacks = getattr(signature, "stacks", ())
        rows = 2 * max(k or 1 for k in stacks) if stacks else getattr(signature, "length", 1)
        return Settings(
            signature.spec,
            getattr(signature, "num_envs", 1),
            buffer._router.shards,
            core.axis_name is not None,
            getattr(signature, "n_step", None),
            stacks,
            getattr(signature, "padding", "zero"),
            rows * signature.spec.nbytes,
            not isinstance(sampler, Uniform),
            getattr(sampler, "new_priority", "seen") == "seen"
            and not isinstance(sampler, RankBased)
            and getattr(signature, "evict", None) != "lowest_priority",
        )

    return list(map(of, buffer._router.cores))


def position(buffer: Buffer, pool: str | None) -> int:
    return buffer._router.position(pool)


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
    buffer: Buffer, items: PyTree, priority: Any, mask: Any, pool: str | None
) -> tuple[Change, Shape]:
    """An add, in NumPy arrays of its own, and its batch axes. A lone environment needs none."""
    return buffer._check_add(items, priority, mask, pool, on_host=True)


def padded_add(pool: int, items: PyTree, priority: Any, mask: Any, is_real: Any) -> Change:
    """An add of checked `[time, column]` rows. Those that are not real must be masked out."""
    return Change(Core.add_padded, (items, priority, mask, is_real), None, 1, pool, 2)


def apply(buffer: Buffer, change: Change) -> Buffer:
    return buffer._apply(change)


# Keeping the rows elsewhere


def tables(buffer: Buffer) -> list[Any]:
    """Each pool's `Table`, or whatever stands in for it."""
    return [core.table for core in buffer._router.cores]


def with_tables(buffer: Buffer, tables: list[Any]) -> Buffer:
    cores = (x.replace(table=table) for x, table in zip(buffer._router.cores, tables, strict=True))
    return buffer._with(buffer._router.replace(cores=tuple(cores)))


def placement(x: Any) -> Sharding | None:
    """The devices that an array, real or abstract, is bound to."""
    bound = x.committed if isinstance(x, jax.Array) else isinstance(x, jax.ShapeDtypeStruct)
    if not bound or isinstance(getattr(x.sharding, "mesh", None), AbstractMesh):
        return None
    return x.sharding
