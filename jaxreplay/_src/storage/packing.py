"""Lays the small leaves of a row side by side in a few arrays.

A write or a read then takes one kernel, however many leaves there are, which makes a step on a CPU
1.7 times as fast. On a TPU the arrays are also cut or padded to fit its tiles. It would otherwise
keep a table transposed, and copy all of it into and out of every call.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.inputs.casts import DType
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.storage import bits
from jaxreplay._src.xla.fusion import side_by_side
from jaxreplay._src.xla.sums import ceil_div

# A leaf of so many bytes lies apart, so that it need not be cut out of its row at every read.
_LARGE, _LARGE_ON_A_TPU = 256, 1024
_MANY_NARROW = 32  # So many bytes or halves are slow to take out of words, and get an array.
_PADDING = 0.15  # of a row, or of 256 bytes if the row is shorter
_TILE = 8, 128
_FLOAT, _WORD = np.dtype(np.float32), np.dtype(np.uint32)


class Part(NamedTuple):
    """A leaf, as `bits.plain` gives it."""

    leaf: int  # its position in the template
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Block:
    """Leaves that are written and read together, as one row of the `carrier` dtype.

    Leaves of that dtype come first. The others are packed into 32-bit words. In a row of floats,
    each word is stored as the values of its two halves, since its bits could spell a NaN.
    """

    parts: tuple[Part, ...]
    carrier: DType
    pieces: tuple[Shape, ...] = ()  # the row is cut over arrays with these shapes

    def _runs(self) -> list[tuple[DType, list[Part], int]]:
        """Each dtype, the carrier first, with its parts and their elements."""
        dtypes = sorted({x.dtype for x in self.parts}, key=lambda x: (x != self.carrier, x.name))
        widest = sorted(self.parts, key=lambda x: -x.size)  # so that few straddle two pieces
        runs = ((dtype, [x for x in widest if x.dtype == dtype]) for dtype in dtypes)
        return [(dtype, parts, sum(x.size for x in parts)) for dtype, parts in runs]

    def _width(self, dtype: DType, size: int) -> int:
        if dtype == self.carrier:
            return size
        return ceil_div(size * dtype.itemsize, 4) * (2 if self.carrier == _FLOAT else 1)

    @property
    def width(self) -> int:
        return sum(self._width(dtype, size) for dtype, _, size in self._runs())

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.pieces)) * self.carrier.itemsize

    def pack(self, leaves: Mapping[int, Array], n: int) -> list[Array]:
        """`[n, *piece]` arrays from the plain `leaves`, by their positions."""
        columns, words = [], []
        for dtype, parts, _ in self._runs():
            run = [leaves[x.leaf].reshape(n, x.size) for x in parts]
            if dtype == self.carrier:
                columns += run
            else:
                word = bits.to_words(jnp.concatenate(run, 1))
                words += [word & 0xFFFF, word >> 16] if self.carrier == _FLOAT else [word]
        sizes = [math.prod(piece) for piece in self.pieces]
        if words:  # Joining them before the conversion lets a CPU use one kernel for all.
            spare = jnp.zeros((n, sum(sizes) - self.width), _WORD)
            columns.append(jnp.concatenate([*words, spare], 1).astype(self.carrier))
        groups = _regrouped(columns, sizes)
        return [
            side_by_side(x, size - sum(y.shape[1] for y in x)).reshape(n, *piece)
            for x, size, piece in zip(groups, sizes, self.pieces, strict=True)
        ]

    def unpack(self, pieces: Sequence[Array], n: int) -> dict[int, Array]:
        """The plain `[n, ...]` leaves, by their positions."""
        flat = [x.reshape(n, math.prod(x.shape[1:])) for x in pieces]
        runs, leaves = self._runs(), {}
        groups = _regrouped(flat, [self._width(dtype, size) for dtype, _, size in runs])
        for (dtype, parts, _), run in zip(runs, groups, strict=True):
            if dtype != self.carrier:
                words = side_by_side(run)
                if self.carrier == _FLOAT:
                    low, high = (x.astype(jnp.int32).astype(_WORD) for x in jnp.split(words, 2, 1))
                    words = low | high << 16
                run = [bits.from_words(words, dtype)]
            for part, x in zip(parts, _regrouped(run, [x.size for x in parts]), strict=True):
                leaves[part.leaf] = side_by_side(x).reshape(n, *part.shape)
        return leaves


def _regrouped(columns: list[Array], widths: list[int]) -> list[list[Array]]:
    """What cutting the joined `columns` into these `widths` would give, still in its parts."""
    starts = list(itertools.accumulate((x.shape[1] for x in columns), initial=0))
    return [
        [
            lax.slice_in_dim(x, max(low - start, 0), min(high, end) - start, axis=1)
            for x, (start, end) in zip(columns, itertools.pairwise(starts), strict=True)
            if max(low, start) < min(high, end)
        ]
        for low, high in itertools.pairwise(itertools.accumulate(widths, initial=0))
    ]


def _pieces(width: int, slack: float, tiled: bool) -> tuple[Shape, ...]:
    """Widths of 1, 2 or 4, a multiple of 8 up to 56, or one of 128, with at most `slack` spare.

    Without tiles, a row that none of those suits stays in one piece.
    """
    fits = [1, 2, 4, *range(8, 57, 8), width // 128 * 128 or 128, ceil_div(width, 128) * 128]
    whole = min(x for x in fits if x >= width)
    if whole - width <= slack:
        return ((whole,) if whole > 1 else (),)
    if not tiled:
        return ((width,),)
    first = max(x for x in fits if x < width)
    return (first,), *_pieces(width - first, slack, tiled)


def _blocks(parts: list[Part], tiled: bool, fold: bool, slack: float, share: float) -> list[Block]:
    """`fold` puts integers among floats. A block may waste `slack` words, or a `share` of them."""
    size = parts[0].size
    if len(parts) == 1 and not tiled and size * parts[0].dtype.itemsize >= _LARGE:
        return [Block(tuple(parts), parts[0].dtype, (parts[0].shape,))]
    if len(parts) == 1 and parts[0].dtype.itemsize < 4 and -size % math.prod(_TILE) <= share * size:
        tiles = ceil_div(size, math.prod(_TILE))  # frames need no conversion to words
        return [Block(tuple(parts), parts[0].dtype, ((tiles * _TILE[0], _TILE[1]),))]
    integers = _FLOAT if fold and any(x.dtype == _FLOAT for x in parts) else _WORD

    def is_own_carrier(dtype: DType) -> bool:
        is_many = sum(x.size for x in parts if x.dtype == dtype) >= _MANY_NARROW
        return dtype.kind == "f" or (is_many and dtype.itemsize < 4 and not tiled)

    carriers = {x: x.dtype if is_own_carrier(x.dtype) else integers for x in parts}
    blocks = (
        Block(tuple(x for x in parts if carriers[x] == carrier), carrier)
        for carrier in dict.fromkeys(carriers.values())
    )
    return [
        Block(x.parts, x.carrier, _pieces(x.width, max(slack, share * x.width), tiled))
        for x in blocks
    ]


@functools.cache
def plan(spec: Spec, tiled: bool) -> tuple[Block, ...]:
    """The fewest arrays that keep within the padding. They are `tiled` for a TPU."""
    groups: dict[Any, list[Part]] = {}
    for i, leaf in enumerate(spec.leaves):
        plain = jax.eval_shape(bits.plain, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
        if plain.size:
            large = plain.size * plain.dtype.itemsize >= (_LARGE_ON_A_TPU if tiled else _LARGE)
            group = leaf.path if large else any(map(leaf.within, spec.apart))
            groups.setdefault((large, group), []).append(Part(i, plain.shape, plain.dtype))
    data = sum(x.size * x.dtype.itemsize for parts in groups.values() for x in parts)

    def cost(blocks: tuple[Block, ...]) -> tuple[float, int, int]:
        size = sum(x.nbytes for x in blocks)
        excess = max(size - data - _PADDING * max(data, 256), 0)
        return excess, sum(len(x.pieces) for x in blocks), size

    choices = itertools.product((False, True), ((7, _PADDING), (7, 0), (3, 0), (0, 0)))
    plans = (
        tuple(block for parts in groups.values() for block in _blocks(parts, tiled, fold, *waste))
        for fold, waste in choices
    )
    return min(plans, key=cost)
