"""Steps in, contiguous windows out."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.inputs.signature import SequenceSignature
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.storage.layout import Ask
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.view import Reach, Rows, View
from jaxreplay._src.xla.arrays import iota, zero_unless


class Windows(View):
    """A slot yields the `length` rows that start there."""

    signature: SequenceSignature = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, signature: SequenceSignature) -> tuple[Table, Lanes]:
        rows, envs, view = signature.capacity, signature.num_envs, cls(signature)
        episodes = Episodes.empty(
            rows,
            envs,
            max(signature.length - 1, 1),
            period=signature.period if view.reach.cut else 1,
            depth=signature.end_leaves is not None,
            marks=False,
        )
        return Table.zeros(signature.spec, rows), Lanes.empty(view, episodes, rows // envs)

    @property
    def reach(self) -> Reach:
        length, period = self.signature.length, self.signature.period
        if self.signature.align == "episode":
            return Reach(0, length - 1, cut=True, span=length, stride=1, gaps=True)
        gaps = self.signature.within_episode
        return Reach(0, length - 1, cut=False, span=length, stride=period, gaps=gaps)

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, Rows]:
        leaves, ends = jax.tree.leaves(steps), jnp.zeros_like(kept.flags)
        for i in self.signature.end_leaves or ():
            ends |= leaves[i].astype(bool)
        return self, Rows(steps, kept, ends)

    def usable(self, lanes: Lanes, env: Array, at: Array) -> Array | bool:
        usable: Array | bool = True
        if self.reach.cut:
            usable = lanes.depth(env, at) % self.signature.period == 0
        if self.signature.within_episode:
            usable &= lanes.same_episode(env, at, self.signature.length - 1)
        return usable

    def read(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, ask: Ask
    ) -> tuple[PyTree, Any]:
        env, at, steps = env[:, None], at[:, None], iota(self.signature.length)[None]
        data = table.read(lanes.row(env, at + steps))
        if self.signature.end_leaves is None:
            return zero_unless(valid, data), None
        in_episode = valid[:, None] & lanes.same_episode(env, at, steps)
        return zero_unless(in_episode if self.reach.cut else valid, data), in_episode

    def episode_starts(self, lanes: Lanes, env: Array, at: Array) -> Array:
        env, at, steps = env[:, None], at[:, None], iota(self.signature.length)[None]
        starts = lanes.depth(env, at + steps) == 0
        return starts & (steps == 0) if self.reach.cut else starts
