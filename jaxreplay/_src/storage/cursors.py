"""Everything that has an element for each environment, in one array.

A GPU launches a kernel, and often a copy, for each array that a step changes, however small.
"""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.xla.fusion import in_memory
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take

# The columns that are not int32 lie as such all the same.
_DTYPES: dict[str, Any] = {"laps": jnp.uint32, "resetting": jnp.bool_}


class Cursors(struct.PyTreeNode):
    """Named columns, each with the axis `[env]`. A buffer has only those that it needs.

    head, held, laps: Those of each lane's `Ring`.
    num_open: How many of the lane's slots are open.
    opened: How many have ever opened, modulo the lane's slots.
    elapsed: The rows of the running episode, as `Episodes` counts them.
    running: The number of the running episode, or else of the next.
    resetting: Whether the next step is a dummy.
    """

    array: Array  # int32[columns, env]
    names: tuple[str, ...] = struct.field(pytree_node=False)

    @classmethod
    def zeros(cls, names: tuple[str, ...], num_envs: int) -> Self:
        return cls(jnp.zeros((len(names), num_envs), jnp.int32), names)

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Array:
        column = lax.index_in_dim(self.array, self.names.index(name), self.array.ndim - 2, False)
        return column.astype(_DTYPES[name]) if name in _DTYPES else column

    def set(self, **columns: Array) -> Self:
        """With these columns replaced. Those that this buffer does not have are ignored."""
        if not columns.keys() & self.names:
            return self
        rows = lax.split(self.array, [1] * len(self.names))
        new = [
            columns[name].astype(jnp.int32)[None] if name in columns else old
            for name, old in zip(self.names, rows, strict=True)
        ]
        return self.replace(array=lax.concatenate(new, 0))

    def settled(self) -> Self:
        """The same cursors, in memory. A CPU would work them out again for each row of a draw.

        Without this, a uniform step over windows takes 1.4 times as long.
        """
        return self.replace(array=in_memory(self.array))

    def _places(self, envs: Array) -> Array:
        starts = iota(len(self.names))[:, None] * self.array.shape[1]
        return only(envs[None] != NOWHERE, starts + envs[None])

    def of(self, envs: Array) -> Self:
        """The cursors of these environments. Those of NOWHERE are the last one's."""
        envs = jnp.minimum(envs, self.array.shape[1] - 1)
        return self.replace(array=take(self.array.ravel(), self._places(envs)))

    def put(self, envs: Array, some: Self) -> Self:
        """The inverse of `of`, for distinct environments. NOWHERE is skipped."""
        flat = put(self.array.ravel(), self._places(envs), some.array)
        return self.replace(array=flat.reshape(self.array.shape))
