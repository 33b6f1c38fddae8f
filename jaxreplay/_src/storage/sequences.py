"""Steps in, contiguous windows out."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.config import SequenceConfig
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.cursors import Cursors
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.lanes import Lanes, NewRows, View, dummies
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.indexing import iota, only
from jaxreplay._src.xla.selects import interleaved


class Windows(View):
    """A slot yields the `length` rows that start there."""

    @classmethod
    def empty(cls, config: SequenceConfig) -> Lanes:
        episodes = Episodes.empty(
            config.capacity,
            config.num_envs,
            max(config.length - 1, 1),
            period=config.period if config.reach.cut else 1,
            depth=config.tracks_episodes,
            marks=False,
        )
        return Lanes.empty(cls(config), episodes)

    def _ends(self, steps: PyTree, shape: Shape) -> Array:
        leaves, ends = jax.tree.leaves(steps), jnp.zeros(shape, bool)
        for i in self.config.end_leaves or ():
            ends |= leaves[i].astype(bool)
        return ends

    def rows(self, steps: PyTree, kept: Kept, cursors: Cursors) -> tuple[Cursors, NewRows]:
        ends = self._ends(steps, kept.flags.shape)
        if self.config.autoreset == "next_step":
            cursors, is_dummy = dummies(ends, kept, cursors)
            kept = Kept.of(kept.flags & ~is_dummy, ends.shape)
        return cursors, NewRows(steps, kept, ends)

    def as_added(self, lanes: Lanes, data: PyTree, held: Array) -> tuple[PyTree, Array]:
        if self.config.autoreset != "next_step":
            return data, held
        # Each step is followed by a dummy of zeros, which the mask keeps only after an end.
        awaited = (iota(len(held))[:, None] == lanes.ring.held[None] - 1) & lanes.resetting[None]
        fillers = jax.tree.map(jnp.zeros_like, data), held & self._ends(data, held.shape) & ~awaited
        return jax.tree.map(interleaved, (data, held), fillers)

    def usable(self, lanes: Lanes, env: Array, at: Array) -> Array | bool:
        usable: Array | bool = True
        if self.reach.cut:
            usable = lanes.depth(env, at) % self.config.period == 0
        if self.config.within_episode:
            usable &= lanes.same_episode(env, at, self.config.length - 1)
        return usable

    def read(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, options: ReadOptions
    ) -> tuple[PyTree, Any]:
        env, at, steps = env[:, None], at[:, None], iota(self.config.length)[None]
        shown, in_episode = valid[:, None], None
        if self.config.end_leaves is not None:
            in_episode = shown & lanes.same_episode(env, at, steps)
            shown = in_episode if self.reach.cut else shown
        return table.read(only(shown, lanes.row(env, at + steps))), in_episode

    def episode_starts(self, lanes: Lanes, env: Array, at: Array) -> Array:
        env, at, steps = env[:, None], at[:, None], iota(self.config.length)[None]
        starts = lanes.depth(env, at + steps) == 0
        return starts & (steps == 0) if self.reach.cut else starts
