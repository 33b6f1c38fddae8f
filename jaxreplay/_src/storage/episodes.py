"""Where the episodes in the lanes begin and end."""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.storage.ring import Kept
from jaxreplay._src.xla.arrays import put

# The kinds of row in a transition buffer. The values are part of the checkpoint format.
ORDINARY, TERMINAL, OBS_ONLY = 0, 1, 2


class Episodes(struct.PyTreeNode):
    """Counts stop at `horizon`, since no example reaches further."""

    elapsed: Array  # int32[env]: the rows of the running episode
    depth: Array | None  # uint[rows]: how many rows of its episode come before each
    kind: Array | None  # uint8[rows]
    horizon: int = struct.field(pytree_node=False)

    @classmethod
    def empty(cls, rows: int, num_envs: int, horizon: int, depth: bool, kind: bool) -> Self:
        return cls(
            jnp.zeros(num_envs, jnp.int32),
            jnp.zeros(rows, jnp.uint8 if horizon < 2**8 else jnp.uint32) if depth else None,
            jnp.zeros(rows, jnp.uint8) if kind else None,
            horizon,
        )

    def record(self, rows: Array, kept: Kept, ends: Array, kind: Array | None) -> Self:
        """Take in newly written `[time, env]` rows. `ends` marks the last of each episode."""
        depth, elapsed = (
            jnp.minimum(x, self.horizon) for x in kept.run_lengths(ends, self.elapsed)
        )
        return self.replace(
            elapsed=elapsed,
            depth=None if self.depth is None else put(self.depth, rows, depth),
            kind=None if self.kind is None else put(self.kind, rows, kind),
        )

    def cut(self, where: Array, newest: Array) -> Self:
        """End the running episodes at their `newest` rows, which no observation will follow."""
        kind = None if self.kind is None else put(self.kind, newest, OBS_ONLY)
        return self.replace(elapsed=jnp.where(where, 0, self.elapsed), kind=kind)

    def export(self) -> dict[str, Array]:
        state = {"elapsed": self.elapsed, "depth": self.depth, "kind": self.kind}
        return {name: x for name, x in state.items() if x is not None}

    def restore(self, state: dict[str, Array]) -> Self:
        return self.replace(
            elapsed=state["elapsed"], depth=state.get("depth"), kind=state.get("kind")
        )
