"""All that the other layers may do with a memory, beyond its public methods.

A `pool` is a position, which is 0 in a memory that holds no mixture.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.memory.shield import uninterrupted as uninterrupted
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import Change

T = TypeVar("T")


def like(memory: ReplayMemory) -> Buffer:
    """The memory's buffer with abstract arrays, for its settings. It never waits."""
    return memory._owner.like


def read(memory: ReplayMemory, function: Callable[[Buffer], T]) -> T:
    """`function(buffer)`, in any store. The result must not hold the buffer's own arrays."""
    return memory._owner.read(function)


def exclusive(memory: ReplayMemory) -> contextlib.AbstractContextManager[None]:
    """Keeps other threads' calls out, their adds too, so that several writes act as one."""
    return memory._owner.after_saves(stops_adds=True)


def write(memory: ReplayMemory, change: Change) -> None:
    """Make a change in place. Call it inside `exclusive`."""
    owner = memory._owner

    def task() -> None:
        if owner.host:
            owner.host.admit(sum(getattr(x, "nbytes", 0) for x in jax.tree.leaves(change)))
        before = owner.counts()
        owner.write(change)
        for pool, count in enumerate(owner.counts()):
            owner.added_elsewhere[pool] += count - before[pool]

    owner.run(task, reports_failures=False)


@contextlib.contextmanager
def refilling(memory: ReplayMemory, pool: int, added: int) -> Iterator[None]:
    """Surrounds the writes that bring another run's rows, by which `memory.added` grows so much."""
    owner = memory._owner
    owner.refills[pool] += 1
    owner.forget_episodes(pool)
    before = owner.added_elsewhere[pool]
    yield
    owner.added_elsewhere[pool] = before + added


def refills(memory: ReplayMemory, pool: int) -> int:
    """A count that changes whenever a load or a transfer takes the pool's running episodes away."""
    return memory._owner.refills[pool]


def added(memory: ReplayMemory, pool: int) -> int:
    """The pool's part of `memory.added`, which counts queued adds too. It never waits."""
    return memory._owner.added(pool)


def add_recorded(
    memory: ReplayMemory, steps: PyTree, *, mask: Any, pool: str | None, recorder: object
) -> None:
    """`memory.add`, for steps that are known to have no gaps. `pool` is a name.

    `recorder` is a token for the caller. The episodes that another writer left running are ended.
    """
    memory._add(steps, None, mask, pool, None, recorder)


def last_recorder(memory: ReplayMemory, pool: int) -> object:
    """The token that came with the pool's last add, or None."""
    return memory._owner.recorders[pool]
