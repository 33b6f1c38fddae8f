"""The random numbers of one batch, and its strata."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.structures.wide import high_word
from jaxreplay._src.xla.fusion import by_platform, together
from jaxreplay._src.xla.indexing import iota, take
from jaxreplay._src.xla.sums import count

_FEW, _FEW_ON_A_TPU = 64, 1024  # so many rows are shuffled by comparing all pairs
_ROUNDS = 3  # for more, of a random rotation and a fixed shuffle


def _mix(x: Array) -> Array:
    """A bijection of uint32 in which each input bit flips each output bit half the time."""
    x = (x ^ (x >> 16)) * np.uint32(0x21F0AAAD)
    x = (x ^ (x >> 15)) * np.uint32(0x735A2D97)
    return x ^ (x >> 15)


@functools.lru_cache(maxsize=16)
def _fixed_shuffle(size: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(size).astype(np.int32)  # a frozen stream


class Noise(NamedTuple):
    """Numbered streams of `size` random numbers each. The last stream belongs to `strata`.

    They are a keyed hash of a counter, with 64 bits of seed mixed from the key. On a CPU, drawing
    them with Threefry would take as long as the descent of the sum tree.
    """

    seed: tuple[Array, ...]  # two uint32 scalars
    size: int

    @classmethod
    def of(cls, key: Array, size: int) -> "Noise":
        a = b = jnp.uint32(0)
        words = jax.random.key_data(key)
        for i in range(words.size + 3):  # a Feistel network, which takes in a word at each round
            word = words[i] if i < words.size else np.uint32(0)
            a, b = b, a ^ word ^ _mix(b + np.uint32(0x9E3779B9 * (i + 1) % 2**32))
        return cls(together(a, b), size)

    def _hash(self, counter: Array | np.uint32) -> Array:
        return _mix(_mix(self.seed[0] ^ counter) + self.seed[1])

    def fork(self, number: int) -> "Noise":
        """Independent streams. The counters that seed them lie far from those of any stream."""
        words = (self._hash(np.uint32(2**31 + 2 * number + i)) for i in range(2))
        return Noise(together(*words), self.size)

    def bits(self, stream: int) -> Array:
        return self._hash(lax.iota(jnp.uint32, self.size) + np.uint32(stream * self.size))

    def uniform(self, stream: int) -> Array:
        """Floats in [0, 1]."""
        return self.bits(stream).astype(jnp.float32) * 2.0**-32

    def below(self, stream: int, limit: Array) -> Array:
        """Integers in [0, limit), from this stream and the next: 32 bits would favour some."""
        limit = jnp.broadcast_to(limit.astype(jnp.uint32), (self.size,))
        high, low = self.bits(stream), self.bits(stream + 1)
        carry = high * limit > ~high_word(low, limit)
        return (high_word(high, limit) + carry.astype(jnp.uint32)).astype(jnp.int32)

    def _below(self, counter: int, limit: Array) -> Array:
        """One integer in [0, limit), from the end of the last stream."""
        bits = self._hash(np.uint32(2**32 - 1 - counter))
        return high_word(bits, limit.astype(jnp.uint32)).astype(jnp.int32)

    def _order(self) -> Array:
        """A random order of the rows, in which no two move together. Sorting would be slow."""

        def by_counting() -> Array:
            bits = self._hash(~lax.iota(jnp.uint32, self.size) - np.uint32(_ROUNDS + 1))
            return count(bits[None] < bits[:, None], 1)  # the hash is a bijection: no ties

        def by_shuffling() -> Array:
            row, size = iota(self.size), jnp.int32(self.size)
            shuffle = jnp.asarray(_fixed_shuffle(self.size))
            for turn in range(1, _ROUNDS + 1):
                row += self._below(turn, size)
                row = take(shuffle, jnp.where(row < size, row, row - size))
            return row

        if _FEW < self.size <= _FEW_ON_A_TPU:
            return by_platform(tpu=by_counting, default=by_shuffling)
        return by_counting() if self.size <= _FEW else by_shuffling()

    def permutation(self) -> Array:
        """The numbers below `size`, each as likely in each row. It shares `strata`'s stream."""
        size = jnp.int32(self.size)
        return lax.rem(self._order() + self._below(0, size), size)

    def strata(self, total: Array, used: Array | None) -> tuple[Array, Array]:
        """Deal equal shares of `[0, total)` to the first `used` rows; return their edges.

        A last rotation gives each row each stratum exactly as often. The last stratum is
        open-ended, so that rounding cannot put any mass out of reach.
        """
        if used is None:
            stratum, used = self.permutation(), jnp.int32(self.size)
        else:  # The caller shuffles.
            used = jnp.maximum(used, 1)
            stratum = lax.rem(iota(self.size) + self._below(0, used), used)
        width = total / used.astype(jnp.float32)
        low, high = stratum.astype(jnp.float32) * width, (stratum + 1).astype(jnp.float32) * width
        return low, jnp.where(stratum == used - 1, jnp.inf, high)


def point_in(low: Array, high: Array, mass: Array, uniform: Array) -> Array:
    """A uniform point in the part of `[0, mass)` that lies in the stratum `[low, high)`.

    One float32 cannot tell a million slots apart fairly. So samplers narrow down in stages, each
    with a fresh point in what is left of the stratum.
    """
    low = jnp.maximum(low, 0)
    return jnp.maximum(low + uniform * (jnp.minimum(high, mass) - low), 0)
