"""A 16-way tree that finds the slots with the least keys, without a pass over them all."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.sorting import Keys, in_order
from jaxreplay._src.xla.fusion import once_if
from jaxreplay._src.xla.indexing import iota, put, take
from jaxreplay._src.xla.ordering import after

_WIDTH, _SHIFT = 16, 4
_TOP = 256  # the last level has at most so many nodes
_LARGEST = np.uint32(2**32 - 1)


def _least(families: Keys) -> Keys:
    """The least key along the last axis."""
    least, tied = [], jnp.ones(families[0].shape, bool)
    for word in families:
        least.append(jnp.where(tied, word, _LARGEST).min(-1))
        tied &= word == least[-1][..., None]
    return tuple(least)


def _children(parents: Array) -> Array:
    return parents[:, None] * _WIDTH + iota(_WIDTH)[None]


class MinTree(struct.PyTreeNode):
    levels: tuple[Keys, ...]  # leaves first; a node holds the least key below it

    @classmethod
    def of(cls, keys: Keys) -> Self:
        levels = []
        while keys[0].size > _TOP:
            spare = -keys[0].size % _WIDTH
            levels.append(tuple(jnp.pad(x, (0, spare), constant_values=_LARGEST) for x in keys))
            keys = _least(tuple(x.reshape(-1, _WIDTH) for x in levels[-1]))
        return cls((*levels, keys))

    @classmethod
    def blank(cls, size: int, words: int) -> Self:
        """Keys of so many `words`, of which the first is 0 and the second the slot's number.

        The levels are computed directly, since XLA would take long to fold `of` over constants. No
        two words are equal, since XLA would share one array between them and then copy it.
        """
        levels = []
        like = jax.eval_shape(cls.of, (jax.ShapeDtypeStruct((size,), jnp.uint32),))
        for depth, (level,) in enumerate(like.levels):
            first = lax.iota(jnp.uint32, level.size) << _SHIFT * depth  # of a node's slots
            key: Any = np.uint32(0), first, *(_LARGEST - np.uint32(i) for i in range(words - 2))
            levels.append(tuple(jnp.where(first < size, x, _LARGEST) for x in key))
        return cls(tuple(levels))

    def clear(self, where: Array, size: int) -> Self:
        return once_if(where, lambda _: self.blank(size, len(self.levels[0])), self)

    def keys(self, slots: Array) -> Keys:
        return tuple(take(word, slots) for word in self.levels[0])

    def set(self, slots: Array, keys: Keys) -> Self:
        """Give `slots` these keys. A slot may be NOWHERE, or come again with the same key."""
        nodes, levels = after(slots, (self.levels[-1], keys)), list[Keys]()
        for level in self.levels:
            if levels:
                nodes >>= _SHIFT
                keys = _least(tuple(take(word, _children(nodes)) for word in levels[-1]))
            levels.append(tuple(put(word, nodes, x) for word, x in zip(level, keys, strict=True)))
        return self.replace(levels=tuple(levels))

    def least(self, k: int) -> Array:
        """The `k` slots with the least keys, in order. They lie below the `k` least nodes."""
        nodes = in_order(self.levels[-1], k)
        for level in reversed(self.levels[:-1]):
            nodes = _children(nodes).ravel()
            keys = tuple(jnp.where(nodes < x.size, take(x, nodes), _LARGEST) for x in level)
            # Two choices among 4k keys are much less work than one among 16k.
            fours = in_order(_least(tuple(x.reshape(-1, 4) for x in keys)), k)
            near = (fours[:, None] * 4 + iota(4)[None]).ravel()
            nodes = take(nodes, take(near, in_order(tuple(take(x, near) for x in keys), k)))
        return nodes
