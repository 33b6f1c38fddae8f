"""How an add waits on the host, and how a compiled program gets several as one.

Passing an array to a program costs more than copying a few kilobytes: an array for each leaf takes
over twice as long as one for all. So flags and small 32-bit leaves travel in one array of words:

    | any `envs` | step 0: marks, priorities, leaf, ... | step 1: ... | zeros, up to a usual size |

Each other leaf travels apart, as its bytes.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src import state
from jaxreplay._src.config import Config
from jaxreplay._src.inputs.casts import cast, fetched
from jaxreplay._src.inputs.spec import Leaf, Shape
from jaxreplay._src.memory.host_table import is_large
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import Change, from_plain, plain
from jaxreplay._src.xla.dtypes import is_key, key_bits

_PADDING, _MASKED, _KEPT = 0, 1, 2  # the marks of the rows
_WORD = np.dtype(np.uint32)
# A compiled add of so many rows, or bytes, costs about as much as one of a single row.
_USUAL_ROWS, _USUAL_BYTES = 16, 2**16
_FLAGS = struct.pack("=I", False), struct.pack("=I", True)
# By a leaf's dtype, for the usual scalars. Each raises if the value does not fit.
_PACKERS: dict[np.dtype, dict[type, Callable[[Any], bytes]]] = {
    np.dtype(bool): dict.fromkeys((bool, np.bool_), lambda flag: _FLAGS[bool(flag)]),
    np.dtype(np.int32): dict.fromkeys((int, np.int64), struct.Struct("=i").pack),
    np.dtype(np.float32): dict.fromkeys((float, np.float64), struct.Struct("=f").pack),
}


class Add(NamedTuple):
    """A checked copy of what was added."""

    form: "Form"
    time: int  # how many steps of every column it has
    words: bytes
    apart: list[Any]  # the bytes of each other leaf, `[time, column, ...]`
    envs: bytes  # the numbers of its environments, or empty if it has them all
    is_one_step: bool = False  # whether it came from `Form.step`, and so has no mask


class Form:
    """The adds to one pool, all with priorities or all without, and of equally many environments.

    Their rows stand in columns, which are the environments. Items have a single column. `envs` is
    how many environments each add names, or None if it has them all.
    """

    def __init__(
        self, pool: int, config: Config, has_priority: bool, envs: int | None, on_host: bool
    ) -> None:
        self.pool, self._example, self._has_priority = pool, config.example, has_priority
        self.columns = envs or (1 if config.storage == "items" else config.lanes)
        self._env_words, leaves = envs or 0, config.example.leaves
        self.step_bytes = self.columns * max(config.example.nbytes, 1)
        self._stays = [on_host and is_large(x.shape, x.dtype) for x in leaves]
        self._in_words = [
            _fits_words(x, self.columns) and not stays
            for x, stays in zip(leaves, self._stays, strict=True)
        ]
        # For each leaf, and for the end: how many bytes of a step's words, and how many leaves
        # that travel apart, come before it.
        self._starts = [(_WORD.itemsize * self.columns * (1 + has_priority), 0)]
        # For each leaf that travels apart: the type of a row, and whether it stays on the host.
        self._apart: list[tuple[Any, bool]] = []
        for leaf, in_words, stays in zip(leaves, self._in_words, self._stays, strict=True):
            if not in_words:
                row = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
                self._apart.append((row if stays else jax.eval_shape(plain, row), stays))
            size = in_words * _WORD.itemsize * self.columns * math.prod(leaf.shape)
            self._starts.append((self._starts[-1][0] + size, len(self._apart)))
        self._plan = [
            (shape, dtype, in_words, _PACKERS.get(dtype, {}) if in_words and not shape else {})
            for (_, shape, dtype), in_words in zip(leaves, self._in_words, strict=True)
        ]
        self._word_bytes = self._starts[-1][0]
        self._all_kept = np.full(self.columns, _KEPT, _WORD).tobytes()
        # A default priority depends on every priority that its own add was given.
        joins = config.ignores_grouping and not has_priority
        most = min(_USUAL_ROWS // self.columns, _USUAL_BYTES // self.step_bytes) if joins else 1
        self.usual_time = max(most, 1)  # Adds are joined up to this length.

    # Taking an add in

    def axes_of(self, items: PyTree) -> Shape:
        """The batch axes with which sound `items` were given."""
        shape = np.shape(self._example.structure.flatten_up_to(items)[0])
        return shape[: len(shape) - len(self._example.leaves[0].shape)]

    def step(self, items: PyTree, axes: Shape, envs: bytes) -> Add | None:
        """A quick path for one step with these batch axes. None if `items` is anything else."""
        words, apart = [self._all_kept], []
        try:
            values = self._example.structure.flatten_up_to(items)
            for x, (shape, dtype, in_words, packers) in zip(values, self._plan, strict=True):
                if packers and not axes and (pack := packers.get(type(x))):
                    words.append(pack(x))
                    continue
                is_one = packers and type(x) is np.ndarray and x.shape == axes and x.size == 1
                if is_one and (pack := packers.get(x.dtype.type)):
                    words.append(pack(x.item()))
                    continue
                if type(x) is not np.ndarray or x.dtype != dtype:
                    x = cast(fetched(x), dtype, "")
                if x.shape != axes + shape:
                    return None
                if in_words:
                    words.append((x if x.itemsize == 4 else x.astype(_WORD)).tobytes())
                else:
                    apart.append(_on_host(x).tobytes())
        except (TypeError, ValueError, OverflowError, struct.error):
            return None
        return Add(self, 1, b"".join(words), apart, envs, True)

    def add(self, change: Change, axes: Shape) -> Add:
        """Any add, from what `check_add` gave."""
        time, (items, priority, mask, envs) = math.prod(axes) // self.columns, change.args
        marks = np.where(True if mask is None else mask, _KEPT, _MASKED).astype(_WORD)
        words = [np.broadcast_to(x, axes) for x in (marks, priority) if x is not None]
        apart = []
        for x, in_words in zip(jax.tree.leaves(items), self._in_words, strict=True):
            if in_words:
                words.append(x.astype(_WORD) if x.dtype == np.bool_ else x)
            else:
                apart.append(_on_host(x).ravel().view(np.uint8))
        joined = np.concatenate([x.view(_WORD).reshape(time, -1) for x in words], 1)
        numbers = b"" if envs is None else np.asarray(envs).tobytes()
        return Add(self, time, joined.tobytes(), apart, numbers)

    # Looking at an add that waits

    def place(self, leaves: Sequence[int]) -> tuple[slice, slice]:
        """Where consecutive leaves lie in a step's `words`, and in its `apart`."""
        words, apart = map(slice, self._starts[leaves[0]], self._starts[leaves[-1] + 1])
        return words, apart

    def kept(self, add: Add) -> np.ndarray:
        """`[time, column]` flags for the rows that are not masked out."""
        return np.frombuffer(add.words, _WORD).reshape(add.time, -1)[:, : self.columns] == _KEPT

    def leaf_bytes(self, add: Add, leaf: int) -> np.ndarray:
        """One leaf as uint8, `[time, column, bytes]`, whichever way it travels."""
        words, apart = self.place([leaf])
        if self._in_words[leaf]:
            data = np.frombuffer(add.words, np.uint8).reshape(add.time, -1)[:, words]
            if self._example.leaves[leaf].dtype == np.bool_:
                data = data.copy().view(_WORD).astype(np.uint8)
        else:
            data = np.frombuffer(add.apart[apart.start], np.uint8)
        return data.reshape(add.time, self.columns, data.size // (add.time * self.columns))

    # Handing adds to a program

    def joined(self, adds: Sequence[Add]) -> tuple[bytes, list[Any], list[Any]]:
        """`adds` as one: its words, its other leaves for the program, and those that stay.

        Its length is the usual one, a power of 4 up to 256, or a power of 2.
        """
        time = self.usual_time
        if adds and adds[0].time > time:
            bits = (adds[0].time - 1).bit_length()
            time = 2 ** (bits + bits % 2 * (bits < 8))
        words = b"".join([add.words for add in adds]).ljust(time * self._word_bytes, b"\0")
        words = (adds[0].envs if adds else bytes(_WORD.itemsize * self._env_words)) + words
        sent: list[np.ndarray] = []
        kept: list[np.ndarray] = []
        for i, (row, stays) in enumerate(self._apart):
            array = np.zeros((time * self.columns, *row.shape), row.dtype)
            space, start = array.ravel().view(np.uint8).data, 0
            for add in adds:
                space[start : (start := start + len(add.apart[i]))] = add.apart[i]
            (kept if stays else sent).append(array)
        return words, sent, kept

    def change(self, words: Array, sent: list[Array]) -> Change:
        """Inside a program, the add that `joined` stands for.

        Leaves that stay on the host are replaced by tickets, which number their rows.
        """
        envs = words[: self._env_words].astype(jnp.int32) if self._env_words else None
        steps = words[self._env_words :].reshape(-1, self._word_bytes // _WORD.itemsize)
        axes, start, others = (len(steps), self.columns), 0, iter(sent)
        tickets = jnp.arange(math.prod(axes), dtype=jnp.int32).reshape(axes)

        def take(shape: Shape) -> Array:
            nonlocal start
            part = steps[:, start : (start := start + self.columns * math.prod(shape))]
            return part.reshape(axes + shape)

        marks = take(())
        priority = from_plain(take(()), np.dtype(np.float32)) if self._has_priority else None
        leaves = []
        for leaf, in_words, stays in zip(
            self._example.leaves, self._in_words, self._stays, strict=True
        ):
            if stays:
                leaves.append(tickets.reshape(axes + (1,) * len(leaf.shape)))
                tickets += tickets.size
            else:
                bits = take(leaf.shape) if in_words else next(others)
                leaves.append(from_plain(bits, leaf.dtype).reshape(axes + leaf.shape))
        items = self._example.unflatten(leaves)
        return state.padded_add(self.pool, items, priority, marks == _KEPT, envs, marks != _PADDING)


def _fits_words(leaf: Leaf, columns: int) -> bool:
    is_small = 0 < 4 * columns * math.prod(leaf.shape) <= _USUAL_BYTES
    return is_small and not is_key(leaf.dtype) and (leaf.dtype.itemsize == 4 or leaf.dtype == bool)


def _on_host(x: Any) -> np.ndarray:
    """A checked leaf is a NumPy array already, unless it holds keys."""
    return x if isinstance(x, np.ndarray) else np.array(key_bits(x))
