"""Items that leave by another rule than their age: at random, or the lowest by some measure."""

from collections.abc import Collection
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from jax.extend.random import threefry_2x32

from jaxreplay._src.inputs.spec import Leaf, Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes
from jaxreplay._src.storage.layout import Layout, Placement
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures import wide
from jaxreplay._src.structures.min_tree import MinTree
from jaxreplay._src.structures.ring import Kept, Ring
from jaxreplay._src.structures.sorting import Keys, at_least, in_order
from jaxreplay._src.xla.indexing import iota, last_of_each, only, put, take


class Eviction(struct.PyTreeNode):
    """Chooses the slots of new items. Empty slots go first, from slot 0 on."""

    def choose(self, ring: Ring, kept: Kept, birth: Array, measure: Any) -> tuple[Self, Array]:
        """A distinct slot for each input that stays, as if they came one by one, or NOWHERE.

        `birth` is uint32[inputs, 2], and `measure` has the priority or the leaf of each input.
        """
        raise NotImplementedError

    def clear(self, where: Array) -> Self:
        raise NotImplementedError

    def export(self) -> dict[str, Array]:
        raise NotImplementedError

    def restore(self, state: dict[str, Array]) -> Self:
        raise NotImplementedError


class Reservoir(Eviction):
    """The t-th item draws a number below t, and takes that slot if there is one (Vitter's R)."""

    seed: Array  # uint32[2]
    offers: Array  # uint32[2], a 64-bit number: how many items came since the last clear

    @classmethod
    def empty(cls, key: Array) -> Self:
        return cls(jax.random.bits(key, (2,), jnp.uint32), jnp.zeros(2, jnp.uint32))

    def choose(self, ring: Ring, kept: Kept, birth: Array, measure: Any) -> tuple[Self, Array]:
        # An item's random number depends only on its birth, not on how the adds were grouped.
        bits = threefry_2x32(self.seed, birth.T.ravel()).reshape(2, -1).T
        high, low = wide.scaled(bits, wide.plus(self.offers, kept.before + 1)).T
        drawn = only((high == 0) & (low < ring.length), low.astype(jnp.int32))
        slots = jnp.where(kept.before < ring.length - ring.held, ring.head + kept.before, drawn)
        new = self.replace(offers=wide.plus(self.offers, kept.total))
        return new, last_of_each(only(kept.flags, slots))

    def clear(self, where: Array) -> Self:
        return self.replace(offers=jnp.where(where, 0, self.offers))

    def export(self) -> dict[str, Array]:
        return {"seed": self.seed, "offers": self.offers}

    def restore(self, state: dict[str, Array]) -> Self:
        return self.replace(seed=state["seed"], offers=state["offers"])


class Lowest(Eviction):
    """The item of the lowest measure leaves, and among equals the oldest.

    A slot's key in the tree is its *claim* to stay, which is its measure as words that sort the
    same way, and then its birth. The first word of an empty slot's claim is 0.
    """

    tree: MinTree
    capacity: int = struct.field(pytree_node=False)
    by: int | None = struct.field(pytree_node=False)  # the measure's leaf; None for the priority

    @classmethod
    def empty(cls, capacity: int, by: int | None = None, leaf: Leaf | None = None) -> Self:
        words = 1 if leaf is None else 2 + (leaf.dtype.itemsize > 4)
        return cls(MinTree.blank(capacity, words + 2), capacity, by)

    def _claim(self, measure: Array) -> Keys:
        if self.by is None:  # Nonnegative floats are ordered as their bits are.
            return (lax.bitcast_convert_type(measure, jnp.uint32) + 1,)
        is_nan = measure != measure
        return 2 - jnp.uint32(is_nan), *(jnp.where(is_nan, 0, x) for x in _sortable(measure))

    def choose(self, ring: Ring, kept: Kept, birth: Array, measure: Any) -> tuple[Self, Array]:
        claim, n = tuple(jnp.where(kept.flags, x, 0) for x in self._claim(measure)), kept.flags.size
        # Pair the highest input with the lowest slot, the next highest with the next lowest, and
        # so on. An input stays if it is at least as high as its slot.
        weakest = self.tree.least(min(n, self.capacity))
        strongest = jnp.flip(in_order(claim, n))
        strongest = strongest[: weakest.size]
        wins = at_least(tuple(take(x, strongest) for x in claim), self.tree.keys(weakest)[:-2])
        wins &= take(kept.flags, strongest)
        stays = Kept.of(put(jnp.zeros(n, bool), strongest, wins), (n,))
        slots = ring.in_turn(only(stays.flags, take(weakest, stays.before)))
        return self.replace(tree=self.tree.set(slots, (*claim, *birth.T))), slots

    def remeasured(self, slots: Array, measure: Array) -> Self:
        keys = *self._claim(measure), *self.tree.keys(slots)[-2:]
        return self.replace(tree=self.tree.set(slots, keys))

    def clear(self, where: Array) -> Self:
        return self.replace(tree=self.tree.clear(where, self.capacity))

    def export(self) -> dict[str, Array]:
        claim = [x[: self.capacity] for x in self.tree.levels[0][:-2]]
        if self.by is not None:
            return {"claim": jnp.stack(claim, 1)}
        return {"priority": lax.bitcast_convert_type(jnp.maximum(claim[0], 1) - 1, jnp.float32)}

    def restore(self, state: dict[str, Array]) -> Self:
        claim = self._claim(state["priority"]) if self.by is None else state["claim"].T
        held = *claim, *state["birth"].T
        empty = (x[: self.capacity] for x in MinTree.blank(self.capacity, len(held)).levels[0])
        is_open = iota(self.capacity) < state["held"]
        keys = tuple(jnp.where(is_open, a, b) for a, b in zip(held, empty, strict=True))
        return self.replace(tree=MinTree.of(keys))


