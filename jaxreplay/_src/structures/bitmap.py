"""A set of positions that answers "how many before this?" and "which is the k-th?"."""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.xla.fusion import by_platform, in_memory, together
from jaxreplay._src.xla.gathers import take_runs
from jaxreplay._src.xla.indexing import NOWHERE, iota, put, take
from jaxreplay._src.xla.sums import ceil_div, count

WIDTH, _SHIFT = 32, 5
_TOP = 128  # children of the root. A TPU spells a read from a shorter array out, case by case.


def _popcount(words: Array) -> Array:
    return lax.population_count(words).astype(jnp.int32)


def _bit(position: Array) -> Array:
    return jnp.uint32(1) << (position & (WIDTH - 1)).astype(jnp.uint32)


def ranks_in(words: Array, before: Array) -> Array:
    """For each word, the ranks of its positions, if `before` members precede it."""
    return before[:, None] + _popcount(words[:, None] & (_bit(iota(WIDTH))[None] - 1))


def _rows(values: Array, width: int) -> Array:
    return jnp.pad(values, (0, -values.size % width)).reshape(-1, width)


def _add(array: Array, index: Array, values: Array) -> Array:
    return put(array, index, values, lax.scatter_add)


def _halves(width: int) -> list[int]:
    """The steps of a binary search."""
    return [width >> i for i in range(1, width.bit_length())]


@jax.jit
def _exclusive_cumsum(rows: Array) -> Array:
    """For each element of int32[n, width] `rows`, the sum of the earlier ones in its row."""
    width = rows.shape[1]

    def by_doubling() -> Array:  # on a CPU, several times as fast as `cumsum`
        running = rows
        for half in _halves(width):
            running += jnp.pad(running[:, :-half], ((0, 0), (half, 0)))
        return running - rows

    def at_once() -> Array:
        is_earlier = iota(width)[:, None] > iota(width)[None]
        return jnp.where(is_earlier[None], rows[:, None], 0).sum(2, dtype=jnp.int32)

    return by_platform(cpu=by_doubling, default=at_once)


def _descend(level: Array, node: Array, k: Array) -> tuple[Array, ...]:
    """From the `k`-th member under `node`, to the child that holds it and its number there."""
    first = node * level.shape[1]

    def by_halving() -> tuple[Array, ...]:
        child = first
        for half in _halves(level.shape[1]):
            child += (take(level.ravel(), child + half) <= k).astype(jnp.int32) * half
        return together(child, k - take(level.ravel(), child))

    def at_once() -> tuple[Array, ...]:
        earlier = level if len(level) == 1 else take(level, node)
        passed = earlier <= k[:, None]
        return first + count(passed[:, 1:], 1), k - jnp.where(passed, earlier, 0).max(1)

    return by_platform(tpu=at_once, default=by_halving)


