"""Gamma is traced, yet has no setter. So a file's must never silently replace a target's."""

from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer


def check(saved: Any, wanted: Any, buffer: Buffer, pool: int) -> None:
    """Refuse a pool's `saved` gamma unless it is the one `wanted`, or that has no value."""
    if isinstance(wanted, jax.ShapeDtypeStruct | jax.core.Tracer | None):
        return
    if isinstance(saved, jax.core.Tracer) or (
        isinstance(wanted, jax.Array) and wanted.is_deleted()
    ):
        return
    axes = rows.Members.of(buffer).vmapped_axes
    parts: Any = [((), wanted)]
    if isinstance(wanted, jax.Array):  # Other processes may hold the rest.
        parts = [(x.index[: len(axes)], x.data) for x in wanted.addressable_shards]
    for index, part in parts:
        # All shards have the same gamma, and their numbers may differ.
        old, new = (
            np.asarray(x, np.float32).reshape(*np.shape(x)[: len(axes)], -1)[..., 0]
            for x in (np.asarray(saved)[index], part)
        )
        if (old != new).any():
            names = rows.pool_names(buffer)
            raise ValueError(
                f"gamma{f' of pool {names[pool]!r}' if names else ''} is {old!s} in the "
                f"checkpoint but {new!s} in the buffer that restores it. To go on as before, "
                f"make that buffer with the saved gamma. To change gamma, restore with the saved "
                f"one, and call jaxreplay.transfer(restored, new_buffer)."
            )
