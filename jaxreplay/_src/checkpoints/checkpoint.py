"""Saving and loading. docs/checkpoint_format.md describes the format."""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints.locations import PathLike
from jaxreplay._src.checkpoints.processes import Team
from jaxreplay._src.checkpoints.reader import Checkpoint, reading
from jaxreplay._src.checkpoints.resharding import load_onto, rebuilt_here
from jaxreplay._src.checkpoints.tables import table_reader
from jaxreplay._src.checkpoints.writer import save_rows

B = TypeVar("B", bound=Buffer)


def save(path: PathLike, buffer: Buffer) -> None:
    """Write a buffer's content to `path`, in a format that later releases can read.

    An earlier checkpoint at `path` stays loadable until this one is whole. Call it outside `jit`,
    and in every process that holds a part of the buffer.

    Args:
        path: A folder, a URL such as `"s3://bucket/replay"`, or a dict that describes one of
            TensorStore's key-value stores. In an object store, one process saves at a time.
        buffer: Any buffer. Only the rows that it holds take time and room.

    Example:
        >>> import tempfile
        >>> buffer = jaxreplay.item_buffer(0, 4).add(7)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreplay.save(folder, buffer)
        ...     int(jaxreplay.load(folder, like=buffer).size)
        1
    """
    if not isinstance(buffer, Buffer) and hasattr(type(buffer), "snapshot"):
        raise TypeError("save takes a pure buffer. For a ReplayMemory, call memory.save(path).")
    _check_buffer(buffer, "buffer, after the path, must be a buffer")
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(buffer)):
        raise TypeError("save needs a buffer with real contents. Call it outside jit and vmap.")
    save_rows(path, buffer, table_reader(buffer), {}, quietly=False)


@overload
def load(path: PathLike, like: B | Callable[[], B]) -> B: ...
@overload
def load(path: PathLike, like: None = None) -> Buffer: ...
def load(path: PathLike, like: Buffer | Callable[[], Buffer] | None = None) -> Buffer:
    """Read a checkpoint that `save` wrote. The run goes on bit for bit, and old indices work.

    Only the number of shards may differ, in `like` or under `jax.set_mesh`. The rows are then dealt
    out in chunks, as by `transfer`, and old indices are stale.

    Without `like`, the buffer is rebuilt from the file. Containers other than dicts, lists and
    tuples come back as dicts, as all do from format 1, and keys that are not numbers as strings.
    Beside a transition buffer in a mixture, an item is a `Transition` again. 64-bit leaves need
    `jax_enable_x64`. Shards go to the mesh of `jax.set_mesh`, or else to the first devices; if
    those are too few, all lie on one.

    Args:
        path: As for `save`. It may be read-only.
        like: The function that makes the buffer, which is only traced and so takes no memory, or
            such a buffer, whose devices the result gets. Its settings and gamma must be the
            file's. Alpha, shares and a sampler's count and params come from the file.
            A `Custom` sampler needs `like`, since no code is saved.

    Raises:
        FileNotFoundError: There is no checkpoint, or one of its files is missing.
        ValueError: A file is damaged, the format is newer, or a setting differs from `like`'s.

    Example:
        >>> import tempfile
        >>> def make_buffer():
        ...     return jaxreplay.item_buffer({"x": 0}, 8)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxreplay.save(folder, make_buffer().add({"x": 7}))
        ...     buffer = jaxreplay.load(folder, like=make_buffer)
        >>> buffer.peek(1).data["x"].tolist()
        [7]
    """
    if like is None:
        team = Team.of(rebuilt_here(Checkpoint.open(path)))
        return reading(path, lambda saved: load_onto(saved, rebuilt_here(saved)), team)
    buffer = _target(like)

    def read(checkpoint: Checkpoint) -> Buffer:
        checkpoint.check(buffer)
        return load_onto(checkpoint, buffer)

    return reading(path, read, Team.of(buffer))


def _target(like: B | Callable[[], B]) -> B:
    """The buffer that `like` stands for. That of a function is abstract, but for its gammas."""
    wanted = "like, after the path, must be a buffer or a function that makes one"
    if not callable(like):
        return _check_buffer(like, wanted)
    make = jax.jit(lambda: _check_buffer(like(), wanted))
    try:
        abstract = make.eval_shape()
    except TypeError:  # It may need real values, as `from_dataset` does. A fault is raised again.
        return _check_buffer(like(), wanted)
    if all(x is None for x in state.gammas(abstract)):
        return abstract
    # JAX drops the computation of everything that is not returned.
    real = jax.jit(lambda: state.gammas(make()))()
    by_identity = {id(x): gamma for x, gamma in zip(state.gammas(abstract), real, strict=True)}
    return jax.tree.map(lambda x: by_identity.get(id(x), x), abstract)


def _check_buffer(buffer: Any, wanted: str) -> Any:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"{wanted}, got {type(buffer).__name__}.")
    return buffer
