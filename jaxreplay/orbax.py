"""A buffer or a memory as one item of an Orbax checkpoint, in the format of `jaxreplay.save`."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import orbax.checkpoint as ocp

import jaxreplay
from jaxreplay._src.checkpoints.processes import Team as _Team
from jaxreplay._src.memory import access as _access

try:
    from orbax.checkpoint.future import CommitFutureAwaitingContractedSignals as _AfterFolders
except ImportError:  # Orbax 0.11.10 has not made it public yet.
    from orbax.checkpoint._src.futures.future import (
        CommitFutureAwaitingContractedSignals as _AfterFolders,
    )

__all__ = ["Restore", "Save"]


class _Handler(ocp.AsyncCheckpointHandler):
    @classmethod
    def typestr(cls) -> str:
        return "jaxreplay"  # Orbax stores this name.

    def save(self, directory: Any, args: "Save") -> None:
        self._save(directory, args.source, wait=True)

    async def async_save(self, directory: Any, args: "Save") -> list[Any]:
        async def nothing() -> None:
            pass

        # Orbax makes its folders in the background, and removes any that it finds in their place.
        _AfterFolders(nothing()).result()
        future = self._save(directory, args.source, wait=False)
        return [] if future is None else [future]

    def _save(self, directory: Any, source: Any, wait: bool) -> Any:
        is_memory = isinstance(source, jaxreplay.ReplayMemory)
        is_shared = _Team.of(_access.like(source) if is_memory else source).shared
        if jax.process_count() > 1 and not is_shared:
            directory /= _own_folder()
        if is_memory:
            return source.save(os.fspath(directory), wait=wait)
        # The caller may donate a buffer as soon as this returns, and a copy might not fit.
        return jaxreplay.save(os.fspath(directory), source)

    def restore(self, directory: Any, args: "Restore | None" = None) -> Any:
        args = args or Restore()
        if folders := sorted(x.name for x in directory.glob("process-*")):
            if _own_folder() not in folders:
                raise ValueError(
                    f"{directory} holds a buffer for each of {len(folders)} processes, but this "
                    f"run has {jax.process_count()}. Open each with jaxreplay.load, such as "
                    f"{directory / folders[0]}, and move its contents with jaxreplay.transfer."
                )
            directory /= _own_folder()
        if not isinstance(args.like, jaxreplay.ReplayMemory):
            return jaxreplay.load(os.fspath(directory), args.like)
        args.like.load(os.fspath(directory), continue_episodes=args.continue_episodes)
        return args.like


def _own_folder() -> str:
    """In a run of several processes, each may have a buffer of its own."""
    return f"process-{jax.process_index()}-of-{jax.process_count()}"


@ocp.args.register_with_handler(_Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Orbax's arguments for saving a buffer or a `ReplayMemory`. It opens in every later release.

    A buffer is written before the manager's `save` returns, so you may go on to donate it. A memory
    is written in the background, as it was at the call. Each process of a run saves its own buffer,
    or its part of a shared one.

    Attributes:
        source: The buffer or the memory.

    Example:
        >>> import tempfile
        >>> import orbax.checkpoint as ocp
        >>> import jaxreplay.orbax
        >>> memory = jaxreplay.ReplayMemory(jaxreplay.item_buffer, 0, 8)
        >>> memory.add(7)
        >>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
        ...     saved = manager.save(0, args=jaxreplay.orbax.Save(memory))
        ...     memory.clear()
        ...     manager.wait_until_finished()
        ...     len(manager.restore(0, args=jaxreplay.orbax.Restore(memory)))
        1
    """

    source: jaxreplay.Buffer | jaxreplay.ReplayMemory

    def __post_init__(self) -> None:
        if not isinstance(self.source, jaxreplay.Buffer | jaxreplay.ReplayMemory):
            raise TypeError(
                f"Save takes a buffer or a ReplayMemory, got {type(self.source).__name__}. Give "
                f"the rest of a train state to ocp.args.StandardSave, as another item."
            )


@ocp.args.register_with_handler(_Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Orbax's arguments for restoring what `Save` wrote.

    Attributes:
        like: As for `jaxreplay.load`, or a `ReplayMemory`, which is restored in place and returned.
        continue_episodes: As for a memory's `load`. A buffer comes back just as it was saved.

    Example:
        >>> import tempfile
        >>> import orbax.checkpoint as ocp
        >>> import jaxreplay.orbax
        >>> def make_buffer():
        ...     return jaxreplay.item_buffer(0, 8)
        >>> with tempfile.TemporaryDirectory() as folder, ocp.CheckpointManager(folder) as manager:
        ...     saved = manager.save(0, args=jaxreplay.orbax.Save(make_buffer().add(7)))
        ...     manager.wait_until_finished()
        ...     int(manager.restore(0, args=jaxreplay.orbax.Restore(make_buffer)).size)
        1
    """

    like: jaxreplay.Buffer | jaxreplay.ReplayMemory | Callable[[], jaxreplay.Buffer] | None = None
    continue_episodes: bool = dataclasses.field(default=False, kw_only=True)
