"""Steps in, contiguous windows out."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.inputs.signature import SequenceSignature
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.lanes import Lanes, NewRows, View
from jaxreplay._src.storage.layout import Reach, ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.arrays import iota, only


class Windows(View):
    """A slot yields the `length` rows that start there."""

    signature: SequenceSignature = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, signature: SequenceSignature) -> tuple[Table, Lanes]:
        rows, envs, view = signature.capacity, signature.num_envs, cls(None, signature)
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
        own = self.signature
        reach = Reach(future=own.length - 1, span=own.length, priority_from=own.priority_from)
        if own.align == "episode":
            return reach._replace(cut=True, gaps=True)
        return reach._replace(stride=own.period, gaps=own.within_episode)

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, NewRows]:
        leaves, ends = jax.tree.leaves(steps), jnp.zeros_like(kept.flags)
        for i in self.signature.end_leaves or ():
            ends |= leaves[i].astype(bool)
        return self, NewRows(steps, kept, ends)

    def usable(self, lanes: Lanes, env: Array, at: Array) -> Array | bool:
        usable: Array | bool = True
        if self.reach.cut:
            usable = lanes.depth(env, at) % self.signature.period == 0
        if self.signature.within_episode:
            usable &= lanes.same_episode(env, at, self.signature.length - 1)
        return usable

    def read(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, options: ReadOptions
    ) -> tuple[PyTree, Any]:
        env, at, steps = env[:, None], at[:, None], iota(self.signature.length)[None]
        shown, in_episode = valid[:, None], None
        if self.signature.end_leaves is not None:
            in_episode = shown & lanes.same_episode(env, at, steps)
            shown = in_episode if self.reach.cut else shown
        return table.read(only(shown, lanes.row(env, at + steps))), in_episode

    def episode_starts(self, lanes: Lanes, env: Array, at: Array) -> Array:
        env, at, steps = env[:, None], at[:, None], iota(self.signature.length)[None]
        starts = lanes.depth(env, at + steps) == 0
        return starts & (steps == 0) if self.reach.cut else starts
