"""A 16-way tree over the slots, as one array for each level.

A node is always recomputed from its children, never adjusted by a difference, so nothing drifts
and the tree is a function of its leaves alone. Its top is cheap to recompute, and is not stored.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.noise import Noise, point_in
from jaxreplay._src.xla.arrays import put, take
from jaxreplay._src.xla.fusion import by_platform, compiled_whole, computed_once, together

_WIDTH, _SHIFT = 16, 4  # siblings fill one cache line
_TOP = 4096  # the last stored level has at most so many nodes

Combine = Callable[[Array, Array], Array]
State = tuple[Array, ...]  # of a pass through the levels, with one element for each path


def _columns(level: Array) -> list[Array]:
    """The first children of all families, then the second, and so on."""
    return [x.ravel() for x in lax.split(level.reshape(-1, _WIDTH), [1] * _WIDTH, 1)]


def _children(level: Array, parents: Array) -> list[Array]:
    # One gather for each: XLA fuses these with their consumer, but not a gather of whole rows.
    # By column, the index is clipped once; but a GPU would give the columns kernels of their own.
    def by_column() -> list[Array]:
        return [take(column, parents) for column in _columns(level)]

    def by_offset() -> list[Array]:
        first = lax.shift_left(parents, jnp.int32(_SHIFT))
        return [take(level, lax.add(first, jnp.int32(child))) for child in range(_WIDTH)]

    return by_platform(cpu=by_column, accelerator=by_offset)


def _padded(nodes: Array) -> Array:
    return jnp.pad(nodes, (0, -nodes.size % _WIDTH))


def _parents(level: Array, combine: Combine) -> Array:
    # Spelled out, since the order of a reduction's additions may change with the array's shape,
    # and a tree rebuilt from a checkpoint must match to the bit.
    return functools.reduce(combine, _columns(level))


def _grow(levels: list[Array], combine: Combine | None, top: int) -> list[Array]:
    while combine is not None and levels[-1].size > top:
        levels.append(_padded(_parents(levels[-1], combine)))
    return levels


class Tree(struct.PyTreeNode):
    """The sums, or the maxima, of nonnegative leaves."""

    levels: tuple[Array, ...]  # float32[nodes], padded with zeros to whole families; leaves first
    combine: Combine | None = struct.field(pytree_node=False)  # None: just the leaves

    @classmethod
    def of(cls, leaves: Array, combine: Combine | None) -> Self:
        return cls(tuple(_grow([_padded(leaves)], combine, _TOP)), combine)

    @property
    def leaves(self) -> Array:
        return self.levels[0]

    def with_leaves(self, leaves: Array, changed: Array) -> Self:
        """The tree over new `leaves`, which differ from the old only at `changed`."""
        levels = [leaves]
        state: State = changed, jnp.zeros_like(changed, jnp.float32)
        for level in self.levels[1:]:
            assert self.combine is not None
            state = compiled_whole(functools.partial(_rise, self.combine, levels[-1]), state)
            levels.append(put(level, state[0], state[1]))
        return self.replace(levels=tuple(levels))

    def _whole(self) -> tuple[list[Array], Array]:
        assert self.combine is not None
        levels = _grow(list(self.levels), self.combine, _WIDTH)
        return levels, _parents(levels[-1], self.combine)[0]

    @property
    def root(self) -> Array:
        return self._whole()[1]

    def draw(self, noise: Noise, used: Array | None) -> tuple[Array, Array]:
        """Stratified slots in proportion to their leaves, and each one's share of the sum."""
        levels, total = self._whole()
        root = jnp.zeros(noise.size, jnp.int32), jnp.full(noise.size, total)
        state: State = (*root, *noise.strata(total, used))
        for stream, level in enumerate(reversed(levels)):
            descend = functools.partial(_descend, level, noise.uniform(stream))
            # Two kernels that both made this choice might round differently, and give a slot
            # another slot's mass.
            state = computed_once(compiled_whole(descend, state))
        slots, mass, *_ = state
        return slots, mass / total


def _rise(combine: Combine, level: Array, state: State) -> State:
    """From nodes of `level` and their values, to their parents and theirs."""
    parents = state[0] >> _SHIFT
    return together(parents, functools.reduce(combine, _children(level, parents)))


def _descend(level: Array, uniform: Array, state: State) -> State:
    """From nodes, their masses and the strata's edges within them, to the same in `level`."""
    node, mass, low, high = state
    child, start, mass = _choose(_children(level, node), point_in(low, high, mass, uniform))
    return together(node * _WIDTH + child, mass, low - start, high - start)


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
