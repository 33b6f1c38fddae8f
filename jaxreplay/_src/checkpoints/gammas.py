"""Gamma may be traced, yet has no setter. So a file's must never silently replace a target's."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Shape


def check(target: Buffer, saved: Callable[[int], Any]) -> None:
    """Refuse a `target` whose gamma in some pool is known, and is not the `saved` one."""
    axes, names = state.Members.of(target).vmapped_axes, state.config_of(target).names
    for pool, wanted in enumerate(state.gammas(target)):
        if wanted is None:
            continue
        old, new = _known(saved(pool), axes), _known(wanted, axes)
        if ((old != new) & ~np.isnan(old + new)).any():
            raise ValueError(
                f"gamma{f' of pool {names[pool]!r}' if names else ''} is {old!s} in the "
                f"checkpoint but {new!s} in the buffer that restores it. To go on as before, "
                f"make that buffer with the saved gamma. To change gamma, call jaxreplay.transfer("
                f"path, new), or for a train state restore it so and call transfer(restored, new)."
            )


def _known(gamma: Any, vmapped_axes: Shape) -> np.ndarray:
    """Each member's gamma; NaN where it is abstract, traced, donated or in another process."""
    values = np.full(np.shape(gamma), np.nan, np.float32)
    if isinstance(gamma, np.ndarray | np.generic | float):
        values[...] = gamma
    elif not isinstance(gamma, jax.core.Tracer | jax.ShapeDtypeStruct) and not gamma.is_deleted():
        for part in gamma.addressable_shards:
            values[part.index] = part.data
    return np.fmax.reduce(values.reshape(*vmapped_axes, -1), -1)  # All shards have the same.
