"""Moves what one buffer or memory holds into another."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints.locations import PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.reader import Checkpoint
from jaxreplay._src.checkpoints.source import saved_source
from jaxreplay._src.config import Config
from jaxreplay._src.inputs import arguments
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.moving.moves import BufferSink, Read, arrays_of, move, rounded_up
from jaxreplay._src.moving.stored import Stored
from jaxreplay._src.state import Change, Members

T = TypeVar("T", bound=Buffer | ReplayMemory)


def transfer(
    source: Buffer | ReplayMemory | PathLike,
    target: T,
    *,
    pool: str | None = None,
    keep_newest: bool = False,
) -> T:
    """`target`, given what `source` holds, oldest first and with its priorities.

    With the same settings, the examples are the same, and running episodes go on. The default
    priority and `added` carry over, while alpha, gamma and shares stay the target's. Leaves are
    matched by path and cast as by `add`, pools are matched by name, and vmapped buffers by member.
    A target that is not empty has its running episodes ended, and counts the new content as newer.
    From a path into a memory, all running episodes are ended, as by the memory's `load`.

    Settings may differ:

    - A smaller target evicts as it always does. A reservoir stays a uniform sample, so one that
      has let items go cannot move to a larger one.
    - Under another sampler, priorities stay with their examples, and those from `Uniform` get the
      default. `Custom` keeps states of the same structure, and otherwise calls `init`.
    - Returns and stacks are made anew from the steps. It is an error if `keep_final_obs` needs
      observations that the source did not keep.
    - A new window gets the priority of the latest old one that held its first step.
    - If `num_envs` differs, running episodes are ended, and whole episodes are dealt out, so
      windows aligned by time may start elsewhere. Sequences without `episode_end` keep their
      environments, so they cannot go to fewer, and new environments or shards start empty.
    - Items are dealt to the shards in turn. Shards share no clock, so the items of different ones
      are ordered only to within one `add`. Steps stay with their environment, but if that would
      leave a shard empty, those of environments without a running episode are dealt out.

    Call it outside `jit`. Both arguments stay usable, so a pure target needs room for a copy.
    Indices of `source` mean nothing afterwards. If it fails halfway, a memory stays usable, and the
    error says what it holds.

    Args:
        source: A buffer, a `ReplayMemory` under any store, or a checkpoint's path, which streams.
            Several processes need a path.
        target: A buffer or a memory. A memory is changed and returned.
        pool: If the target is a mixture and the source is not, the pool that gets the rows.
        keep_newest: If the target's capacity is enough, but whole episodes do not fit its
            environments, that is an error. With True, their oldest rows are left behind instead.

    Example:
        >>> small = jaxreplay.item_buffer(0, 2).add(jnp.array([1, 2, 3]))
        >>> large = jaxreplay.transfer(small, jaxreplay.item_buffer(0, 100))
        >>> large.add(4).peek(3).data.tolist()
        [2, 3, 4]
    """
    saved = Checkpoint.open(source) if isinstance(source, str | os.PathLike | dict) else None
    old = real_buffer(source, "source") if saved is None else saved.rebuilt(inert=True)
    new = real_buffer(target, "target", may_span_processes=saved is not None)
    if source is target and isinstance(source, ReplayMemory):
        raise ValueError("source and target are the same memory. Transfer its snapshot() instead.")
    pools = _target_pools(old, new, pool)
    keep_newest = arguments.choice(keep_newest, "keep_newest", (False, True))
    memories = [x for x in (source, target) if isinstance(x, ReplayMemory)]
    with contextlib.ExitStack() as locks:
        for memory in sorted(memories, key=id):  # One order for all, so that no two calls deadlock.
            locks.enter_context(access.exclusive(memory))
        configs = state.config_of(new).pools
        sources = {
            to: saved_source(saved, i, configs[to], Team.of(new))
            if saved
            else _stored(source, old, i, configs[to])
            for i, to in enumerate(pools)
        }
        for to, stored in sources.items():
            _check_reservoir(stored, configs[to])
        if not isinstance(target, ReplayMemory):
            sink = BufferSink(jax.tree.map(jnp.copy, target))
            move(sources, sink, "Transferring", keep_newest=keep_newest, may_shrink=True)
            return sink.buffer  # type: ignore[return-value]
        move(sources, MemorySink(target), "Transferring", keep_newest=keep_newest, may_shrink=True)
        for to in pools:
            if saved and configs[to].tracks_episodes:  # A resumed run's environments start afresh.
                access.write(target, state.end_all_episodes(to, np.True_))
        return target


def _check_reservoir(source: Stored, new: Config) -> None:
    """A larger reservoir would give its free slots to the next items, and so favour them."""
    before, after = (x.capacity * x.shards for x in (source.config, new))
    has_dropped = any(held.offers > len(held.kind) for held in source.held)
    # Rounding up to whole shards is no growth.
    if new.evict == "reservoir" and has_dropped and after - before >= new.shards:
        raise ValueError(
            f"the source is a reservoir that has let items go, so a larger one would be no uniform "
            f"sample: the next items would get all its free slots. Give the target a capacity of "
            f"at most {before}. Or start a new sample from these items, with "
            f"`items, mask = source.contents()` and `target.add(items, mask=mask)`."
        )


def real_buffer(buffer: Any, name: str, may_span_processes: bool = False) -> Buffer:
    """The buffer, or a memory's abstract one."""
    if isinstance(buffer, ReplayMemory):
        return access.like(buffer)
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{name} must be a buffer or a ReplayMemory, got {type(buffer).__name__}.")
    leaves = jax.tree.leaves(buffer)
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
        # Of this type, so that a memory which traces its constructor calls it again.
        raise jax.errors.JAXTypeError(
            f"{name} must have real contents. Make this call outside jit and vmap."
        )
    if not may_span_processes and not all(getattr(x, "is_fully_addressable", True) for x in leaves):
        raise ValueError(
            f"{name} is spread over several processes. Save the source, and pass its path instead."
        )
    return buffer


