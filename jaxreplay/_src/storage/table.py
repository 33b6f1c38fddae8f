"""Rows of a pytree, kept as one array for each leaf."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Leaf, Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import NOWHERE, iota, is_key, put, take
from jaxreplay._src.xla.compat import wrap_key_data


def _encode(values: Array) -> Array:
    """Keys and narrow floats are kept as their bits.

    Serializers refuse keys, and the CPU compiler widens a whole bfloat16 array to write one row.
    """
    if is_key(values.dtype):
        return jax.random.key_data(values)
    if jnp.issubdtype(values.dtype, jnp.floating) and values.dtype.itemsize < 4:
        return lax.bitcast_convert_type(values, f"uint{jnp.finfo(values.dtype).bits}")
    return values


def _decode(bits: Array, dtype: DType) -> Array:
    if is_key(dtype):
        return wrap_key_data(bits, dtype)
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


class Table(struct.PyTreeNode):
    """Data by row."""

    # None stands for a leaf of size zero, which Orbax would refuse in a user's train state.
    columns: tuple[Array | None, ...]  # [rows, *leaf.shape]
    spec: Spec = struct.field(pytree_node=False)
    rows: int = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, spec: Spec, rows: int) -> Self:
        def column(leaf: Leaf) -> Array | None:
            row = jax.eval_shape(_encode, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
            return jnp.zeros((rows, *row.shape), row.dtype) if row.size else None

        return cls(tuple(map(column, spec.leaves)), spec, rows)

    def read(self, rows: Array) -> PyTree:
        """The data in `rows`, of any shape. XLA drops the leaves that the caller does not use."""
        return self.spec.unflatten(
            jnp.zeros((*rows.shape, *leaf.shape), leaf.dtype)
            if column is None
            else _decode(take(column, rows), leaf.dtype)
            for leaf, column in zip(self.spec.leaves, self.columns, strict=True)
        )

    def write(self, rows: Array, data: PyTree) -> Self:
        """Put `data` in `rows`, each distinct or NOWHERE. A leaf that is None is left alone."""
        # On a GPU, a scatter not promised distinct indices writes bytes with atomic operations.
        flat = rows.ravel()
        flat = jnp.where(flat == NOWHERE, NOWHERE - iota(flat.size), flat)

        def write_column(column: Array | None, values: Array | None) -> Array | None:
            if column is None or values is None:
                return column
            values = _encode(values).reshape(flat.size, *column.shape[1:])
            return put(column, flat, values, unique_indices=True)

        leaves = self.spec.structure.flatten_up_to(data)
        return self.replace(columns=tuple(map(write_column, self.columns, leaves)))

    def export(self) -> dict[str, Array]:
        return {str(i): column for i, column in enumerate(self.columns) if column is not None}

    def restore(self, state: dict[str, Any]) -> Self:
        return self.replace(columns=tuple(state.get(str(i)) for i in range(len(self.columns))))
