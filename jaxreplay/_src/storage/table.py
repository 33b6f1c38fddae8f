"""Rows of a pytree. No other module touches the stored bytes."""

import math
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage import bits
from jaxreplay._src.storage.packing import Block, plan
from jaxreplay._src.xla.dtypes import is_narrow_float
from jaxreplay._src.xla.gathers import take_rows
from jaxreplay._src.xla.gradients import guarded, witnessed
from jaxreplay._src.xla.indexing import last_of_each, last_position, put, put_distinct


class Table(struct.PyTreeNode):
    """Data by row. After the last row comes one of zeros, which is quicker to read than to mask."""

    arrays: tuple[tuple[Array, ...], ...]  # for each block, its pieces: [rows + 1, *piece]
    witness: Array | None  # float32[], if some floats are kept as their bits
    blocks: tuple[Block, ...] = struct.field(pytree_node=False)
    spec: Spec = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, spec: Spec, rows: int) -> Self:
        blocks = plan(spec, tiled=jax.default_backend() == "tpu")
        try:
            arrays = tuple(
                tuple(jnp.zeros((rows + 1, *piece), x.carrier) for piece in x.pieces)
                for x in blocks
            )
        except jax.errors.JaxRuntimeError as error:
            if "out of memory" not in str(error).lower() and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise MemoryError(
                f"{rows:,} rows take {rows * sum(x.nbytes for x in blocks) / 1e9:,.1f} GB, which "
                f"the device does not have. Lower the capacity, or use jaxreplay.ReplayMemory with "
                f"store='host' or store=pathlib.Path(folder)."
            ) from error
        narrow = any(is_narrow_float(leaf.dtype) for leaf in spec.leaves)
        return cls(arrays, jnp.zeros((), jnp.float32) if narrow else None, blocks, spec, rows)

    def _unpacked(self, block: Block, pieces: tuple[Array, ...], rows: Array) -> dict[int, Array]:
        return block.unpack(take_rows(pieces, rows), rows.size)

    def read(self, rows: Array) -> PyTree:
        """The data in `rows`, of any shape, and zeros for NOWHERE. XLA drops what is not used."""
        return self._leaves([take_rows(pieces, rows.ravel()) for pieces in self.arrays], rows.shape)

    def whole(self) -> PyTree:
        """All rows, in order. A gather from the result reads only the rows that it needs."""
        return jax.tree.map(lambda x: x[:-1], self._leaves(self.arrays, (self.rows + 1,)))

    def _leaves(self, arrays: Sequence[Sequence[Array]], axes: tuple[int, ...]) -> PyTree:
        plain: dict[int, Array] = {}
        for block, pieces in zip(self.blocks, arrays, strict=True):
            plain |= block.unpack(pieces, math.prod(axes))
        leaves = []
        for i, leaf in enumerate(self.spec.leaves):
            shape = (*axes, *leaf.shape)
            if i not in plain:  # it has size zero
                leaves.append(jnp.zeros(shape, leaf.dtype))
                continue
            value = bits.from_plain(plain[i], leaf.dtype).reshape(shape)
            leaves.append(guarded(value, self.witness) if is_narrow_float(leaf.dtype) else value)
        return self.spec.unflatten(leaves)

    def write(self, rows: Array, data: PyTree) -> Self:
        """Put `data` in `rows`, each distinct or NOWHERE. A leaf that is None is left alone."""
        rows, leaves = rows.ravel(), self.spec.structure.flatten_up_to(data)
        given = {i: jnp.asarray(x) for i, x in enumerate(leaves) if x is not None}
        plain = {i: bits.plain(x) for i, x in given.items()}

        def written(block: Block, pieces: tuple[Array, ...]) -> tuple[Array, ...]:
            new = [part.leaf in plain for part in block.parts]
            if not any(new):
                return pieces
            whole = plain if all(new) else self._unpacked(block, pieces, rows) | plain
            packed = block.pack(whole, rows.size)
            return tuple(put_distinct(x, rows, y) for x, y in zip(pieces, packed, strict=True))

        narrow = [x for x in given.values() if is_narrow_float(x.dtype)]
        witness = witnessed(self.witness, narrow) if narrow else self.witness
        return self.replace(arrays=tuple(map(written, self.blocks, self.arrays)), witness=witness)

    def accumulate(self, rows: Array, data: PyTree) -> Self:
        """Add `data` to flat `rows`, which may repeat or be NOWHERE. None leaves a leaf alone."""
        last = last_position(rows)

        def total(old: Array, more: Array | None) -> Array | None:
            return (
                None if more is None else put(old, last, more.reshape(old.shape), lax.scatter_add)
            )

        return self.write(last_of_each(rows), jax.tree.map(total, self.read(rows), data))
