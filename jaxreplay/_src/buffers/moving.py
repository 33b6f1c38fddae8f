"""Reads a core's rows with their bookkeeping, and appends such rows to another core.

`add` would work out episode ends from flags. Rows that move already know theirs, and their
priorities. Arrays have the axes `[time, lane]` or `[lane]`, and a core of items is one lane.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.prioritized import NOT_GIVEN, decode, encode
from jaxreplay._src.storage.eviction import Reservoir, Survivors
from jaxreplay._src.storage.lanes import Lanes, NewRows
from jaxreplay._src.structures import wide
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.arrays import NOWHERE, count, iota, only, saturating_add, take


class Cursors(NamedTuple):
    """Where each lane stands."""

    held: Any  # int32: how many rows it holds
    missing: Any  # int32: how many rows of its oldest episode are gone; 1 if that is unknown
    phase: Any  # int32: the oldest row's place between the starts of two windows
    resetting: Any  # bool: the next step is a dummy


class Totals(NamedTuple):
    """A core's counts. Each has an axis of shards."""

    added: Any  # int32
    seen: Any  # float32: the default priority
    offers: Any  # uint32[2], a 64-bit number: the items that a reservoir was offered


class Marks(NamedTuple):
    """The bookkeeping of each held row, from the oldest."""

    row: Any  # int32: its number in the table, or NOWHERE past the newest
    kind: Any  # uint8: ORDINARY, unless it is a transition's
    flagged: Any  # bool: one of the leaves that were asked about is true
    continues: Any  # bool: by the counts of depth, its episode has or will have a later row
    starts: Any  # bool: a drawable example starts there


class Priorities(NamedTuple):
    """What a sampler knows of some rows. Codes are those of `sampling/prioritized.py`."""

    own: Any  # uint32: the code of the drawable example that the row belongs to
    pending: Any  # uint32: the code that the row was added with
    states: PyTree  # that example's state under `Custom`, or None


# Reading


def totals(core: Core) -> Totals:
    part, eviction = core.selector.prioritized, _reservoir(core)
    offers = jnp.zeros(2, jnp.uint32) if eviction is None else eviction.offers
    return Totals(core.added[None], (part.seen if part else jnp.float32(0))[None], offers[None])


def cursors(core: Core) -> Cursors:
    layout, ring = core.layout, core.layout.ring
    held = ring.held.ravel()
    missing, resetting = 0 * held, held < 0
    if isinstance(layout, Lanes):
        if layout.episodes.depth is None:
            missing = (ring.written > held).astype(jnp.int32)
        else:
            missing = layout.depth(iota(held.size), ring.tail)
        missing = jnp.where(held > 0, missing, layout.episodes.elapsed)
        resetting = resetting if layout.view.resetting is None else layout.view.resetting
    return Cursors(held, missing, ring.tail.ravel() % layout.reach.stride, resetting)


def marks(core: Core, flags: tuple[int, ...]) -> Marks:
    """`flags` are the positions of the leaves that `flagged` is about."""
    layout = core.layout
    rows = layout.history().reshape(layout.ring.length, -1)
    kind = jnp.zeros(rows.shape, jnp.uint8)
    flagged = continues = jnp.zeros(rows.shape, bool)
    for i in flags:
        flagged |= jax.tree.leaves(core.table.read(rows))[i].astype(bool)
    if isinstance(layout, Lanes):
        episodes = layout.episodes
        if episodes.marks is not None:
            kind = episodes.marks.kind(rows).astype(jnp.uint8)
        if episodes.depth is not None:
            continues = take(episodes.depth, jnp.roll(rows, -1, 0)) > 0
        is_newest = iota(len(rows))[:, None] == layout.ring.held[None] - 1
        continues = jnp.where(is_newest, episodes.elapsed[None] > 0, continues)
    return Marks(rows, kind, flagged, continues, _slot_of(core, rows) != NOWHERE)


def data(core: Core, rows: Array) -> PyTree:
    return core.table.read(rows)


def priorities(core: Core, rows: Array, starts: Array) -> Priorities:
    """`starts` has, for each of the flat `rows`, the first row of the example it belongs to."""
    part, slots = core.selector.prioritized, _slot_of(core, starts)
    assert part is not None
    own = jnp.where(slots == NOWHERE, NOT_GIVEN, encode(part.priorities(slots)))
    pending = jnp.zeros_like(own) if part.pending is None else take(part.pending, rows)
    return Priorities(own, pending, part.states(slots))


