"""All that the other layers may do with a memory, beyond its public methods.

A `pool` is a position, which is 0 in a memory that holds no mixture.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Change
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.memory.shield import uninterrupted as uninterrupted
from jaxreplay._src.records import PyTree

T = TypeVar("T")


def like(memory: ReplayMemory) -> Buffer:
    """The memory's buffer with abstract arrays, for its settings. It never waits."""
    return memory._owner.like


def read(memory: ReplayMemory, function: Callable[[Buffer], T]) -> T:
    """`function(buffer)`, in any store. The result must not hold the buffer's own arrays."""
    return memory._owner.read(function)


def exclusive(memory: ReplayMemory) -> contextlib.AbstractContextManager[object]:
    """Keeps other threads' calls out, so that several reads and writes act as one."""
    return memory._owner.turn()


def write(memory: ReplayMemory, change: Change) -> None:
    """Make a change in place. Call it inside `exclusive`."""

    def task() -> None:
        memory._owner.write(change)
        memory._owner.count_added()

    memory._owner.run(task, reports_failures=False)


@contextlib.contextmanager
def refilling(memory: ReplayMemory, pool: int, added: int) -> Iterator[None]:
    """Surrounds the writes that bring another run's rows, by which `memory.added` grows so much."""
    memory._owner.refills[pool] += 1
    yield


def refills(memory: ReplayMemory, pool: int) -> int:
    """A count that changes whenever a load or a transfer takes the pool's running episodes away."""
    return memory._owner.refills[pool]


def added(memory: ReplayMemory, pool: int) -> int:
    """A count that grows with each add to the pool, even one that is queued. It never waits."""
    return memory._owner.pending.rows_so_far


def add_unchecked(memory: ReplayMemory, steps: PyTree, *, mask: Any, pool: str | None) -> None:
    """`memory.add`, for a caller that knows that its steps have no gaps. `pool` is a name."""
    memory.add(steps, mask=mask, pool=pool)
