"""Takes whole episodes out of a buffer, a memory or a checkpoint."""

import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.data.scanning import Scanner, Span
from jaxreplay._src.inputs import arguments
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.progress import progress
from jaxreplay._src.records import PyTree
from jaxreplay._src.state import TERMINAL
from jaxreplay._src.xla.dtypes import from_key_bits


def episodes(
    source: Buffer | ReplayMemory | str | os.PathLike[str],
    *,
    pool: str | None = None,
    whole_only: bool = False,
) -> Iterator[Any]:
    """The stored episodes, environment by environment and oldest first, about one at a time.

    For transitions, each is a dict of NumPy arrays under Minari's names: `observations`, which are
    single frames and have one more row, `actions`, `rewards`, `terminations` and `truncations`, and
    `discounts` and `extras` if they are stored. `from_dataset(..., layout="episodes")` reads it
    back. Where no observation was kept after a termination, the last one is repeated. A last step
    without a next observation is only the final observation, and a running episode is truncated.
    Under `frame_stack`, an episode that has lost its start is skipped.

    For sequences, which need `episode_end`, each is your own pytree with a leading axis of steps.

    Args:
        source: A buffer, a `ReplayMemory` under any store, or a checkpoint's path. A memory may
            take more steps meanwhile.
        pool: In a mixture, the pool to read.
        whole_only: Skip the episodes that are running, or may have lost their start. One that a
            reset, a pause or `end_episodes` cut short counts as whole, and is truncated.

    Example:
        >>> template = jaxreplay.Step(obs=0, action=0, reward=0.0, terminated=False, truncated=None)
        >>> buffer = jaxreplay.transition_buffer(template, 8, num_envs=1, autoreset="next_step")
        >>> for obs, done in (5, False), (6, True), (7, False):
        ...     buffer = buffer.add(jaxreplay.Step([obs], [0], [1.0], [done], None))
        >>> (episode,) = jaxreplay.episodes(buffer)
        >>> episode["observations"].tolist(), episode["terminations"].tolist()
        ([5, 6, 7], [False, True])
    """
    whole_only = arguments.choice(whole_only, "whole_only", (False, True))
    return _episodes(Scanner(source, pool), whole_only)


def _episodes(scanner: Scanner, whole_only: bool) -> Iterator[Any]:
    config, leaves = scanner.config, scanner.config.stored.leaves
    wanted, dtypes = tuple(range(len(leaves))), [x.dtype for x in leaves]
    places = config.stored.unflatten(wanted)  # a row, with each leaf's position in its place

    def taken(places: PyTree, span: Span, rows: np.ndarray) -> PyTree:
        return jax.tree.map(lambda i: from_key_bits(span.leaves[i][rows], dtypes[i]), places)

    if config.storage == "transitions":
        places = _without_lists(places)
    for span in progress(scanner.spans(wanted), "Reading", 1, "episodes"):
        if whole_only and not (span.has_start and span.has_end):
            continue
        rows = np.arange(len(span.kind))
        if config.storage == "sequences":
            yield taken(places, span, rows)
            continue
        if span.has_end and span.kind[-1] == TERMINAL:
            rows = np.append(rows, rows[-1])
        if len(rows) == 1 or (config.reach.past and not span.has_start):
            continue
        steps, terminations = rows[:-1], span.kind[rows[:-1]] == TERMINAL
        episode = {
            "observations": taken(places.obs, span, rows),
            "actions": taken(places.action, span, steps),
            "rewards": taken(places.reward, span, steps),
            "terminations": terminations,
            "truncations": (steps == steps[-1]) & ~terminations,
        }
        optional = {"discounts": places.discount, "extras": places.extras}
        yield episode | {k: taken(x, span, steps) for k, x in optional.items() if x is not None}


def _without_lists(tree: PyTree) -> PyTree:
    """Lists become tuples, since a data set takes a list for a column of steps."""
    return jax.tree.map(
        lambda x: tuple(map(_without_lists, x)) if isinstance(x, list) else x,
        tree,
        is_leaf=lambda x: isinstance(x, list),
    )
