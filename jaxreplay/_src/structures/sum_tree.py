"""A 16-way tree over the slots, as one array for each level.

A node is always recomputed from its children, never adjusted by a difference, so nothing drifts
and the tree is a function of its leaves alone. Its top is cheap to recompute, and is not stored.
"""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.noise import Noise, point_in
from jaxreplay._src.xla.fusion import (
    by_platform,
    computed_once,
    in_one_kernel,
    once_if,
    together,
)
from jaxreplay._src.xla.gathers import LANES, at_largest, row_around, sums_before_in_row
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take
from jaxreplay._src.xla.ordering import after, touch

_WIDTH, _SHIFT = 16, 4  # siblings fill one cache line
_ONE = 0x3F800000  # the bits of 1.0
_TOP = 4096  # the last stored level has at most so many nodes

T = TypeVar("T")
Write = tuple[Array, ...]  # slots, and what each is given
Combine = Callable[[Array, Array], Array]
# A descent, with one element for each draw: the node, its mass, and the stratum's edges within it.
State = tuple[Array, ...]


def _columns(level: Array) -> list[Array]:
    """The first children of all families, then the second, and so on."""
    return [x.ravel() for x in lax.split(level.reshape(-1, _WIDTH), [1] * _WIDTH, 1)]


def _by_column(level: Array, parents: Array) -> list[Array]:
    """The children of `parents`, by one gather for each, which a CPU fuses with what follows.

    With `_by_offset` in its place, a proportional step takes up to 1.2 times as long.
    """
    return [take(column, parents) for column in _columns(level)]


def _by_offset(level: Array, parents: Array) -> list[Array]:
    """The same for a GPU, which would give the columns kernels of their own."""
    first = lax.shift_left(parents, jnp.int32(_SHIFT))
    return [take(level, lax.add(first, jnp.int32(child))) for child in range(_WIDTH)]


def _by_row(level: Array, parents: Array) -> list[Array]:
    """The same for a TPU, where each gather is a kernel."""
    values, nodes = row_around(level, parents << _SHIFT)
    own = jnp.where(nodes >> _SHIFT == parents[:, None], values, 0)
    return list(own.T.reshape(-1, _WIDTH, parents.size).sum(0))


def _padded(nodes: Array) -> Array:
    return jnp.pad(nodes, (0, -nodes.size % (_WIDTH if nodes.size < LANES else LANES)))


def _parents(level: Array, combine: Combine) -> Array:
    # Spelled out, since the order of a reduction's additions may change with the array's shape,
    # and a tree rebuilt from a checkpoint must match to the bit.
    return functools.reduce(combine, _columns(level))


def _grow(levels: list[Array], combine: Combine | None) -> list[Array]:
    while combine is not None and levels[-1].size > _TOP:
        levels.append(_padded(_parents(levels[-1], combine)))
    return levels


def _top_parents(level: Array, combine: Combine) -> Array:
    """The top is always computed whole, so a TPU may choose the order of its additions."""
    return by_platform(
        tpu=lambda: lax.reduce(level.reshape(-1, _WIDTH), np.float32(0), combine, [1]),
        default=lambda: _parents(level, combine),
    )


