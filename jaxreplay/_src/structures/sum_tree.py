"""A 16-way tree over the slots, as one array for each level.

A node is always recomputed from its children, never adjusted by a difference, so nothing drifts
and the tree is a function of its leaves alone. Its top is cheap to recompute, and is not stored.
"""

import functools
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.noise import Noise, point_in
from jaxreplay._src.xla.arrays import put, take
from jaxreplay._src.xla.fusion import (
    by_platform,
    compiled_whole,
    computed_once,
    in_one_kernel,
    together,
)
from jaxreplay._src.xla.tiles import LANES, at_largest, row_around, sums_before_in_row

_WIDTH, _SHIFT = 16, 4  # siblings fill one cache line
_TOP = 4096  # the last stored level has at most so many nodes

Combine = Callable[[Array, Array], Array]
State = tuple[Array, ...]  # of a pass through the levels, with one element for each path


def _columns(level: Array) -> list[Array]:
    """The first children of all families, then the second, and so on."""
    return [x.ravel() for x in lax.split(level.reshape(-1, _WIDTH), [1] * _WIDTH, 1)]


def _by_column(level: Array, parents: Array) -> list[Array]:
    """The children of `parents`, one gather for each: XLA fuses these, but not a gather of rows."""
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
            descend = functools.partial(_descend, level, noise.uniform(stream))
            state = compiled_whole(descend, state)
        slots, mass, *_ = state
        return slots, mass / total


def _rise(combine: Combine, level: Array, state: State) -> State:
    """From nodes of `level` and their values, to their parents and theirs."""
    parents = state[0] >> _SHIFT
    children = by_platform(level, parents, cpu=_by_column, tpu=_by_row, default=_by_offset)
    return together(parents, functools.reduce(combine, children))


def _descend(level: Array, uniform: Array, state: State) -> State:
    """From nodes, their masses and the strata's edges within them, to the same in `level`."""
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
