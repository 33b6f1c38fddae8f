"""flashbax's mixer, which joins the samples of several bundles."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.flashbax.records import Mixer, TrajectoryBuffer
from jaxreplay._src.inputs import arguments


def make_mixer(
    buffers: Sequence[TrajectoryBuffer], sample_batch_size: int, proportions: Sequence[Any]
) -> Mixer:
    """Functions that sample from several buffers at once, given a sequence of their states.

    A sample has a block of rows from each buffer, in order. Its indices and probabilities are those
    of the row's own buffer.

    Args:
        buffers: Bundles whose samples have the same structure.
        sample_batch_size: The rows in a sample.
        proportions: A weight for each buffer. Blocks are rounded down; the first takes the rest.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_item_buffer(8, 1, 4)
        >>> states = [buffer.add(buffer.init(0), item) for item in (1, 2)]
        >>> mixer = fbx.make_mixer([buffer, buffer], 4, [3, 1])
        >>> mixer.sample(states, jax.random.key(0)).experience.tolist()
        [1, 1, 1, 2]
    """
    buffers = tuple(buffers)
    kinds = {type(buffer) for buffer in buffers}
    if len(kinds) != 1 or not isinstance(buffers[0], TrajectoryBuffer):
        raise TypeError(
            f"buffers must be all uniform or all prioritised bundles of jaxreplay.flashbax, got "
            f"{sorted(f'{x.__module__}.{x.__name__}' for x in kinds)}. jaxreplay.mixture takes "
            f"pools with different samplers."
        )
    blocks = _blocks(proportions, len(buffers), sample_batch_size)

    def paired(states: Sequence[Any]) -> list[tuple[TrajectoryBuffer, Any]]:
        if not isinstance(states, Sequence) or len(states) != len(buffers):
            raise ValueError(f"states must be a list of {len(buffers)}, one for each buffer.")
        return list(zip(buffers, states, strict=True))

    def sample(states: Sequence[Any], key: Array) -> Any:
        key = arguments.random_key(key)
        parts: list[Any] = []
        for (buffer, state), missing in zip(paired(states), blocks, strict=True):
            # Any slice of a sample is unbiased. A block may need more than one sample.
            while missing > 0:
                part = buffer.sample(state, jax.random.fold_in(key, len(parts)))
                parts.append(jax.tree.map(lambda x, n=missing: x[:n], part))
                missing -= len(jax.tree.leaves(part)[0])
        _check_alike(parts)
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)

    def can_sample(states: Sequence[Any]) -> Array:
        return jnp.stack([buffer.can_sample(state) for buffer, state in paired(states)]).all()

    return Mixer(sample, can_sample)


def _blocks(proportions: Sequence[Any], count: int, batch_size: Any) -> list[int]:
    """The rows that each of `count` buffers gives."""
    size = arguments.integer(batch_size, "sample_batch_size", high=arguments.MAX_BATCH_SIZE)
    total = sum(proportions)
    if len(proportions) != count or min(proportions) < 0 or not 0 < total < math.inf:
        raise ValueError(
            f"proportions must be {count} finite numbers, one for each buffer, none negative and "
            f"not all 0, got {proportions}."
        )
    others = [int(weight / total * size) for weight in proportions[1:]]
    return [size - sum(others), *others]


def _check_alike(parts: list[Any]) -> None:
    first, *others = (jax.tree.map(lambda x: str(list(x.shape[1:])), part) for part in parts)
    for other in others:
        if other != first:
            raise ValueError(
                f"the buffers' rows cannot be joined: one gives {first}, and another {other}. "
                f"Give them the same constructor, template and sample_sequence_length."
            )
