"""How an add waits on the host, and how a compiled program gets several as one.

Each array that a program is passed costs more than copying a few kilobytes. So flags and small
32-bit leaves are kept as bytes, and reach the program in one array of words:

    | any `envs` | step 0: marks, priorities, leaf, ... | step 1: ... | zeros, up to a usual size |
"""

import contextlib
import functools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.rows import Change, Settings
from jaxreplay._src.inputs.casts import cast, fetched
from jaxreplay._src.inputs.spec import Leaf, Shape
from jaxreplay._src.memory.host_table import is_large
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import is_key, is_narrow_float
from jaxreplay._src.xla.compat import wrap_key_data

_PADDING, _MASKED, _KEPT = 0, 1, 2  # the marks of the rows
_WORD = np.dtype(np.uint32)
# A compiled add of so many rows, or bytes, costs about as much as one of a single row.
_USUAL_ROWS, _USUAL_BYTES = 16, 2**16
# For Python's own scalars. Each raises if the value does not fit.
_PACKERS: dict[tuple[type, Any], Callable[[Any], bytes]] = {
    (bool, np.dtype(bool)): struct.Struct("=I").pack,
    (int, np.dtype(np.int32)): struct.Struct("=i").pack,
    (float, np.dtype(np.float32)): struct.Struct("=f").pack,
    (np.bool_, np.dtype(bool)): lambda flag: struct.pack("=I", bool(flag)),
    (np.int64, np.dtype(np.int32)): struct.Struct("=i").pack,
    (np.float64, np.dtype(np.float32)): struct.Struct("=f").pack,
}


class Add(NamedTuple):
    """A checked copy of what was added."""

    form: "Form"
    time: int  # how many steps of every column it has
    words: bytes
    apart: list[np.ndarray]  # the other leaves as their bits, each [time * column, ...]
    envs: bytes  # the numbers of its environments, or empty if it has them all


