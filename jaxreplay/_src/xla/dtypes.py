"""Keys and narrow floats, which most operations cannot treat as other arrays."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.xla.compat import wrap_key_data


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)


def key_bits(x: Any) -> Any:
    """Keys as their bits, and any other array as it is."""
    return jax.random.key_data(x) if is_key(x.dtype) else x


def from_key_bits(bits: Any, dtype: Any) -> Any:
    return wrap_key_data(bits, dtype) if is_key(dtype) else bits


def is_narrow_float(dtype: Any) -> bool:
    return not is_key(dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
