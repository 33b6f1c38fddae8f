"""Items that leave by another rule than their age: at random, or by their priority."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.extend.random import threefry_2x32

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes
from jaxreplay._src.storage.layout import Layout, Placement
from jaxreplay._src.storage.ring import Kept, Ring
from jaxreplay._src.structures import wide
from jaxreplay._src.structures.min_tree import Keys, MinTree
from jaxreplay._src.xla.arrays import iota, last_of_each, only, put, take
from jaxreplay._src.xla.fusion import once_if
from jaxreplay._src.xla.ordering import after


class Eviction(struct.PyTreeNode):
    """Chooses the slots of new items. Empty slots go first, from slot 0 on."""

    def choose(self, ring: Ring, kept: Kept, birth: Array, offered: Any) -> tuple[Self, Array]:
        """A distinct slot for each input that stays, as if they came one by one, or NOWHERE."""
        raise NotImplementedError

    def reprioritized(self, slots: Array, priorities: Array) -> Self:
        return self

    def clear(self, where: Array) -> Self:
        raise NotImplementedError

    def export(self) -> dict[str, Array]:
        raise NotImplementedError

    def restore(self, state: dict[str, Array]) -> Self:
        raise NotImplementedError


class Reservoir(Eviction):
    """The t-th item draws a number below t, and takes that slot if there is one (Vitter's R)."""

    seed: Array  # uint32[2]
    offers: Array  # wide: how many items came since the last clear

    @classmethod
    def empty(cls, key: Array) -> Self:
        return cls(jax.random.bits(key, (2,), jnp.uint32), jnp.zeros(2, jnp.uint32))

    def choose(self, ring: Ring, kept: Kept, birth: Array, offered: Any) -> tuple[Self, Array]:
        # An item's bits depend on its birth alone, so how adds are grouped changes nothing.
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


class LowestPriority(Eviction):
    """A slot's key is its claim to stay, and then its birth. An empty slot's claim is 0."""

    tree: MinTree
    capacity: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, capacity: int) -> Self:
        return cls(MinTree.blank(capacity), capacity)

    def choose(self, ring: Ring, kept: Kept, birth: Array, offered: Any) -> tuple[Self, Array]:
        claim, n = jnp.where(kept.flags, _claim(offered.priorities), 0), kept.flags.size
        # The strongest input challenges the weakest slot, the second the second, and so on.
        weakest = self.tree.least(min(n, self.capacity))
        strongest = jnp.flip(lax.sort((claim, iota(n)), num_keys=2)[1])[: weakest.size]
        wins = take(claim, strongest) >= jnp.maximum(self.tree.keys(weakest)[0], 1)
        stays = Kept.of(put(jnp.zeros(n, bool), strongest, wins), (n,))
        slots = after(only(stays.flags, take(weakest, stays.before)), ring.head)
        return self.replace(tree=self.tree.set(slots, (claim, *birth.T))), slots

    def reprioritized(self, slots: Array, priorities: Array) -> Self:
        keys = _claim(priorities), *self.tree.keys(slots)[1:]
        return self.replace(tree=self.tree.set(slots, keys))

    def clear(self, where: Array) -> Self:
        return once_if(where, lambda _: self.empty(self.capacity), self)

    def export(self) -> dict[str, Array]:
        claim = self.tree.levels[0][0][: self.capacity]
        return {"priority": lax.bitcast_convert_type(jnp.maximum(claim, 1) - 1, jnp.float32)}

    def restore(self, state: dict[str, Array]) -> Self:
        held: Keys = _claim(state["priority"]), *state["birth"].T
        empty = (x[: self.capacity] for x in self.empty(self.capacity).tree.levels[0])
        is_open = iota(self.capacity) < state["held"]
        keys = tuple(jnp.where(is_open, a, b) for a, b in zip(held, empty, strict=True))
        return self.replace(tree=MinTree.of(keys))


def _claim(priorities: Array) -> Array:
    """Nonnegative floats are ordered as their bits are."""
    return lax.bitcast_convert_type(priorities, jnp.uint32) + 1


class Survivors(Layout):
    """A slot is a row. The ring only fills, once, so the open slots start at 0."""

    eviction: Eviction
    birth: Array  # wide[slots]: how many items came before each
    births: Array  # wide: how many came in all. `clear` leaves it, so that old indices stay stale.

    @classmethod
    def empty(cls, eviction: Eviction, capacity: int) -> Self:
        birth, births = (jnp.zeros(shape, jnp.uint32) for shape in ((capacity, 2), 2))
        return cls(Ring.empty(capacity), eviction, birth, births)

    def place(self, items: PyTree, shape: Shape, mask: Array | None, offered: Any) -> Placement:
        kept = Kept.flat(mask, shape)
        birth = wide.plus(self.births, kept.before)
        eviction, slots = self.eviction.choose(self.ring, kept, birth, offered)
        new = self.replace(
            ring=self.ring.advance(jnp.minimum(kept.total, self.ring.length - self.size)),
            eviction=eviction,
            birth=put(self.birth, slots, birth),
            births=wide.plus(self.births, kept.total),
        )
        return Placement(new, Changes(only(slots < self.size, slots), slots, True), slots, items)

    def reprioritized(self, slots: Array, priorities: Any) -> Self:
        read = priorities(slots)
        if (eviction := self.eviction.reprioritized(slots, read)) is self.eviction:
            return self
        # Every later write waits for the head.
        ring = self.ring.replace(head=after(self.ring.head, read))
        return self.replace(ring=ring, eviction=eviction)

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