def _slot_of(core: Core, rows: Array) -> Array:
    """The open slot that starts at each of `rows`, or NOWHERE."""
    stride = core.layout.reach.stride
    starts = (rows != NOWHERE) & (rows % stride == 0)
    return only(starts & core.layout.is_open(rows // stride), rows // stride)


def _reservoir(core: Core) -> Reservoir | None:
    eviction = core.layout.eviction if isinstance(core.layout, Survivors) else None
    return eviction if isinstance(eviction, Reservoir) else None


# Writing, in this order


def begin(core: Core, source: Cursors, seen: Array) -> Core:
    """End the core's own episodes, and let its empty lanes start where the source's stood."""
    core, _ = core.admit(seen, jnp.ones(1, bool))
    if not isinstance(core.layout, Lanes):
        return core
    core = core.end_episodes(None, jnp.ones((), bool))
    lanes = core.layout
    empty, stride = lanes.ring.held == 0, lanes.reach.stride
    # A lane that has written more than it holds tells a later transfer that rows are gone.
    skip = (source.phase - lanes.ring.head) % stride + jnp.where(source.missing > 0, stride, 0)
    ring = lanes.ring.advance(jnp.where(empty, skip, 0)).clear(empty)
    episodes = lanes.episodes.replace(elapsed=jnp.where(empty, source.missing, 0))
    return core.replace(layout=lanes.replace(ring=ring, episodes=episodes))


def append(
    core: Core, data: PyTree, is_real: Array, kind: Array, ends: Array, given: Priorities | None
) -> Core:
    """Store the rows that are real. What windows and states of steps need is left to `assign`."""
    if given is None:
        core, offered = core.admit(None, is_real)
    else:
        is_own = (given.own != NOT_GIVEN) & (core.layout.reach.span == 1 and given.states is None)
        codes = jnp.where(is_own, given.own, given.pending)
        core, offered = core.admit(decode(codes), is_real & (codes != NOT_GIVEN))
    core = core.replace(added=saturating_add(core.added, count(is_real)))
    if isinstance(core.layout, Lanes):
        rows = NewRows(data, Kept.of(is_real, is_real.shape), ends, kind)
        return core.adopt(core.layout.append(rows), offered)
    states = given and _flat(given.states)
    placed = core.layout.place(data, is_real.shape, is_real, core.first_priorities(offered, states))
    core = core.adopt(placed, offered)
    return core if states is None else _assigned(core, placed.rows, jnp.zeros(()), states)


def assign(core: Core, age: Array, given: Priorities) -> Core:
    """Give the examples that start at `age` their own priorities or states."""
    env = jnp.broadcast_to(iota(age.shape[1])[None], age.shape)
    slots = core.index_at(jnp.where(given.own == NOT_GIVEN, -1, age), env).slot.ravel()
    return _assigned(core, only(slots >= 0, slots), decode(given.own).ravel(), _flat(given.states))


def _assigned(core: Core, slots: Array, priorities: Array, states: PyTree) -> Core:
    assert core.selector.prioritized is not None
    part = core.selector.prioritized.assign(slots, priorities, states)
    return core.replace(selector=core.selector.with_prioritized(part))


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def finish(core: Core, resetting: Array, more: Totals) -> Core:
    """`more` is what the counts still lack. `append` counted rows, so `more.added` may be negative.

    `more.offers` counts the items that the source let go, or a reservoir would favour later ones.
    """
    layout = core.layout
    if isinstance(layout, Lanes) and layout.view.resetting is not None:
        layout = layout.replace(view=layout.view.replace(resetting=resetting))
    if (reservoir := _reservoir(core)) is not None:
        high, low = more.offers[0]
        offers = wide.plus(reservoir.offers, low).at[0].add(high)
        layout = layout.replace(eviction=reservoir.replace(offers=offers))
    added = saturating_add(core.added, jnp.maximum(more.added[0], 0))
    added += jnp.where(added == 2**31 - 1, 0, jnp.minimum(more.added[0], 0))
    return core.replace(layout=layout, added=added)
