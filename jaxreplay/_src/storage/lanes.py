"""Steps from parallel environments. Each environment has a lane: a ring of rows.

               tail                                           head
                v                                              v
    | unused    | past | open  open  ----  open  open | waiting | unused    |

An example starts at one row, and needs some later rows and perhaps some earlier ones. So the
newest rows wait for their future, and the oldest close early, once their past is overwritten. In
between, the view can rule a row out. Lanes lie one after another in the table.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.layout import Ask, Layout, Placement
from jaxreplay._src.storage.ring import Kept, Ring
from jaxreplay._src.storage.table import Table
from jaxreplay._src.xla.arrays import NOWHERE, ceil_div, count, iota, only, take
from jaxreplay._src.xla.fusion import computed_once
from jaxreplay._src.xla.ordering import after


class Reach(NamedTuple):
    """Which rows an example needs, around its first."""

    past: int  # earlier ones, or as many as its episode has
    least_wait: int  # later ones, even if its episode ends
    most_wait: int  # later ones, while its episode runs
    span: int  # so many, from the first, give the example its priority
    stride: int  # a slot starts at every `stride`-th row


class Rows(NamedTuple):
    """What to append to the lanes. Every array has the leading axes `[time, env]`."""

    data: PyTree
    kept: Kept
    ends: Array  # the last row of an episode
    kind: Array | None = None
    each: int = 1  # rows for each step that was added; the first takes the step's priority


class View(struct.PyTreeNode):
    """Turns steps into rows, and rows into examples. `at` is a position in the lane `env`."""

    @property
    def reach(self) -> Reach:
        raise NotImplementedError

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, Rows]:
        raise NotImplementedError

    def ending(self, where: Array, kept: Kept, final_obs: PyTree) -> tuple[Self, Rows | None]:
        """The rows that end the running episodes, if any are needed."""
        return self, None

    def usable(self, lanes: "Lanes", env: Array, at: Array) -> Array | bool:
        """Whether the rows from `at` make an example, given that they are all there."""
        raise NotImplementedError

    def read(
        self, lanes: "Lanes", table: Table, env: Array, at: Array, valid: Array, ask: Ask
    ) -> tuple[PyTree, Any]:
        raise NotImplementedError

    def export(self) -> dict[str, Array]:
        return {}

    def restore(self, state: dict[str, Array]) -> Self:
        return self


class Lanes(Layout):
    episodes: Episodes
    view: View
    num_open: Array  # int32[]

    @classmethod
    def empty(cls, view: View, episodes: Episodes, length: int) -> Self:
        ring = Ring.empty(length, episodes.elapsed.shape)
        return cls(ring, episodes, view, jnp.zeros((), jnp.int32))

    @property
    def num_slots(self) -> int:
        return self.ring.head.shape[-1] * self.ring.length // self.view.reach.stride

    @property
    def size(self) -> Array:
        return self.num_open

    @property
    def population(self) -> Population:
        return Population(self.size, None)

    def row(self, env: Array, at: Array) -> Array:
        """The table's row for a position that may be up to one turn out of range."""
        return env * self.ring.length + self.ring.wrap(at)

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The lane and the position at which each slot starts."""
        row, length = slots * self.view.reach.stride, jnp.int32(self.ring.length)
        return lax.div(row, length), lax.rem(row, length)

    def depth(self, env: Array, at: Array) -> Array:
        assert self.episodes.depth is not None
        return take(self.episodes.depth, self.row(env, at)).astype(jnp.int32)

    def kind(self, env: Array, at: Array) -> Array:
        assert self.episodes.kind is not None
        return take(self.episodes.kind, self.row(env, at))

    def past(self, env: Array, at: Array) -> Array | int:
        """How many earlier rows the example needs."""
        return self.view.reach.past and jnp.minimum(self.depth(env, at), self.view.reach.past)

    def _waiting(self, env: Array) -> Array | int:
        """How many of a lane's newest rows still lack their future."""
        least, most = self.view.reach.least_wait, self.view.reach.most_wait
        return most if least == most else jnp.minimum(take(self.episodes.elapsed, env), most)

    def _is_open(self, env: Array, at: Array) -> Array:
        ring = self.ring.of(env)
        age = ring.age(at)
        whole = (age >= self._waiting(env)) & (age + self.past(env, at) < ring.held)
        return whole & self.view.usable(self, env, at)

    def is_open(self, slots: Array) -> Array:
        return self._is_open(*self.locate(slots))

    def lap(self, slots: Array) -> Array:
        env, at = self.locate(slots)
        return self.ring.of(env).lap(at)

    def age(self, slots: Array) -> Array:
        env, at = self.locate(slots)
        return self.ring.of(env).age(at)

    def rows(self, slots: Array) -> Array:
        env, at = self.locate(slots[:, None])
        return self.row(env, at + iota(self.view.reach.span)[None])

    def read(self, table: Table, slots: Array, valid: Array, ask: Ask) -> tuple[PyTree, Any]:
        return self.view.read(self, table, *self.locate(slots), valid, ask)

    def place(self, items: PyTree, shape: Shape, mask: Array | None) -> Placement:
        if len(shape) == 1:
            items, shape = jax.tree.map(lambda x: x[None], items), (1, *shape)
        view, rows = self.view.rows(items, Kept.of(mask, shape))
        return self.replace(view=view).append(rows)

    def end_episodes(self, where: Array, final_obs: PyTree) -> Placement:
        running = where & (self.episodes.elapsed > 0)
        view, rows = self.view.ending(where, Kept.of(running, (1, *where.shape)), final_obs)
        if rows is not None:
            return self.replace(view=view).append(rows)
        newest = only(running, self.row(self._envs[0], self.ring.head - 1))
        new = self.replace(view=view, episodes=self.episodes.cut(where, newest))
        if view.reach.least_wait == view.reach.most_wait:
            return Placement(new, Changes())
        new, opened, covers = new._open(self._waiting(self._envs), 0)
        return Placement(new, Changes(opened=opened, delay=Delay(newest[:0], covers)))

    def append(self, new: Rows) -> Placement:
        env, time, total = self._envs, len(new.ends), new.kept.total[None]
        closed = self._closed_by(total, time)
        at, lasts = self.ring.of(env).place(new.kept.before, total)
        rows = after(only(new.kept.flags & lasts, self.row(env, at)), closed)
        lanes = self.replace(
            ring=self.ring.advance(new.kept.total),
            episodes=self.episodes.record(rows, new.kept, new.ends, new.kind),
            num_open=self.num_open - count(closed != NOWHERE),
        )
        lanes, opened, covers = lanes._open(total + self._waiting(env), time)
        changes = Changes(closed, opened, delay=Delay(rows[:: new.each].ravel(), covers))
        return Placement(lanes, changes, rows, new.data)

    @property
    def _envs(self) -> Array:
        return iota(self.ring.head.size)[None]

    def _starts(self, first: Array, span: int) -> Array:
        """The distinct positions that start a slot among `span` from `first`, and maybe more."""
        stride = self.view.reach.stride
        n = ceil_div(min(span, self.ring.length), stride)
        return self.ring.wrap(ceil_div(first, stride)[None] * stride + iota(n)[:, None] * stride)

    def _slots(self, flags: Array, at: Array) -> Array:
        return only(flags, self.row(self._envs, at) // self.view.reach.stride).ravel()

    def _closed_by(self, total: Array, time: int) -> Array:
        """The open slots that lose a row when each lane takes `total` more, at most `time`."""
        env, at = self._envs, self._starts(self.ring.tail, time + self.view.reach.past)
        loses = self.ring.of(env).age(at) + self.past(env, at) + total >= self.ring.length
        return computed_once(self._slots(self._is_open(env, at) & loses, at))

    def _open(self, recent: Array | int, time: int) -> tuple[Self, Array, Array]:
        """Open what is drawable among the `recent` newest rows, after a write of `time` rows."""
        env, reach = self._envs, self.view.reach
        oldest = min(time + reach.most_wait, self.ring.length)
        at = self._starts(self.ring.wrap(self.ring.head - oldest), oldest - reach.least_wait)
        opens = self._is_open(env, at) & (self.ring.of(env).age(at) < recent)
        covers = self.row(env[..., None], at[..., None] + iota(reach.span)[None, None])
        new = self.replace(num_open=self.num_open + count(opens))
        return new, self._slots(opens, at), covers.reshape(-1, reach.span)

    def clear(self, where: Array) -> Self:
        # Episodes run on. The head skips to a slot's start, so that the next step begins one.
        ring = self.ring.advance(jnp.where(where, -self.ring.head % self.view.reach.stride, 0))
        return self.replace(ring=ring.clear(where), num_open=jnp.where(where, 0, self.num_open))

    def export(self) -> dict[str, Array]:
        return (
            {"size": self.size} | self.ring.export() | self.episodes.export() | self.view.export()
        )

    def restore(self, state: dict[str, Array]) -> Self:
        parts = self.ring.restore(state), self.episodes.restore(state), self.view.restore(state)
        return type(self)(*parts, state["size"])
