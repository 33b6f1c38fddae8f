"""Where the episodes in the lanes begin and end."""

from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.storage.cursors import Cursors
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take
from jaxreplay._src.xla.sums import count, sums_before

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

    # uint32[2 * rows]. The first half has each row's episode number, and then its kind. The second
    # has, by lane and number, the last row of an episode that has ended. One write serves both.
    words: Array
    length: int = struct.field(pytree_node=False)  # of a lane

    @classmethod
    def empty(cls, rows: int, num_envs: int) -> Self:
        return cls(jnp.zeros(2 * rows, jnp.uint32), rows // num_envs)

    @property
    def rows(self) -> int:
        return self.words.size // 2

    def record(self, running: Array, rows: Array, ends: Array, kind: Array) -> tuple[Self, Array]:
        """Take in `[time, env]` rows, which are NOWHERE if skipped or already overwritten.

        `running` is the cursor of that name, whose new value is returned too.
        """
        length, ends = jnp.int32(self.length), ends & (rows != NOWHERE)
        number = lax.rem(running[None] + sums_before(ends), length)
        marks = number.astype(jnp.uint32) << _KIND_BITS | kind.astype(jnp.uint32)
        lasts = jnp.where(ends, self.rows + rows - lax.rem(rows, length) + number, -1)
        # They are unsigned, since at the largest capacity NOWHERE would lie within the array.
        places = jnp.stack([jnp.where(rows == NOWHERE, -1, rows), lasts]).astype(jnp.uint32)
        values = jnp.stack([marks, rows.astype(jnp.uint32)])
        new = self.replace(words=put(self.words, places, values))
        return new, lax.rem(running + count(ends, 0), length)

    def kind(self, rows: Array) -> Array:
        return take(self.words, rows) & (2**_KIND_BITS - 1)

    def episode(self, rows: Array) -> Array:
        return (take(self.words, rows) >> _KIND_BITS).astype(jnp.int32)

    def last_row(self, env: Array, rows: Array, cursors: Cursors) -> Array:
        """The last row of each one's episode, or NOWHERE if that is still running."""
        number = self.episode(rows)
        runs = (number == take(cursors["running"], env)) & (take(cursors["elapsed"], env) > 0)
        return only(
            ~runs, take(self.words, self.rows + env * self.length + number).astype(jnp.int32)
        )


class Episodes(struct.PyTreeNode):
    """Counts the rows of episodes. Its methods keep the cursors "elapsed" and "running" too.

    No example reaches further than `horizon` rows. So a larger count keeps only its remainder by
    `period`, and fits a small integer.
    """

    depth: Array | None  # uint[rows]: how many rows of its episode come before each
    marks: Marks | None
    horizon: int = struct.field(pytree_node=False)
    period: int = struct.field(pytree_node=False)

    @classmethod
    def empty(
        cls, rows: int, num_envs: int, horizon: int, *, period: int = 1, depth: bool, marks: bool
    ) -> Self:
        return cls(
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

    def record(
        self, cursors: Cursors, rows: Array, kept: Kept, ends: Array, kind: Array | None
    ) -> tuple[Self, Cursors]:
        """Take in newly written `[time, env]` rows. `ends` marks the last of each episode."""
        depth, elapsed = map(self._capped, kept.run_lengths(ends, cursors["elapsed"]))
        new = self if self.depth is None else self.replace(depth=put(self.depth, rows, depth))
        return new._marked(cursors.set(elapsed=elapsed), rows, ends, kind)

    def cut(self, cursors: Cursors, where: Array, newest: Array) -> tuple[Self, Cursors]:
        """End the running episodes at their `newest` rows, which no observation will follow."""
        cursors = cursors.set(elapsed=jnp.where(where, 0, cursors["elapsed"]))
        kind = jnp.full_like(newest[None], OBS_ONLY)
        return self._marked(cursors, newest[None], where[None], kind)

    def _marked(
        self, cursors: Cursors, rows: Array, ends: Array, kind: Array | None
    ) -> tuple[Self, Cursors]:
        if self.marks is None or kind is None:
            return self, cursors
        marks, running = self.marks.record(cursors["running"], rows, ends, kind)
        return self.replace(marks=marks), cursors.set(running=running)

    def export(self) -> dict[str, Array]:
        state = {} if self.depth is None else {"depth": self.depth}
        if self.marks is not None:
            state["kind"] = self.marks.kind(iota(self.marks.rows)).astype(jnp.uint8)
        return state

    def restore(
        self,
        cursors: Cursors,
        state: dict[str, Array],
        history: Array,
        ends: Callable[[Array], Array],
    ) -> tuple[Self, Cursors]:
        """`history` is the held `[time, env]` rows. `ends` says which kinds end an episode."""
        new = self.replace(depth=state.get("depth"))
        if self.marks is None:
            return new, cursors
        kind = take(state["kind"], history)
        new = new.replace(marks=Marks.empty(history.size, history.shape[1]))
        return new._marked(cursors, history, ends(kind), kind)
