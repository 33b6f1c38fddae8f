"""A picture of what a buffer holds, and of what its learner sees."""

import os
from typing import TYPE_CHECKING

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inspection.portraits import portraits
from jaxreplay._src.memory.memory import ReplayMemory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    source: Buffer | ReplayMemory | str | os.PathLike[str], *, pool: str | None = None
) -> "Figure":
    """A pyplot figure of how full a buffer is, and of the chance of a draw by age and by priority.

    Where there are episodes, it also has the lengths and the undiscounted returns of the whole
    ones. A sequence buffer has returns if its steps have a leaf `reward` or `rewards`. No other
    leaf is read. It needs matplotlib.

    Args:
        source: A buffer, a `ReplayMemory` under any store, or a checkpoint's path.
        pool: In a mixture, the only pool to show. By default, each gets its own panels.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 100, sampler=jaxreplay.Proportional())
        >>> buffer = buffer.add(jnp.arange(50), priority=jnp.arange(50.0))
        >>> jaxreplay.plot(buffer).savefig("replay.png")
    """
    try:
        from jaxreplay._src.inspection import panels
    except ModuleNotFoundError as error:
        raise ImportError(
            f"plot needs matplotlib ({error}). Install it with: pip install matplotlib"
        ) from error
    return panels.figure(portraits(source, pool))
