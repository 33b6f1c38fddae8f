"""The distribution P(r) ~ (r + 1) ** -alpha over the ranks below a size. Both are traced.

The first ranks are summed one by one. Beyond them, a rank's mass is the integral of x ** -alpha
over its unit interval, which is right to alpha * (alpha + 1) / 100,000 and has a closed inverse.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreplay._src.structures.noise import Noise, point_in
from jaxreplay._src.xla.fusion import by_platform, in_memory
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.sums import ceil_div

_HEAD = 64
_CELLS = 1024  # one stage of a draw tells so many outcomes apart, well within float32


def _real(x: Array) -> Array:
    return x.astype(jnp.float32)


class Pieces(NamedTuple):
    """Runs of consecutive ranks, some of them empty."""

    edges: Array  # int32[pieces + 1]
    masses: Array  # float32[pieces]

    def holding(self, ranks: Array) -> tuple[Array, Array]:
        """The width and the mass of the piece that holds each rank."""
        piece = _last_by(self.edges[:-1], ranks)
        return take(jnp.diff(self.edges), piece), take(self.masses, piece)

    def reached(self, point: Array) -> tuple[Array, Array, Array]:
        """The first rank and the width of the piece at `point`, and the mass before it."""
        before = jnp.cumsum(jnp.pad(self.masses[:-1], (1, 0)))
        piece = _last_by(before, point)
        start = jnp.minimum(take(self.edges, piece), self.edges[-1] - 1)
        return start, jnp.maximum(take(jnp.diff(self.edges), piece), 1), take(before, piece)


def _last_by(starts: Array, points: Array) -> Array:
    """For each of `points`, the position of the last of the sorted `starts` that it has reached."""

    def by(method: str) -> Array:
        return jnp.searchsorted(starts, points, side="right", method=method).astype(jnp.int32) - 1

    at_once = "compare_all" if starts.size <= _CELLS else "scan_unrolled"
    return by_platform(tpu=lambda: by(at_once), default=lambda: by("scan_unrolled"))


class PowerLaw(NamedTuple):
    alpha: Array  # float32[]
    size: Array  # int32[]
    most: int  # the largest possible size

    def mass(self, ranks: Array) -> Array:
        return _real(ranks + 1) ** -self.alpha

    def _tail_mass(self, start: Array, width: Array) -> Array:
        """The mass of `width` ranks from `start`, in a form that loses no precision."""
        x, power = _real(start) + 0.5, 1 - self.alpha
        log_ratio = jnp.log1p(_real(width) / x)
        growth = jnp.where(power == 0, log_ratio, jnp.expm1(power * log_ratio) / _nonzero(power))
        return x**power * growth

    def _tail_width(self, start: Array, mass: Array) -> Array:
        """The inverse of `_tail_mass`, rounded down."""
        x, power = _real(start) + 0.5, 1 - self.alpha
        growth = mass / jnp.maximum(x**power, 1e-37)
        log_ratio = jnp.log1p(jnp.maximum(power * growth, -1)) / _nonzero(power)
        width = x * jnp.expm1(jnp.where(power == 0, growth, log_ratio))
        return jnp.clip(width, 0, self.most).astype(jnp.int32)

    def octaves(self) -> Pieces:
        """The head's ranks one by one, then pieces that double in width up to the size."""
        head = min(_HEAD, self.most)
        halvings = jnp.flip(iota(((self.most - 1) // _HEAD).bit_length()))
        tail = jnp.maximum(self.size >> halvings, _HEAD)
        edges = jnp.minimum(jnp.concatenate([iota(head + 1), tail]), self.size)
        start, width = edges[:-1], jnp.diff(edges)
        masses = jnp.where(start < _HEAD, self.mass(start), self._tail_mass(start, width))
        return Pieces(edges, jnp.where(width > 0, masses, 0))

    def segments(self, k: int) -> Pieces:
        """`k` pieces of near-equal mass. A rank of more than that mass is a piece by itself."""
        octaves = self.octaves()
        quantiles = _real(iota(k)) * (octaves.masses.sum() / k)
        start, width, before = octaves.reached(quantiles)
        starts = start + jnp.minimum(self._tail_width(start, quantiles - before), width - 1)
        starts = lax.cummax(starts.at[0].set(0) - iota(k)) + iota(k)  # at least one rank in each
        edges = jnp.append(jnp.minimum(starts, self.size), self.size)

        # Summed from the light end, so that a difference keeps the precision of a light rank.
        head = lax.cumsum(jnp.pad(self.mass(iota(_HEAD)), (0, 1)), reverse=True)
        tail = jnp.maximum(edges, _HEAD)
        masses = self._tail_mass(tail[:-1], jnp.diff(tail)) - jnp.diff(take(head, edges))
        return Pieces(edges, masses)

    def draw(self, noise: Noise, used: Array | None) -> Array:
        """Stratified ranks: first a piece, then ever narrower cells of it."""
        octaves = self.octaves()
        total = octaves.masses.sum()
        low, high = noise.strata(total, used)
        start, width, before = octaves.reached(point_in(low, high, total, noise.uniform(0)))
        widest, stream = ceil_div(self.most, 2) if self.most > _HEAD else 1, 1
        while widest > 1:
            low, high = low - before, high - before
            point = point_in(low, high, self._tail_mass(start, width), noise.uniform(stream))
            offset = in_memory(self._tail_width(start, point))
            if widest <= 2 * _CELLS:
                return start + jnp.minimum(offset, width - 1)
            # The last cell takes the remainder too: a sliver would be below float32's resolution.
            cell = ceil_div(width, _CELLS)
            last = (width // cell - 1) * cell
            offset = jnp.minimum(offset // cell * cell, last)
            before = self._tail_mass(start, offset)
            start, width = start + offset, jnp.where(offset == last, width - last, cell)
            widest, stream = 2 * ceil_div(widest, _CELLS), stream + 1
        return start


def _nonzero(x: Array) -> Array:
    return jnp.where(x == 0, 1, x)
