"""Where the episodes in the lanes begin and end."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.arrays import NOWHERE, count, iota, only, put, sums_before, take

# The kinds of row in a transition buffer. The values are part of the checkpoint format.
ORDINARY, TERMINAL, OBS_ONLY = 0, 1, 2
_KIND_BITS = 2


def is_last(kind: Any, keep_final_obs: bool) -> Any:
    """Whether a row of this kind is the last of its episode, in a JAX or a NumPy array."""
    return kind == OBS_ONLY if keep_final_obs else kind != ORDINARY


class Marks(struct.PyTreeNode):
    """Each row's kind and episode, and each episode's last row. So two reads find a row's end.

    A lane numbers its episodes modulo its length, since it cannot hold more of them than that.
    """

    marks: Array  # uint32[rows]: the episode's number, and then the kind
    last: Array  # int32[rows]: by lane and number, the last row of an episode that has ended
    running: Array  # int32[env]: the number of the running episode, or else of the next
    length: int = struct.field(pytree_node=False)  # of a lane

    @classmethod
    def empty(cls, rows: int, num_envs: int) -> Self:
        last, running = (jnp.zeros(n, jnp.int32) for n in (rows, num_envs))
        return cls(jnp.zeros(rows, jnp.uint32), last, running, rows // num_envs)

    def record(self, rows: Array, ends: Array, kind: Array) -> Self:
        """Take in `[time, env]` rows, which are NOWHERE if skipped or already overwritten."""
        length, ends = jnp.int32(self.length), ends & (rows != NOWHERE)
        number = lax.rem(self.running[None] + sums_before(ends), length)
        marks = number.astype(jnp.uint32) << _KIND_BITS | kind.astype(jnp.uint32)
        lane_start = rows - lax.rem(rows, length)
        return self.replace(
            marks=put(self.marks, rows, marks),
            last=put(self.last, only(ends, lane_start + number), rows),
            running=lax.rem(self.running + count(ends, 0), length),
        )

    def kind(self, rows: Array) -> Array:
        return take(self.marks, rows) & (2**_KIND_BITS - 1)

    def episode(self, rows: Array) -> Array:
        return (take(self.marks, rows) >> _KIND_BITS).astype(jnp.int32)

    def last_row(self, env: Array, rows: Array, elapsed: Array) -> Array:
        """The last row of each one's episode, or NOWHERE if that is still running."""
        number = self.episode(rows)
        runs = (number == take(self.running, env)) & (take(elapsed, env) > 0)
        return only(~runs, take(self.last, env * self.length + number))


class Episodes(struct.PyTreeNode):
    """Counts the rows of episodes.

    No example reaches further than `horizon` rows. So a larger count keeps only its remainder by
    `period`, and fits a small integer.
    """

    elapsed: Array  # int32[env]: the rows of the running episode
    depth: Array | None  # uint[rows]: how many rows of its episode come before each
    marks: Marks | None
    horizon: int = struct.field(pytree_node=False)
    period: int = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, rows: int, num_envs: int, horizon: int, *, period: int = 1, depth: bool, marks: bool
    ) -> Self:
        return cls(
            jnp.zeros(num_envs, jnp.int32),
            jnp.zeros(rows, jnp.uint8 if horizon + period <= 2**8 else jnp.uint32)
            if depth
            else None,
            Marks.empty(rows, num_envs) if marks else None,
            horizon,
            period,
        )

    def _capped(self, n: Array) -> Array:
        beyond = (n - self.horizon) % self.period if self.period > 1 else 0
        return jnp.minimum(n, self.horizon + beyond)

    def record(self, rows: Array, kept: Kept, ends: Array, kind: Array | None) -> Self:
        """Take in newly written `[time, env]` rows. `ends` marks the last of each episode."""
        depth, elapsed = map(self._capped, kept.run_lengths(ends, self.elapsed))
        new = self.replace(elapsed=elapsed)
        if self.depth is not None:
            new = new.replace(depth=put(self.depth, rows, depth))
        if self.marks is not None and kind is not None:
            new = new.replace(marks=self.marks.record(rows, ends, kind))
        return new

    def cut(self, where: Array, newest: Array) -> Self:
        """End the running episodes at their `newest` rows, which no observation will follow."""
        new = self.replace(elapsed=jnp.where(where, 0, self.elapsed))
        if self.marks is None:
            return new
        kind = jnp.full_like(newest[None], OBS_ONLY)
        return new.replace(marks=self.marks.record(newest[None], where[None], kind))

    def export(self) -> dict[str, Array]:
        state = {"elapsed": self.elapsed}
        if self.depth is not None:
            state["depth"] = self.depth
        if self.marks is not None:
            state["kind"] = self.marks.kind(iota(self.marks.marks.size)).astype(jnp.uint8)
        return state

    def restore(self, state: dict[str, Array], history: Array, ends: Array | None) -> Self:
        """`history` is `[time, env]` rows. If rows have kinds, `ends` marks each episode's last."""
        marks = None
        if ends is not None:
            empty = Marks.empty(history.size, history.shape[1])
            marks = empty.record(history, ends, take(state["kind"], history))
        return self.replace(elapsed=state["elapsed"], depth=state.get("depth"), marks=marks)