class Tree(struct.PyTreeNode):
    """The sums, or the maxima, of nonnegative leaves."""

    levels: tuple[Array, ...]  # float32[nodes], padded with zeros to whole families; leaves first
    combine: Combine | None = struct.field(pytree_node=False)  # None: just the leaves

    @classmethod
    def of(cls, leaves: Array, combine: Combine | None) -> Self:
        return cls(tuple(_grow([_padded(leaves)], combine)), combine)

    @property
    def leaves(self) -> Array:
        return self.levels[0]

    @property
    def _top(self) -> Array | None:
        """What a write waits for, so that XLA finishes the last write first."""
        return self.levels[-1] if len(self.levels) > 1 else None

    def set(self, writes: list[Write], reads: Any = ()) -> Self:
        """Make the writes, once the pytree `reads` has been computed.

        Each write gives slots, or NOWHERE, and their new leaves. A slot that comes twice must have
        the same leaf both times, since a GPU makes all writes at once, in no fixed order. On a CPU,
        joining them would make a step up to 1.4 times as long.
        """
        if not writes:
            return self

        def in_turn(leaves: Array, writes: list[Write]) -> Array:
            for slots, values in writes:
                leaves = put(leaves, after(slots, (self._top, reads)), values)
            return leaves

        def at_once(leaves: Array, writes: list[Write]) -> Array:
            return in_turn(leaves, [tuple(map(jnp.concatenate, zip(*writes, strict=True)))])

        if len(writes) > 1:
            leaves = by_platform(self.leaves, writes, cuda=at_once, default=in_turn)
        else:
            leaves = in_turn(self.leaves, writes)
        return self._with_leaves(leaves, jnp.concatenate([slots for slots, _ in writes]))

    def exchange(self, slots: Array, writes: list[Write]) -> tuple[Self, Array]:
        """`set`, and the leaves that `slots` had before it, which are 0 for NOWHERE."""
        old = computed_once(jnp.where(slots != NOWHERE, take(self.leaves, slots), 0))
        return self.set(writes, old), old

    def revise(
        self, slots: Array, codes: Array, rule: Callable[..., tuple[Array, T]]
    ) -> tuple[Self, T]:
        """Change the leaves of `slots`, which may repeat, and which come with uint32 `codes`.

        `rule(slots, leaves, largest, counts)` gets each slot once, among NOWHERE, with its leaf,
        its largest code and how often it came. It returns the new leaves, and any other result.
        """
        old, place = computed_once(take(self.leaves, slots)), iota(slots.size)
        # This removes duplicate slots in linear time, unlike a sort: it scatters the row numbers
        # into the leaves, and reads back the winner. Adding `_ONE` makes each a normal float.
        slots = after(slots, (self._top, old))
        signed = put(self.leaves, slots, lax.bitcast_convert_type(place + _ONE, jnp.float32))
        leader = lax.bitcast_convert_type(computed_once(take(signed, slots)), jnp.int32) - _ONE
        slots, leader = together(slots, only(slots != NOWHERE, leader))
        largest = put(jnp.zeros_like(codes), leader, codes, lax.scatter_max)
        counts = put(jnp.zeros_like(place), leader, 1, lax.scatter_add)
        slots = only(leader == place, slots)
        leaves, result = rule(slots, old, largest, counts)
        tree = touch(self.replace(levels=(signed, *self.levels[1:])), slots)
        return tree._with_leaves(put(tree.leaves, slots, leaves), slots), result

    def clear(self, where: Array) -> Self:
        return _zeroed_if(where, self)

    def _with_leaves(self, leaves: Array, changed: Array) -> Self:
        """The tree over new `leaves`, which differ from the old only at the slots `changed`."""
        levels, nodes = [leaves], changed
        for level in self.levels[1:]:
            assert self.combine is not None
            nodes, values = _rise(self.combine, levels[-1], nodes)
            levels.append(put(level, nodes, values))
        return self.replace(levels=tuple(levels))

    def _whole(self) -> tuple[list[Array], Array]:
        """All levels, including those that are not stored, and the root."""
        assert self.combine is not None
        levels = list(self.levels)
        while levels[-1].size > _WIDTH:
            levels.append(_padded(_top_parents(levels[-1], self.combine)))
        return levels, _top_parents(levels[-1], self.combine)[0]

    @property
    def root(self) -> Array:
        return self._whole()[1]

    def draw(self, noise: Noise, used: Array | None) -> tuple[Array, Array]:
        """Stratified slots in proportion to their leaves, and each one's share of the sum."""
        levels, total = self._whole()
        total, *seed = in_one_kernel(total, *noise.seed)
        noise = noise._replace(seed=tuple(seed))
        root = jnp.zeros(noise.size, jnp.int32), jnp.full(noise.size, total)
        state: State = (*root, *noise.strata(total, used))
        for stream, level in enumerate(reversed(levels)):
            state = _descend(level, noise.uniform(stream), state)
        slots, mass, *_ = state
        return slots, mass / total