def _sortable(numbers: Array) -> list[Array]:
    """Real numbers of any dtype as uint32 words, most significant first, that sort as they do."""
    bits = 64 if numbers.dtype.itemsize > 4 else 32
    word = np.dtype(f"uint{bits}")
    sign = word.type(1 << bits - 1)
    if jnp.issubdtype(numbers.dtype, jnp.floating):
        numbers = numbers.astype(f"float{bits}")
        raw = lax.bitcast_convert_type(numbers, word)
        ordered = jnp.where(numbers < 0, ~raw, raw | sign)  # which also makes -0.0 equal 0.0
    elif jnp.issubdtype(numbers.dtype, jnp.signedinteger):
        ordered = lax.bitcast_convert_type(numbers.astype(f"int{bits}"), word) ^ sign
    else:
        ordered = numbers.astype(word)
    return [(ordered >> shift).astype(jnp.uint32) for shift in range(bits - 32, -1, -32)]


class Survivors(Layout):
    """A slot is a row. The ring only fills, once, so the open slots start at 0."""

    ring: Ring
    eviction: Eviction
    birth: Array  # uint32[slots, 2], 64-bit numbers: how many items came before each
    births: Array  # uint32[2]: how many came in all. `clear` leaves it, so old indices stay stale.

    @classmethod
    def empty(cls, eviction: Eviction, capacity: int) -> Self:
        birth, births = (jnp.zeros(shape, jnp.uint32) for shape in ((capacity, 2), 2))
        return cls(Ring.empty(capacity), eviction, birth, births)

    def place(self, items: PyTree, shape: Shape, mask: Array | None, priorities: Any) -> Placement:
        kept = Kept.flat(mask, shape)
        birth = wide.plus(self.births, kept.before)
        by = self.eviction.by if isinstance(self.eviction, Lowest) else None
        measure = priorities if by is None else jnp.ravel(jax.tree.leaves(items)[by])
        eviction, slots = self.eviction.choose(self.ring, kept, birth, measure)
        new = self.replace(
            ring=self.ring.advance(jnp.minimum(kept.total, self.ring.length - self.size)),
            eviction=eviction,
            birth=put(self.birth, slots, birth),
            births=wide.plus(self.births, kept.total),
        )
        return Placement(new, Changes(only(slots < self.size, slots), slots), slots, items)

    def reprioritized(self, slots: Array, priorities: Any) -> Self:
        if isinstance(self.eviction, Lowest) and self.eviction.by is None:
            return self._remeasured(self.eviction, slots, priorities(slots))
        return self

    def rewritten(self, rows: Array, table: Table, paths: Collection[str]) -> Self:
        lowest = self.eviction
        if not isinstance(lowest, Lowest) or (by := lowest.by) is None:
            return self
        if table.spec.leaves[by].path not in paths:
            return self
        return self._remeasured(lowest, rows, jax.tree.leaves(table.read(rows))[by])

    def _remeasured(self, lowest: Lowest, slots: Array, measure: Array) -> Self:
        ring, measure = self.ring.after(measure)
        return self.replace(ring=ring, eviction=lowest.remeasured(slots, measure))

    def lap(self, slots: Array) -> Array:
        return take(self.birth, slots)[..., 1]

    def age(self, slots: Array) -> Array:
        births = jnp.broadcast_to(self.births, (*slots.shape, 2))
        return wide.distance(births, wide.plus(take(self.birth, slots), jnp.ones_like(slots)))

    def history(self) -> Array:
        slots = iota(self.num_slots)
        empty = slots >= self.size
        return only(~empty, lax.sort((empty, *self.birth.T, slots), num_keys=3)[-1])

    def clear(self, where: Array) -> Self:
        ring = self.ring.clear(where).replace(head=jnp.where(where, 0, self.ring.head))
        return self.replace(ring=ring, eviction=self.eviction.clear(where))

    def export(self) -> dict[str, Array]:
        own = {"birth": self.birth, "births": self.births}
        return self.ring.export() | own | self.eviction.export()

    def restore(self, state: dict[str, Array]) -> Self:
        parts = self.ring.restore(state), self.eviction.restore(state)
        return type(self)(*parts, state["birth"], state["births"])