def _target_pools(source: Buffer, target: Buffer, pool: str | None) -> list[int]:
    """For each of the source's pools, the position of the target's."""
    old_axes, new_axes = (Members.of(x).vmapped_axes for x in (source, target))
    if old_axes != new_axes:
        raise ValueError(
            f"the source has the vmapped axes {old_axes}, but the target has {new_axes}. Pick one "
            f"member with jax.tree.map(lambda x: x[i], buffers)."
        )
    old, new = state.config_of(source).names, state.config_of(target).names
    if old and pool is not None:
        raise TypeError("the source is a mixture, whose pools go by their names. Leave out pool=.")
    if bool(old) != bool(new) and pool is None:
        raise TypeError(
            "only one of source and target is a mixture. Name a target's pool with pool=, and "
            "take a source's with mixture.pools[name]."
        )
    if lacking := [name for name in old if name not in new]:
        raise ValueError(f"the target has no pool {lacking[0]!r}, only {list(new)}.")
    return [state.config_of(target).position(name) for name in old or [pool]]


def _stored(source: Any, like: Buffer, pool: int, new: Config) -> Stored:
    """One pool of a buffer or a memory, which is shaped as `like`."""

    def read(op: Callable[[Buffer], Any]) -> Any:
        return access.read(source, op) if isinstance(source, ReplayMemory) else op(source)

    config, members = state.config_of(like).pools[pool], Members.of(like)
    read_rows = functools.partial(_read_rows, read, members, pool, config)
    stored = Stored(config, arrays_of(read, members, pool, None), read_rows, new)
    if isinstance(source, ReplayMemory):  # Its count does not stop at 2**31 - 1.
        stored.held[0] = stored.held[0]._replace(added=access.added(source, pool))
    return stored


def _read_rows(
    read: Read, members: Members, pool: int, config: Config, wanted: np.ndarray
) -> list[np.ndarray]:
    """A `ReadRows`. Each shard is asked only for its own rows, padded to one length."""
    shard, row = np.divmod(wanted, config.capacity)
    width = wanted.shape[1]
    place = np.broadcast_to(np.arange(width), wanted.shape)  # of each row in what is asked
    if config.shards > 1:
        earlier = np.cumsum(shard[..., None] == np.arange(config.shards), 1) - 1
        earlier = np.take_along_axis(earlier, shard[..., None], 2)[..., 0]
        width = rounded_up(int(earlier.max(initial=0, where=wanted >= 0)) + 1)
        place = np.where(wanted >= 0, shard * width + earlier, 0)
    asked = np.zeros((len(wanted), config.shards * width), np.int32)
    member, nth = np.nonzero(wanted >= 0)
    asked[member, place[member, nth]] = row[member, nth]
    axes = members.vmapped_axes
    leaves = read(lambda buffer: state.read_rows(buffer, pool, asked.reshape(*axes, -1)))
    leaves = [np.asarray(x).reshape(asked.shape + x.shape[len(axes) + 1 :]) for x in leaves]
    return [x[np.arange(len(wanted))[:, None], place] for x in leaves]


class MemorySink:
    """A memory as a `Sink`. To write, the caller holds `access.exclusive`."""

    def __init__(self, memory: ReplayMemory) -> None:
        self._memory, self._like = memory, access.like(memory)
        self.members, self.pools = Members.of(self._like), state.config_of(self._like).pools

    def read(self, op: Callable[[Buffer], Any]) -> Any:
        return access.read(self._memory, op)

    def write(self, change: Change) -> None:
        access.write(self._memory, change)

    def counting(self, pool: int, added: int) -> contextlib.AbstractContextManager[None]:
        return access.refilling(self._memory, pool, added)

    @contextlib.contextmanager
    def filling(self, pool: int) -> Iterator[None]:
        """If the rows stop coming, end the episodes that they began, and say what has arrived."""
        before, names = self._memory.added, state.config_of(self._like).names
        try:
            yield
        except BaseException as error:
            if self.pools[pool].tracks_episodes:
                self._memory.end_episodes(pool=names[pool] if names else None)
            error.add_note(
                f"The memory is usable. It has taken the first {self._memory.added - before:,} "
                f"rows after what it held, and its episodes have been ended."
            )
            raise
