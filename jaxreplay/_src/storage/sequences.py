"""Steps in, contiguous windows out."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.inputs.signature import SequenceSignature
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.lanes import Lanes, NewRows, View
from jaxreplay._src.storage.layout import Reach, ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.arrays import interleaved, iota, only


class Windows(View):
    """A slot yields the `length` rows that start there."""

    signature: SequenceSignature = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, signature: SequenceSignature) -> tuple[Table, Lanes]:
        rows, envs = signature.capacity, signature.num_envs
        view = cls(jnp.zeros(envs, bool) if signature.autoreset else None, signature)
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

    def _ends(self, steps: PyTree, shape: Shape) -> Array:
        leaves, ends = jax.tree.leaves(steps), jnp.zeros(shape, bool)
        for i in self.signature.end_leaves or ():
            ends |= leaves[i].astype(bool)
        return ends

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, NewRows]:
        new, ends = self, self._ends(steps, kept.flags.shape)
        if self.resetting is not None:
            new, is_dummy = self.dummies(ends, kept)
            kept = Kept.of(kept.flags & ~is_dummy, ends.shape)
        return new, NewRows(steps, kept, ends)

    def ending(self, where: Array, kept: Kept, final_obs: PyTree) -> tuple[Self, None]:
        return self if self.resetting is None else self.replace(
            resetting=self.resetting & ~where
        ), None

    def as_added(self, lanes: Lanes, data: PyTree, held: Array) -> tuple[PyTree, Array]:
        if self.resetting is None:
            return data, held
        # Each step is followed by a dummy of zeros, which the mask keeps only after an end.
        awaited = (iota(len(held))[:, None] == lanes.ring.held[None] - 1) & self.resetting[None]
        dummies = jax.tree.map(jnp.zeros_like, data), held & self._ends(data, held.shape) & ~awaited
        return jax.tree.map(interleaved, (data, held), dummies)

    def export(self) -> dict[str, Array]:
        return {} if self.resetting is None else {"resetting": self.resetting}

    def restore(self, state: dict[str, Array]) -> Self:
        return self if self.resetting is None else self.replace(resetting=state["resetting"])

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
