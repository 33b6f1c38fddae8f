"""Steps in, contiguous windows out."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.inputs.signature import SequenceSignature
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.lanes import Lanes, Reach, Rows, View
from jaxreplay._src.storage.layout import Ask
from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import iota, zero_unless


class Windows(View):
    """A slot yields the `length` rows that start there."""

    signature: SequenceSignature = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, signature: SequenceSignature) -> tuple[Table, Lanes]:
        rows, envs, tracked = (
            signature.capacity,
            signature.num_envs,
            signature.end_leaves is not None,
        )
        episodes = Episodes.empty(rows, envs, signature.length - 1, depth=tracked, kind=False)
        return Table.zeros(signature.spec, rows), Lanes.empty(
            cls(signature), episodes, rows // envs
        )

    @property
    def reach(self) -> Reach:
        length = self.signature.length
        return Reach(0, length - 1, length - 1, length, self.signature.period)

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, Rows]:
        leaves, ends = jax.tree.leaves(steps), jnp.zeros_like(kept.flags)
        for i in self.signature.end_leaves or ():
            ends |= leaves[i].astype(bool)
        return self, Rows(steps, kept, ends)

    def usable(self, lanes: Lanes, env: Array, at: Array) -> Array | bool:
        last = self.signature.length - 1
        return not self.signature.within_episode or lanes.depth(env, at + last) >= last

    def read(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, ask: Ask
    ) -> tuple[PyTree, Any]:
        steps, in_episode = iota(self.signature.length)[None], None
        window = env[:, None], at[:, None] + steps
        if self.signature.end_leaves is not None:
            in_episode = lanes.depth(*window) >= steps
        return zero_unless(valid, (table.read(lanes.row(*window)), in_episode))