class TreePair(struct.PyTreeNode):
    """A value for each slot and a mass that follows from it, which are written together."""

    values: Tree
    masses: Tree

    def set(self, writes: list[Write]) -> Self:
        """As `Tree.set`, with slots, their values and their masses."""
        masses = self.masses.set([(slots, mass) for slots, _, mass in writes])
        # The last update read the values to make its masses, so this write waits for the masses.
        values = self.values.set([(slots, value) for slots, value, _ in writes], masses._top)
        return type(self)(values, masses)

    def set_to_largest(
        self, slots: Array, values: Array, mass_of: Callable[[Array], Array]
    ) -> Self:
        """Give each of `slots` the largest of the `values` that it comes with, and its mass."""
        slots, values = together(after(slots, (self.values._top, self.masses._top)), values)
        leaves = put(put(self.values.leaves, slots, 0), slots, values, lax.scatter_max)
        # Duplicates of a slot now all read the winning value, so any of their writes may win.
        slots, values = together(slots, take(leaves, slots))
        masses = touch(self.masses, slots).set([(slots, mass_of(values))])
        return type(self)(self.values._with_leaves(leaves, slots), masses)

    def clear(self, where: Array) -> Self:
        return _zeroed_if(where, self)


def _zeroed_if(where: Array, trees: T) -> T:
    # Multiplying works in place. XLA would share fresh zeros between the levels by copying.
    return once_if(where, lambda trees: jax.tree.map(lambda x: x * 0, trees), trees)


def _rise(combine: Combine, level: Array, nodes: Array) -> tuple[Array, ...]:
    """The parents of these `nodes` of `level`, and their new values."""
    parents = nodes >> _SHIFT
    children = by_platform(level, parents, cpu=_by_column, tpu=_by_row, default=_by_offset)
    return together(parents, functools.reduce(combine, children))


def _descend(level: Array, uniform: Array, state: State) -> State:
    """Take each draw from its node to one of that node's children in `level`."""
    node, mass, low, high = state
    point = point_in(low, high, mass, uniform)

    def moved(child: Array, start: Array, mass: Array) -> State:
        return together(node * _WIDTH + child, mass, low - start, high - start)

    # Two kernels that both made the choice might round differently, and give a slot another's mass.
    return by_platform(
        cpu=lambda: computed_once(moved(*_choose(_by_column(level, node), point))),
        tpu=lambda: moved(*computed_once(_choose_in_row(level, node, point))),
        default=lambda: moved(*computed_once(_choose(_by_offset(level, node), point))),
    )


def _choose_in_row(level: Array, node: Array, point: Array) -> tuple[Array, ...]:
    """`_choose`, among all the children at once."""
    values, nodes = row_around(level, node << _SHIFT)
    own, child = nodes >> _SHIFT == node[:, None], nodes & (_WIDTH - 1)
    values = jnp.where(own, values, 0)
    starts = sums_before_in_row(values)
    reached = (starts <= point[:, None]) & (values > 0) | (child == 0)
    return at_largest(jnp.where(own & reached, child, -1), starts, values)


@jax.jit  # so that it is traced once, not for each level
def _choose(children: list[Array], point: Array) -> tuple[Array, Array, Array]:
    """The last child that starts by `point` and has mass, whatever rounding says.

    Returns its number, where it starts, and its mass.
    """
    child, start = jnp.zeros(point.shape, jnp.int32), jnp.zeros_like(point)
    mass = total = children[0]
    for number, sibling in enumerate(children[1:], 1):
        reached = (total <= point) & (sibling > 0)
        child = lax.select(reached, jnp.full_like(child, number), child)
        start, mass = lax.select(reached, total, start), lax.select(reached, sibling, mass)
        total += sibling
    return child, start, mass
