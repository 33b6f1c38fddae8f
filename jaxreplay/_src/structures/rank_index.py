"""Exact ranks under insertion and removal, without sorting the buffer.

Entries lie in a sorted *base*, which never changes between merges, and in a short *log* of later
insertions, whose sorted order is kept beside it. Removal only marks an entry dead. An entry's rank
is the number of live entries before it in the base plus the number in the log. When the log is
full, one linear pass merges it into the base.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.bitmap import Bitmap, interleave
from jaxreplay._src.structures.search import search
from jaxreplay._src.structures.sorting import at_least, in_order
from jaxreplay._src.xla.compat import vary, varying_axes
from jaxreplay._src.xla.fusion import (
    by_platform,
    computed_once,
    in_memory,
    once_if,
)
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take, take_elements
from jaxreplay._src.xla.ordering import after
from jaxreplay._src.xla.selects import zero_unless
from jaxreplay._src.xla.sums import ceil_div, count

# An entry is three words of key, ranked in descending order, and then its slot.
KEY_WORDS = 3
_LONGEST_LOG = 2**15


def _log_size(num_slots: int) -> int:
    """The log's length, which balances a pass over it at each change against the merges' cost."""
    return min(32 * math.isqrt(num_slots), num_slots, _LONGEST_LOG)


def _sorted(entries: Array) -> Array:
    """In descending order of their keys."""
    return take(entries, in_order(tuple(~entries[:, i] for i in range(KEY_WORDS)), len(entries)))


class RankIndex(struct.PyTreeNode):
    """Slots in descending order of their keys, which are distinct."""

    entries: Array  # uint32[slots + log, 4]: the base, then the log in order of arrival
    entry_of: Array  # int32[slots]: meaningful for a slot that is present
    base_alive: Bitmap  # [slots]
    log_alive: Array  # bool[log], in order of arrival
    log_gap: Array  # int32[log], in order of arrival: how many base entries outrank it
    log_order: Array  # int32[log]: arrival numbers, sorted
    log_used: Array  # int32[]: how many of the log's entries are in use

    @classmethod
    def empty(cls, num_slots: int) -> Self:
        log = _log_size(num_slots)
        return cls(
            entries=jnp.zeros((num_slots + log, KEY_WORDS + 1), jnp.uint32),
            entry_of=jnp.zeros(num_slots, jnp.int32),
            base_alive=Bitmap.first(jnp.int32(0), num_slots),
            log_alive=jnp.zeros(log, bool),
            log_gap=jnp.zeros(log, jnp.int32),
            log_order=jnp.zeros(log, jnp.int32),
            log_used=jnp.zeros((), jnp.int32),
        )

    @classmethod
    def of(cls, keys: Array, present: Array) -> Self:
        """The index of the slots that are `present`, by one full sort."""
        entries = zero_unless(present, _entries(iota(present.size), keys))
        return cls.empty(present.size)._with_base(_sorted(entries), count(present))

    def _with_base(self, base: Array, size: Array) -> Self:
        """With an empty log. `base` holds `size` live entries, and zeros after them."""
        position = iota(len(base))
        slots = only(position < size, base[:, KEY_WORDS].astype(jnp.int32))
        return self.replace(
            entries=jnp.pad(base, ((0, self.log_alive.size), (0, 0))),
            entry_of=put(self.entry_of, slots, position),
            base_alive=Bitmap.first(size, len(base)),
            log_used=jnp.zeros_like(self.log_used),
        )

    @property
    def num_slots(self) -> int:
        return self.entry_of.size

    def _word(self, entry: Array, word: int) -> Array:
        """One word of each entry. XLA fuses this with its consumer, but not a gather of rows."""
        if entry.size == 1:  # `take` keeps a single read from causing a copy
            return take(self.entries, entry)[..., word]
        starts = jnp.stack([entry, jnp.full_like(entry, word)], -1)
        return by_platform(
            tpu=lambda: take(self.entries, entry)[..., word],
            default=lambda: take_elements(self.entries, starts),
        )

    def keys(self, slots: Array) -> Array:
        return computed_once(take(self.entries, take(self.entry_of, slots))[:, :KEY_WORDS])

    def _mark_dead(self, entry: Array) -> Self:
        in_base = entry < self.num_slots
        return self.replace(
            base_alive=self.base_alive.remove(only(in_base, entry)),
            log_alive=put(self.log_alive, only(~in_base, entry - self.num_slots), False),
        )

    def remove(self, slots: Array) -> Self:
        """Remove `slots`, each distinct and present, or NOWHERE."""
        return self._mark_dead(computed_once(only(slots != NOWHERE, take(self.entry_of, slots))))

    def clear(self, where: Array) -> Self:
        base_alive, log_alive = once_if(
            where,
            lambda alive: (alive[0].emptied(), jnp.zeros_like(alive[1])),
            (self.base_alive, self.log_alive),
        )
        return self.replace(base_alive=base_alive, log_alive=log_alive)

    def insert(self, slots: Array, keys: Array, present: bool) -> Self:
        """Give `slots` these keys; of several for one slot, the largest.

        The slots are all `present` already, or all absent. NOWHERE is skipped.
        """
        entries, log = _sorted(_entries(slots, keys)), self.log_alive.size
        if slots.size <= log:
            return self._insert(entries, present) if slots.size else self
        # The smallest keys are written first, so that a slot's largest is the one that stays.
        chunks = ceil_div(slots.size, log)
        entries = jnp.pad(entries, ((0, chunks * log - slots.size), (0, 0)))
        padding = iota(chunks * log) >= slots.size
        entries = entries.at[:, KEY_WORDS].max(padding.astype(jnp.uint32) * NOWHERE)
        return lax.scan(
            lambda index, chunk: (index._insert(chunk, present), None),
            vary(self, varying_axes((self, entries))),
            entries.reshape(chunks, log, -1),
            reverse=True,
        )[0]

    def _insert(self, entries: Array, present: bool) -> Self:
        # The log advances by a fixed amount, skipped entries included. So buffers under one vmap
        # all merge at the same step, rather than one of them at nearly every step.
        n = len(entries)
        full = after(self.log_used, entries) + n > self.log_alive.size
        index = once_if(full, type(self)._merged, self)

        slots = entries[:, KEY_WORDS].astype(jnp.int32)
        old = computed_once(take(index.entry_of, slots))
        used = index.log_used
        new = index.num_slots + used + iota(n)
        if present:
            slots = after(slots, old)
            entry_of = put(put(index.entry_of, slots, NOWHERE), slots, new, lax.scatter_min)
            alive = (slots != NOWHERE) & (take(entry_of, slots) == new)
            index = index._mark_dead(only(alive, old))
        else:
            entry_of, alive = put(index.entry_of, slots, new), slots != NOWHERE

        index = index.replace(entry_of=entry_of, entries=put(index.entries, new, entries))
        gap, place = index._outranking(entries[:, :KEY_WORDS])
        return index.replace(
            log_alive=put(index.log_alive, used + iota(n), alive),
            log_gap=put(index.log_gap, used + iota(n), gap),
            log_order=interleave(index.log_order, place + iota(n), used + iota(n)),
            log_used=used + n,
        )

    def _outranking(self, keys: Array) -> tuple[Array, Array]:
        """How many entries, dead or alive, outrank `keys`: in the base, and in the log."""
        # Both searches share one loop, whose turns cost more than the work in them.
        in_log = iota(2 * len(keys))[:, None] >= len(keys)
        words = jnp.concatenate([keys, keys]).T[..., None]

        def outranks(place: Array) -> Array:
            entry = jnp.where(in_log, self.num_slots + take(self.log_order, place), place)
            theirs = tuple(self._word(entry, word) for word in range(KEY_WORDS))
            return ~at_least(tuple(words), theirs)

        sizes = jnp.where(in_log[:, 0], self.log_used, self.num_slots)
        gap, place = search(outranks, sizes, self.num_slots).reshape(2, -1)
        return gap, place

    def _live_log(self) -> Bitmap:
        """Which places of the sorted log are alive."""
        used = iota(self.log_alive.size) < self.log_used
        return Bitmap.of(take(self.log_alive, self.log_order) & used)

    def _log_rank(self, live_log: Bitmap, place: Array) -> Array:
        """How many live entries come before `place` of the sorted log."""
        gap = take(self.log_gap, take(self.log_order, place))
        return live_log.rank(place) + self.base_alive.rank(gap)

    def rank(self, slots: Array) -> Array:
        """How many slots outrank each of `slots`."""
        gap, place = self._outranking(self.keys(slots))
        return self.base_alive.rank(gap) + self._live_log().rank(place)

    def select(self, ranks: Array) -> Array:
        """The slots that exactly `ranks` others outrank."""
        live_log = self._live_log()
        passed = search(
            lambda place: self._log_rank(live_log, place) <= ranks[:, None],
            jnp.broadcast_to(self.log_used, ranks.shape),
            self.log_alive.size,
        )
        last = jnp.maximum(passed - 1, 0)
        entry = jnp.where(
            live_log.has(last) & (self._log_rank(live_log, last) == ranks),
            self.num_slots + take(self.log_order, last),
            self.base_alive.select(ranks - live_log.rank(passed)),
        )
        return computed_once(self._word(entry, KEY_WORDS).astype(jnp.int32))

    @jax.named_scope("rank_merge")  # lets profiles and tests tell it from the steady step
    def _merged(self) -> Self:
        n, live_log, places = self.num_slots, self._live_log(), iota(self.log_alive.size)
        alive, rank = self.base_alive.scan(n)
        source = interleave(
            put(jnp.zeros(n, jnp.int32), only(alive, rank), iota(n)),
            only(live_log.has(places), self._log_rank(live_log, places)),
            n + self.log_order,
        )
        size = self.base_alive.rank(jnp.int32(n)) + live_log.rank(jnp.int32(places.size))
        base = in_memory(take(self.entries, source))  # fused into its write, it would cost a copy
        merged = self._with_base(zero_unless(iota(n) < size, base), size)

        def by_gather() -> Array:  # a CPU overlaps scattered reads better than scattered writes
            moves = jnp.zeros(len(self.entries), jnp.int32)
            return take(put(moves, only(iota(n) < size, source), iota(n)), self.entry_of)

        return merged.replace(entry_of=by_platform(cpu=by_gather, default=lambda: merged.entry_of))


def _entries(slots: Array, keys: Array) -> Array:
    return jnp.concatenate([keys, slots.astype(jnp.uint32)[:, None]], 1)