class Form:
    """The adds to one pool, all with priorities or all without, and of equally many environments.

    Their rows stand in columns, which are the environments or, for items, the shards. `envs` is
    how many environments each add names, or None if it has them all.
    """

    def __init__(
        self, pool: int, settings: Settings, has_priority: bool, envs: int | None, on_host: bool
    ) -> None:
        self._pool, self._example, self._has_priority = pool, settings.example, has_priority
        self.columns, self._env_words = envs or settings.lanes, envs or 0
        self.step_bytes = self.columns * max(settings.example.nbytes, 1)
        leaves = settings.example.leaves
        self._stays = [on_host and is_large(x.shape, x.dtype) for x in leaves]
        self._in_words = [
            _fits_words(x, self.columns) and not stays
            for x, stays in zip(leaves, self._stays, strict=True)
        ]
        sizes = (math.prod(x.shape) for x, used in zip(leaves, self._in_words, strict=True) if used)
        self._step_words = self.columns * (1 + has_priority + sum(sizes))
        self._apart = [
            (_as_bits(x), stays)
            for x, used, stays in zip(leaves, self._in_words, self._stays, strict=True)
            if not used
        ]
        self._all_kept = np.full(self.columns, _KEPT, _WORD).tobytes()
        # A default priority depends on every priority that its own add was given.
        joins = settings.ignores_grouping and not has_priority
        most = min(_USUAL_ROWS // self.columns, _USUAL_BYTES // self.step_bytes) if joins else 1
        self.usual_time = max(most, 1)  # Adds are joined up to this length.

    def axes_of(self, items: PyTree) -> Shape:
        """The batch axes with which sound `items` were given."""
        shape = np.shape(self._example.structure.flatten_up_to(items)[0])
        return shape[: len(shape) - len(self._example.leaves[0].shape)]

    def step(self, items: PyTree, axes: Shape, envs: bytes) -> Add | None:
        """A quick path for one step with these batch axes. None if `items` is anything else."""
        words, apart = [self._all_kept], []
        with contextlib.suppress(TypeError, ValueError, OverflowError, struct.error):
            values = self._example.structure.flatten_up_to(items)
            for x, (_, shape, dtype), in_words in zip(
                values, self._example.leaves, self._in_words, strict=True
            ):
                if not axes and not shape and in_words and (pack := _PACKERS.get((type(x), dtype))):
                    words.append(pack(x))
                    continue
                if type(x) is not np.ndarray or x.dtype != dtype:
                    x = cast(fetched(x), dtype, "")
                if x.shape != axes + shape:
                    return None
                if in_words:
                    words.append((x.astype(_WORD) if dtype == np.bool_ else x).tobytes())
                else:
                    apart.append(_bits(x.copy().reshape(self.columns, *shape)))
            return Add(self, 1, b"".join(words), apart, envs)
        return None

    def add(self, change: Change, axes: Shape) -> Add:
        """Any add, from what `rows.check_add` gave."""
        time, (items, priority, mask, envs) = math.prod(axes) // self.columns, change.args

        def by_step(x: Any) -> np.ndarray:
            """`[time, column * elements]`. Each shard takes one part of the last batch axis."""
            last = axes[-1] if axes else 1
            parts = x.reshape(time * self.columns // last, self.columns, last // self.columns, -1)
            return parts.swapaxes(1, 2).reshape(time, -1)

        marks = np.where(True if mask is None else mask, _KEPT, _MASKED).astype(_WORD)
        words = [np.broadcast_to(x, axes) for x in (marks, priority) if x is not None]
        apart = []
        for x, in_words in zip(jax.tree.leaves(items), self._in_words, strict=True):
            if in_words:
                words.append(x.astype(_WORD) if x.dtype == np.bool_ else x)
            else:
                x = _bits(x)
                rows_of = by_step(x) if x.size else x
                apart.append(rows_of.reshape(time * self.columns, *x.shape[len(axes) :]))
        joined = np.concatenate([by_step(x.view(_WORD)) for x in words], 1)
        return Add(
            self, time, joined.tobytes(), apart, b"" if envs is None else np.asarray(envs).tobytes()
        )

    def joined(self, adds: Sequence[Add]) -> tuple[bytes, list[Any], list[Any]]:
        """`adds` as one: its words, its other leaves for the program, and those that stay.

        Its length is the usual one, a power of 4 up to 256, or a power of 2.
        """
        time = self.usual_time
        if adds and adds[0].time > time:
            bits = (adds[0].time - 1).bit_length()
            time = 2 ** (bits + bits % 2 * (bits < 8))
        words = b"".join([add.words for add in adds]).ljust(4 * time * self._step_words, b"\0")
        words = (adds[0].envs if adds else bytes(4 * self._env_words)) + words
        sent: list[np.ndarray] = []
        kept: list[np.ndarray] = []
        for i, (leaf, stays) in enumerate(self._apart):
            array = np.zeros((time * self.columns, *leaf.shape), leaf.dtype)
            if parts := [add.apart[i] for add in adds]:
                np.concatenate(parts, out=array[: sum(map(len, parts))])
            (kept if stays else sent).append(array)
        return words, sent, kept

    def change(self, words: Array, sent: list[Array]) -> Change:
        """Inside a program, the add that `joined` stands for. What stayed gets tickets."""
        envs = words[: self._env_words].astype(jnp.int32) if self._env_words else None
        steps, start, others = words[self._env_words :].reshape(-1, self._step_words), 0, iter(sent)
        axes = len(steps), self.columns
        tickets = jnp.arange(math.prod(axes), dtype=jnp.int32).reshape(axes)

        def take(shape: Shape) -> Array:
            nonlocal start
            part = steps[:, start : (start := start + self.columns * math.prod(shape))]
            return part.reshape(axes + shape)

        marks = take(())
        priority = _from_bits(take(()), np.dtype(np.float32)) if self._has_priority else None
        leaves = []
        for leaf, in_words, stays in zip(
            self._example.leaves, self._in_words, self._stays, strict=True
        ):
            if stays:
                leaves.append(tickets.reshape(axes + (1,) * len(leaf.shape)))
                tickets += tickets.size
            else:
                bits = take(leaf.shape) if in_words else next(others)
                leaves.append(_from_bits(bits, leaf.dtype).reshape(axes + leaf.shape))
        items = self._example.unflatten(leaves)
        return rows.padded_add(self._pool, items, priority, marks == _KEPT, envs, marks != _PADDING)


def _fits_words(leaf: Leaf, columns: int) -> bool:
    is_small = 0 < 4 * columns * math.prod(leaf.shape) <= _USUAL_BYTES
    return is_small and not is_key(leaf.dtype) and (leaf.dtype.itemsize == 4 or leaf.dtype == bool)


def _as_bits(leaf: Leaf) -> Any:
    """The shape and dtype of what `_bits` makes of one row."""
    row = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if is_key(leaf.dtype):
        return jax.eval_shape(jax.random.key_data, row)
    return leaf._replace(dtype=_bits(np.zeros(0, leaf.dtype)).dtype)


def _bits(x: Any) -> np.ndarray:
    """Keys and narrow floats as unsigned integers. A program could change a narrow float's NaNs."""
    if not isinstance(x, np.ndarray):
        return np.array(jax.random.key_data(x))
    return x.view(f"u{x.itemsize}") if _travels_as_bits(x.dtype) else x


@functools.cache
def _travels_as_bits(dtype: Any) -> bool:
    return is_narrow_float(dtype) and jnp.finfo(dtype).bits >= 8


def _from_bits(bits: Array, dtype: Any) -> Array:
    if is_key(dtype):
        return wrap_key_data(bits, dtype)
    if bits.dtype == dtype:
        return bits
    return bits != 0 if dtype == np.bool_ else lax.bitcast_convert_type(bits, dtype)
