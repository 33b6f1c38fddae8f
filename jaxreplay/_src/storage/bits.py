"""Any dtype as one of a few that every back end moves fast, and back, bit for bit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.xla.compat import wrap_key_data
from jaxreplay._src.xla.dtypes import is_key


def plain(values: Array) -> Array:
    """`values` as float32, float64, or unsigned integers of up to 32 bits, maybe on new last axes.

    Wide floats stay floats, to keep their gradients. Narrow ones cannot: the CPU compiler would
    widen a whole bfloat16 array to write one row.
    """
    dtype = values.dtype
    if is_key(dtype):
        return jax.random.key_data(values)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return jnp.stack([values.real, values.imag], -1)
    if dtype in (np.float32, np.float64):
        return values
    if dtype == np.bool_:
        return values.astype(jnp.uint8)
    bits = lax.bitcast_convert_type(values, _unsigned(dtype))
    return bits.astype(jnp.uint8) if dtype.itemsize == 1 else bits


def from_plain(values: Array, dtype: DType) -> Array:
    if is_key(dtype):
        return wrap_key_data(values, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return lax.complex(values[..., 0], values[..., 1])
    if dtype == np.bool_:
        return values != 0
    if values.dtype == dtype:
        return values
    return lax.bitcast_convert_type(values.astype(_unsigned(dtype)), dtype)


def _unsigned(dtype: DType) -> DType:
    info: Any = jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo
    return jnp.dtype(f"uint{min(1 << (info(dtype).bits - 1).bit_length(), 32)}")


def to_words(units: Array) -> Array:
    """`[n, m]` unsigned integers as uint32 words. A word holds the units a stride apart."""
    each, bits = 4 // units.dtype.itemsize, 8 * units.dtype.itemsize
    units = jnp.pad(units, ((0, 0), (0, -units.shape[1] % each))).astype(jnp.uint32)
    word, *higher = jnp.split(units, each, 1)
    for i, part in enumerate(higher, 1):
        word |= part << (i * bits)
    return word


def from_words(words: Array, dtype: DType) -> Array:
    """The units, and after them the padding."""
    shifts = range(0, 32, 8 * dtype.itemsize)
    return jnp.concatenate([(words >> shift).astype(dtype) for shift in shifts], 1)
