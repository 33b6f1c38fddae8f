"""A set of positions that answers "how many before this?" and "which is the k-th?"."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.xla.arrays import ceil_div, iota, put, take
from jaxreplay._src.xla.fusion import together

WIDTH = 32
_SHIFT = 5
_HALVES = (16, 8, 4, 2, 1)  # the steps of a binary search among WIDTH


def _popcount(words: Array) -> Array:
    return lax.population_count(words).astype(jnp.int32)


def _bit(position: Array) -> Array:
    return jnp.uint32(1) << (position & (WIDTH - 1)).astype(jnp.uint32)


def _rows(values: Array) -> Array:
    rows = ceil_div(values.size, WIDTH)
    return jnp.pad(values, (0, rows * WIDTH - values.size)).reshape(rows, WIDTH)


def _add(array: Array, index: Array, values: Array) -> Array:
    return put(array, index, values, lax.scatter_add)


class Bitmap(struct.PyTreeNode):
    """One bit for each position, under a 32-way tree of counts.

    A node holds the count of its elder siblings, so that queries need no running sum. Counts are
    integers, so adjusting them by differences is exact.
    """

    words: Array  # uint32[size // WIDTH + 1]: the spare bit lets `rank` take `size`
    levels: tuple[Array, ...]  # int32[rows, WIDTH], lowest first

    @classmethod
    def of(cls, flags: Array) -> Self:
        bits = _rows(jnp.pad(flags, (0, 1)))
        return cls._over(jnp.where(bits, _bit(iota(WIDTH))[None], 0).sum(1, dtype=jnp.uint32))

    @classmethod
    def first(cls, n: Array, size: int) -> Self:
        """The set of the positions below `n`."""
        left = n - iota(size // WIDTH + 1) * WIDTH
        return cls._over(jnp.where(left < WIDTH, _bit(jnp.maximum(left, 0)) - 1, ~jnp.uint32(0)))

    @classmethod
    def at(cls, positions: Array, size: int) -> Self:
        """The set of `positions`, each distinct or NOWHERE."""
        words = jnp.zeros(size // WIDTH + 1, jnp.uint32)
        return cls._over(_add(words, positions >> _SHIFT, _bit(positions)))

    @classmethod
    def _over(cls, words: Array) -> Self:
        levels, counts = [], _popcount(words)
        while counts.size > 1:
            rows = _rows(counts)
            running = rows
            for half in _HALVES:  # on a CPU, several times as fast as `cumsum`
                running += jnp.pad(running[:, :-half], ((0, 0), (half, 0)))
            levels.append(running - rows)
            counts = running[:, -1]
        return cls(words, tuple(levels))

    def emptied(self) -> Self:
        return jax.tree.map(jnp.zeros_like, self)

    def _change(self, positions: Array, sign: int) -> Self:
        node, bit = positions >> _SHIFT, _bit(positions)
        words, levels = _add(self.words, node, bit if sign > 0 else -bit), []
        for level in self.levels:
            younger = iota(WIDTH)[None] > (node & (WIDTH - 1))[:, None]
            node >>= _SHIFT
            levels.append(_add(level, node, younger.astype(jnp.int32) * sign))
        return self.replace(words=words, levels=tuple(levels))

    def add(self, positions: Array) -> Self:
        """Add `positions`, each distinct and absent, or NOWHERE."""
        return self._change(positions, 1)

    def remove(self, positions: Array) -> Self:
        """Remove `positions`, each distinct and present, or NOWHERE."""
        return self._change(positions, -1)

    def has(self, positions: Array) -> Array:
        return take(self.words, positions >> _SHIFT) & _bit(positions) != 0

    def rank(self, positions: Array) -> Array:
        """How many members lie before each of `positions`."""
        node = positions >> _SHIFT
        total = _popcount(take(self.words, node) & (_bit(positions) - 1))
        for level in self.levels:
            total += take(level.ravel(), node)
            node >>= _SHIFT
        return total

    def scan(self, size: int) -> tuple[Array, Array]:
        """`has` and `rank` of the first `size` positions, a word at a time."""
        words, before = together(self.words, self.rank(iota(self.words.size) * WIDTH))
        words, bit = words[:, None], _bit(iota(WIDTH))[None]
        ranks = before[:, None] + _popcount(words & (bit - 1))
        return (words & bit != 0).ravel()[:size], ranks.ravel()[:size]

    def select(self, k: Array) -> Array:
        """The position of the `k`-th member, counting from 0."""
        node = jnp.zeros_like(k)
        for level in reversed(self.levels):
            node *= WIDTH
            for half in _HALVES:
                node += jnp.where(take(level.ravel(), node + half) <= k, half, 0).astype(node.dtype)
            node, k = together(node, k - take(level.ravel(), node))
        word, node = take(self.words, node), node * WIDTH
        for half in _HALVES:
            before = _popcount(word & (_bit(node + half) - 1))
            node += jnp.where(before <= k, half, 0).astype(node.dtype)
        return together(node, k)[0]
