"""How waiting adds lie in a few arrays, and how a compiled program makes them.

Each array that a call is passed costs more than copying it does. So all that fits lies in one array
of 32-bit words, after a header with the numbers that change from call to call:

    | calls | key, beta, gamma, n_step | one add: marks, priorities, leaves | the next add | ...
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.host.tables import Write, Writes, take_writes
from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.rank import RankBased
from jaxreplay._src.xla.arrays import NOWHERE, count, is_key, saturating_add
from jaxreplay._src.xla.compat import wrap_key_data

HEADER = 6  # words
PADDING, MASKED, KEPT = 0, 1, 2  # the marks of an add's rows
MOST_CALLS, MOST_BYTES = 256, 2**16  # of a block, unless one add is larger

Block = list[Any]  # the words, then an array [depth, elements] for each field that is not in them


class Field(NamedTuple):
    """The marks, the priorities or a leaf."""

    shape: Shape  # for one row
    dtype: DType
    array: int  # its position in the block
    start: int  # within one add's part of that array


def padded(time: int) -> int:
    """One of a few sizes: a power of 4, or of 2 once padding costs more than a call."""
    bits = (time - 1).bit_length()
    return 2 ** (bits + bits % 2 * (bits < 8))


@dataclasses.dataclass(frozen=True)
class Kind:
    """Adds that one program can make. Each has the batch axes `[time, lanes]`, once padded."""

    spec: Spec
    pool: int
    time: int
    lanes: int
    has_priority: bool

    @functools.cached_property
    def _layout(self) -> tuple[list[Field], list[tuple[int, DType]]]:
        rows = [((), np.dtype(np.uint32)), *[((), np.dtype(np.float32))] * self.has_priority]
        for leaf in self.spec.leaves:
            row = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
            row = jax.eval_shape(jax.random.key_data, row) if is_key(leaf.dtype) else row
            rows.append((row.shape, row.dtype))
        fields, words, others = [], 0, []
        for shape, dtype in rows:
            size = self.time * self.lanes * math.prod(shape)
            if dtype.itemsize == 4 or (dtype == np.bool_ and not shape):
                fields.append(Field(shape, dtype, 0, words))
                words += size
            else:
                others.append((size, dtype))
                fields.append(Field(shape, dtype, len(others), 0))
        return fields, [(words, np.dtype(np.uint32)), *others]

    @functools.cached_property
    def bytes(self) -> int:
        """Of one add."""
        return sum(size * dtype.itemsize for size, dtype in self._layout[1])

    @functools.cached_property
    def depth(self) -> int:
        """How many adds a block holds."""
        return max(1, min(MOST_CALLS, MOST_BYTES // self.bytes))

    def zeros(self) -> Block:
        (words, _), *others = self._layout[1]
        arrays = [np.zeros((self.depth, size), dtype) for size, dtype in others]
        return [np.zeros(HEADER + self.depth * words, np.uint32), *arrays]

    def views(self, block: Block, shape: Shape) -> list[np.ndarray]:
        """Of each field, `[depth, *shape, ...]`: the first rows of each add in a host block."""
        arrays, views = self._by_call(block), []
        for field in self._layout[0]:
            part = _part(arrays, field, math.prod(shape))
            part = part if field.dtype == np.bool_ else part.view(field.dtype)
            views.append(part.reshape(self.depth, *shape, *field.shape))
        return views

    def _by_call(self, block: Block) -> Block:
        return [block[0][HEADER:].reshape(self.depth, -1), *block[1:]]

    def add_each(self, buffer: Buffer, block: Block) -> tuple[Buffer, Writes]:
        """Make the block's adds one by one. The writes have a leading axis of calls."""

        def add(call: Any, buffer: Buffer) -> tuple[Buffer, Writes]:
            arrays = [lax.dynamic_slice_in_dim(x, call, 1) for x in self._by_call(block)]
            return self._add(buffer, arrays)

        def body(call: Array, carry: tuple[Buffer, Writes]) -> tuple[Buffer, Writes]:
            buffer, writes = add(call, carry[0])
            return buffer, jax.tree.map(lambda x, new: x.at[call].set(new), carry[1], writes)

        def blank(like: Write) -> Write:
            rows, data = (jnp.zeros((self.depth, *x.shape), x.dtype) for x in like)
            return Write(rows + NOWHERE, data)

        like = jax.eval_shape(add, np.int32(0), buffer)[1]
        writes = [{column: blank(x) for column, x in write.items()} for write in like]
        return lax.fori_loop(np.int32(0), block[0][0].astype(jnp.int32), body, (buffer, writes))

    def add_as_one(self, buffer: Buffer, block: Block) -> tuple[Buffer, Writes]:
        """Make a full block's adds as one, which is quicker, if `can_merge`."""
        return self._add(buffer, self._by_call(block))

    def can_merge(self, core: Core) -> bool:
        """Whether one long add leaves the very state that its parts would, one by one."""
        sampler = core.selector.sampler
        # A default priority depends on all of an add's priorities, and on what was stored before
        # it. Ranks break ties by the order of opening, and the weakest items leave together.
        return (
            not self.has_priority
            and getattr(sampler, "new_priority", "seen") == "seen"
            and not isinstance(sampler, RankBased)
            and getattr(core.signature, "evict", None) != "lowest_priority"
        )

    def _add(self, buffer: Buffer, arrays: Block) -> tuple[Buffer, Writes]:
        def decoded(field: Field) -> Array:
            part = _part(arrays, field, self.time * self.lanes)
            part = part.reshape(len(part) * self.time, self.lanes, *field.shape)
            if field.dtype == np.bool_:
                return part.astype(bool)
            return part if field.array else lax.bitcast_convert_type(part, field.dtype)

        marks, *values = map(decoded, self._layout[0])
        priority = values.pop(0) if self.has_priority else None
        items = self.spec.unflatten(
            wrap_key_data(x, leaf.dtype) if is_key(leaf.dtype) else x
            for x, leaf in zip(values, self.spec.leaves, strict=True)
        )
        router = buffer._router.write(_add_marked, items, priority, marks, axis=1, pool=self.pool)
        return take_writes(buffer._with(router))


def _part(arrays: Block, field: Field, rows: int) -> Any:
    return arrays[field.array][:, field.start : field.start + rows * math.prod(field.shape)]


def _add_marked(core: Core, items: PyTree, priority: Array | None, marks: Array) -> Core:
    added = saturating_add(core.added, count(marks != PADDING))
    return core.add(items, priority, marks == KEPT).replace(added=added)