class Bitmap(struct.PyTreeNode):
    """One bit for each position, under a 32-way tree of counts.

    A node holds the count of the siblings before it, so that queries need no running sum. Counts
    are integers, so adjusting them by differences is exact.
    """

    words: Array  # uint32[size // WIDTH + 1]: the spare bit lets `rank` take `size`
    levels: tuple[Array, ...]  # int32[rows, WIDTH], lowest first; the last is [1, _TOP]

    @classmethod
    def of(cls, flags: Array) -> Self:
        bits = _rows(flags, WIDTH).astype(jnp.uint32) << iota(WIDTH).astype(jnp.uint32)[None]
        words = bits.sum(1, dtype=jnp.uint32)
        return cls._over(jnp.pad(words, (0, flags.size // WIDTH + 1 - words.size)))

    @classmethod
    def first(cls, n: Array, size: int) -> Self:
        """The set of the positions below `n`."""
        left = n - iota(size // WIDTH + 1) * WIDTH
        words = jnp.where(left < WIDTH, _bit(jnp.maximum(left, 0)) - 1, ~jnp.uint32(0))
        levels, span = [], WIDTH  # the positions under one node
        for rows, width in (x.shape for x in jax.eval_shape(cls._over, words).levels):
            under_parent = n - iota(rows)[:, None] * min(span * width, NOWHERE)
            earlier = jnp.minimum(iota(width)[None], ceil_div(size, span)) * span
            levels.append(jnp.clip(under_parent, 0, earlier))
            span *= width
        return cls(words, tuple(levels))

    @classmethod
    def at(cls, positions: Array, size: int) -> Self:
        """The set of `positions`, each distinct or NOWHERE."""
        words = jnp.zeros(size // WIDTH + 1, jnp.uint32)
        return cls._over(_add(words, positions >> _SHIFT, _bit(positions)))

    @classmethod
    def _over(cls, words: Array) -> Self:
        levels, counts = [], _popcount(words)
        while counts.size > _TOP:
            rows = _rows(counts, WIDTH)
            levels.append(_exclusive_cumsum(rows))
            counts = levels[-1][:, -1] + rows[:, -1]
        return cls(words, (*levels, _exclusive_cumsum(_rows(counts, _TOP))))

    def emptied(self) -> Self:
        return jax.tree.map(jnp.zeros_like, self)

    def remove(self, positions: Array) -> Self:
        """Remove `positions`, each distinct and present, or NOWHERE."""
        node = positions >> _SHIFT
        words, levels = _add(self.words, node, -_bit(positions)), []
        for level in self.levels[:-1]:
            is_later = iota(WIDTH)[None] > (node & (WIDTH - 1))[:, None]
            node >>= _SHIFT
            levels.append(_add(level, node, -is_later.astype(jnp.int32)))
        is_later = iota(_TOP)[None] > jnp.where(positions == NOWHERE, _TOP, node)[:, None]
        top = by_platform(
            self.levels[-1],
            cuda=lambda top: _add(top, jnp.zeros_like(node), -is_later.astype(jnp.int32)),
            default=lambda top: top - count(is_later, 0)[None],
        )
        return type(self)(words, (*levels, top))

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

    def word_ranks(self) -> Array:
        """The `rank` of the first position of each word."""
        before = jnp.zeros(1, jnp.int32)
        for level in reversed(self.levels):
            before = (before[: len(level), None] + level).ravel()
        return before[: self.words.size]

    def scan(self, size: int) -> tuple[Array, Array]:
        """`has` and `rank` of the first `size` positions, a word at a time."""
        words, before = together(self.words, self.word_ranks())
        has, ranks = words[:, None] & _bit(iota(WIDTH))[None] != 0, ranks_in(words, before)
        return has.ravel()[:size], ranks.ravel()[:size]

    def select(self, k: Array) -> Array:
        """The position of the `k`-th member, counting from 0."""
        node = jnp.zeros_like(k)
        for level in reversed(self.levels):
            node, k = _descend(level, node, k)
        word, node = take(self.words, node), node * WIDTH
        for half in _halves(WIDTH):
            before = _popcount(word & (_bit(node + half) - 1))
            node += jnp.where(before <= k, half, 0).astype(node.dtype)
        return in_memory(node)


def interleave(old: Array, positions: Array, new: Array) -> Array:
    """Put `new` at `positions`, and `old`, in order, in the places that remain.

    This CPU form, that of `_exclusive_cumsum` and that of the rank index's merge each gain a tenth
    to a fifth of a rank-based step.
    """
    gaps = Bitmap.at(positions, old.size)

    def by_elements() -> Array:
        return take(old, iota(old.size) - gaps.scan(old.size)[1])

    def by_runs() -> Array:
        """A run without a gap moves as a whole, by vectors. The others are then written again."""
        runs, broken = iota(old.size // WIDTH), lax.div(positions, jnp.int32(WIDTH))
        displaced = in_memory(gaps.word_ranks()[: runs.size])
        moved = take_runs(old, runs * WIDTH - displaced, WIDTH)
        ranks = ranks_in(*together(take(gaps.words, broken), take(displaced, broken)))
        mended = take(old, broken[:, None] * WIDTH + iota(WIDTH)[None] - ranks)
        return put(moved, broken, mended).ravel()

    sparse = old.size % WIDTH == 0 and 2 * positions.size * WIDTH <= old.size
    spread = by_platform(cpu=by_runs, default=by_elements) if sparse else by_elements()
    return put(spread, positions, new)
