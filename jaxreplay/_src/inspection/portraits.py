"""Gathers the numbers that `plot` draws. Of the stored data, only rewards are read."""

import functools
import math
import os
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints.reader import Checkpoint, reading
from jaxreplay._src.config import Config
from jaxreplay._src.data.scanning import Scanner
from jaxreplay._src.data.transfer import real_buffer
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.progress import progress


class EpisodeScores(NamedTuple):
    """An element for each whole episode."""

    ages: np.ndarray  # of its last row
    lengths: np.ndarray
    returns: np.ndarray | None  # None if no leaf is known to be the reward
    agents: int  # how many numbers a reward has; a return is the mean over them


class Portrait(NamedTuple):
    """Of one pool. The arrays have an element for each example that it holds."""

    name: str | None
    config: Config
    held: int  # rows
    age: np.ndarray
    probability: np.ndarray  # in a batch of the whole buffer
    priority: np.ndarray | None
    episodes: EpisodeScores | None = None


def portraits(source: Any, pool: str | None) -> list[Portrait]:
    """Of the named `pool`, or of all."""

    def with_episodes(found: list[Portrait]) -> list[Portrait]:
        return [
            x._replace(episodes=_scores(Scanner(source, x.name))) if x.config.tracks_episodes else x
            for x in found
        ]

    def of_checkpoint(saved: Checkpoint) -> list[Portrait]:
        like = saved.rebuilt(inert=True)
        _require_one(like, "jaxreplay.load(path)")
        return with_episodes(_of_examples(pool, saved.bookkeeping(like)))

    if isinstance(source, str | os.PathLike):
        return reading(source, of_checkpoint)
    _require_one(real_buffer(source, "source"), "buffers")
    if isinstance(source, ReplayMemory):
        return with_episodes(access.read(source, functools.partial(_of_examples, pool)))
    return with_episodes(_of_examples(pool, source))


def _require_one(buffer: Buffer, stack: str) -> None:
    if axes := state.Members.of(buffer).vmapped_axes:
        raise ValueError(
            f"this is a stack of buffers, with the axes {axes}. Plot one of them: "
            f"jaxreplay.plot(jax.tree.map(lambda x: x[{', '.join('0' * len(axes))}], {stack}))."
        )


def _of_examples(pool: str | None, buffer: Buffer) -> list[Portrait]:
    config, found = state.config_of(buffer), []
    for i in range(len(config.pools)) if pool is None else [config.position(pool)]:
        own, name = config.pools[i], config.names[i] if config.names else None
        age, probability, priority, held = jax.device_get(state.census(buffer, i))
        is_open = age >= 0
        found.append(
            Portrait(
                name,
                own,
                int(held.sum()),
                age[is_open],
                probability[is_open].astype(np.float64),
                priority[is_open].astype(np.float64) if own.has_priorities else None,
            )
        )
    return found


def _scores(scanner: Scanner) -> EpisodeScores:
    """A sequence's reward is its leaf "reward" or "rewards", if it has one."""
    leaves = scanner.config.stored.leaves
    rewards = tuple(i for i, x in enumerate(leaves) if x.within("reward") or x.within("rewards"))
    agents, scores = sum(math.prod(leaves[i].shape) for i in rewards), []
    for span in progress(scanner.spans(rewards), "Reading", 1, "episodes"):
        is_step = span.kind != state.OBS_ONLY
        if span.has_start and span.has_end and (length := np.count_nonzero(is_step)):
            total = sum(x[is_step].astype(np.float64).sum() for x in span.leaves)
            scores.append((span.age, length, total))
    ages, lengths, totals = np.array(scores).reshape(-1, 3).T
    return EpisodeScores(ages, lengths, totals / agents if agents else None, agents)
