"""Steps from parallel environments. Each environment has a lane: a ring of rows.

               tail                                           head
                v                                              v
    | unused    | past | open  open  ----  open  open | waiting | unused    |

An example starts at one row, and needs some later rows and perhaps some earlier ones. So the
newest rows wait for their future, and the oldest close early, once their past is overwritten. In
between, the view can rule a row out. Lanes lie one after another in the table.
"""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.layout import Ask, Layout, Placement
from jaxreplay._src.storage.ring import Kept, Ring
from jaxreplay._src.storage.table import Table
from jaxreplay._src.storage.view import Rows, View
from jaxreplay._src.xla.arrays import NOWHERE, ceil_div, count, iota, only, take
from jaxreplay._src.xla.fusion import computed_once, on_one_thread
from jaxreplay._src.xla.ordering import after


class Lanes(Layout):
    episodes: Episodes
    view: Any  # a View
    num_open: Array  # int32[env]

    @classmethod
    def empty(cls, view: View, episodes: Episodes, length: int) -> Self:
        ring = Ring.empty(length, episodes.elapsed.shape)
        return cls(ring, episodes, view, jnp.zeros_like(ring.head))

    @property
    def num_slots(self) -> int:
        return self.ring.head.shape[-1] * self.ring.length // self.view.reach.stride

    @property
    def size(self) -> Array:
        return self.num_open.sum(-1, dtype=jnp.int32)

    @property
    def population(self) -> Population:
        stride = self.view.reach.stride
        tail = self.ring.tail
        first = lax.div(self.ring.wrap(tail + self._to_start(tail)), jnp.int32(stride))
        return Population(self.size, self.num_open, first, self.view.reach.gaps)

    def row(self, env: Array, at: Array) -> Array:
        """The table's row for a position that may be up to one turn out of range."""
        return env * self.ring.length + self.ring.wrap(at)

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The lane and the position at which each slot starts."""
        row, length = slots * self.view.reach.stride, jnp.int32(self.ring.length)
        return lax.div(row, length), lax.rem(row, length)

    def depth(self, env: Array, at: Array) -> Array:
        assert self.episodes.depth is not None
        return on_one_thread(take(self.episodes.depth, self.row(env, at)).astype(jnp.int32))

    def kind(self, env: Array, at: Array) -> Array:
        assert self.episodes.marks is not None
        return self.episodes.marks.kind(self.row(env, at))

    def same_episode(self, env: Array, at: Array, later: Array | int) -> Array:
        """Whether the row so many `later`, within an example's reach, is of the same episode."""
        return (self.depth(env, at + later) >= later) & (self.ring.of(env).age(at) >= later)

    def steps_left(self, env: Array, at: Array) -> Array:
        """How many later rows of the same episode are stored."""
        assert self.episodes.marks is not None
        row = self.row(env, at)
        last = self.episodes.marks.last_row(env, row, self.episodes.elapsed)
        return jnp.where(last == NOWHERE, self.ring.of(env).age(at), self.ring.wrap(last - row))

    def past(self, env: Array, at: Array) -> Array | int:
        """How many earlier rows the example needs."""
        return self.view.reach.past and jnp.minimum(self.depth(env, at), self.view.reach.past)

    def _waiting(self, env: Array) -> Array | int:
        """How many of a lane's newest rows still lack their future."""
        future = self.view.reach.future
        return (
            jnp.minimum(take(self.episodes.elapsed, env), future) if self.view.reach.cut else future
        )

    def _is_open(self, env: Array, at: Array, age: Array) -> Array:
        held = take(self.ring.held, env)
        whole = (age >= self._waiting(env)) & (age + self.past(env, at) < held)
        return whole & self.view.usable(self, env, at)

    def is_open(self, slots: Array) -> Array:
        return self._is_open(*self.locate(slots), self.age(slots))

    def lap(self, slots: Array) -> Array:
        env, at = self.locate(slots)
        return self.ring.of(env).lap(at)

    def age(self, slots: Array) -> Array:
        env, at = self.locate(slots)
        return self.ring.of(env).age(at)

    def rows(self, slots: Array) -> Array:
        (env, at), reach = self.locate(slots[:, None]), self.view.reach
        later = iota(reach.span)[None]
        own = self.same_episode(env, at, later) if reach.cut and reach.span > 1 else True
        return only((slots != NOWHERE)[:, None] & own, self.row(env, at + later))

    def history(self) -> Array:
        nth = iota(self.ring.length)[:, None]
        return only(nth < self.ring.held[None], self.row(self._envs, self.ring.tail[None] + nth))

    def contents(self, table: Table) -> tuple[PyTree, Array]:
        return self.view.as_added(self, *super().contents(table))

    def read(self, table: Table, slots: Array, valid: Array, ask: Ask) -> tuple[PyTree, Any]:
        return self.view.read(self, table, *self.locate(slots), valid, ask)

    def place(self, items: PyTree, shape: Shape, mask: Array | None, offered: Any) -> Placement:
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
        if not view.reach.cut:
            return Placement(new, Changes())
        return Placement(*new._open(self._waiting(self._envs), 0, newest[:0]))

    def append(self, new: Rows) -> Placement:
        env, time, total = self._envs, len(new.ends), new.kept.total[None]
        closed = self._closed_by(total, time)
        at, lasts = self.ring.of(env).place(new.kept.before, total)
        rows = after(only(new.kept.flags & lasts, self.row(env, at)), closed)
        lanes = self.replace(
            ring=self.ring.advance(new.kept.total),
            episodes=self.episodes.record(rows, new.kept, new.ends, new.kind),
            num_open=self.num_open - count(closed.reshape(-1, env.size) != NOWHERE, 0),
        )
        lanes, changes = lanes._open(total + self._waiting(env), time, rows[:: new.each].ravel())
        return Placement(lanes, changes._replace(closed=closed), rows, new.data)

    @property
    def _envs(self) -> Any:
        return np.arange(self.ring.head.size, dtype=np.int32)[None]

    def _to_start(self, at: Array) -> Array | int:
        """How far it is to the next slot's start."""
        stride = self.view.reach.stride
        return lax.rem(self.ring.length - at, jnp.int32(stride)) if stride > 1 else 0

    def _starts(self, back: Array | int, span: int) -> tuple[Array, Array]:
        """The positions that start a slot among `span` from `back` before the head, and maybe more.

        Also their ages, which are negative past the head.
        """
        stride, head = self.view.reach.stride, self.ring.head[None]
        n = ceil_div(min(span, self.ring.length), stride)
        back -= self._to_start(self.ring.wrap(head - back)) + iota(n)[:, None] * stride
        return self.ring.wrap(head - back), back - 1

    def _slots(self, flags: Array, at: Array) -> Array:
        rows = self._envs * self.ring.length + at
        return only(flags, lax.div(rows, jnp.int32(self.view.reach.stride))).ravel()

    def _closed_by(self, total: Array, time: int) -> Array:
        """The open slots that lose a row when each lane takes `total` more, at most `time`."""
        env, (at, age) = self._envs, self._starts(self.ring.held[None], time + self.view.reach.past)
        loses = age + self.past(env, at) + total >= self.ring.length
        return computed_once(self._slots(self._is_open(env, at, age) & loses, at))

    def _open(self, recent: Array | int, time: int, written: Array) -> tuple[Self, Changes]:
        """Open what is drawable among the `recent` newest rows, after a write of `time` rows."""
        env, reach = self._envs, self.view.reach
        oldest = min(time + reach.future, self.ring.length)
        ready = oldest if reach.cut else oldest - reach.future
        at, age = self._starts(oldest, ready)
        opens = self._is_open(env, at, age) & (age < recent)

        later = iota((len(at) - 1) * reach.stride + reach.span)[:, None]
        covered, depth = lax.rem(at[:1] + later, jnp.int32(self.ring.length)), None
        if reach.cut and reach.span > 1:
            depth = jnp.where(later < oldest, self.depth(env, covered), -1)
        delay = Delay(written, self.row(env, covered), reach.stride, reach.span, depth)
        new = self.replace(num_open=self.num_open + count(opens, 0))
        return new, Changes(opened=self._slots(opens, at), delay=delay)

    def clear(self, where: Array) -> Self:
        # Episodes run on. The head skips to a slot's start, so that the next step begins one.
        ring = self.ring.advance(jnp.where(where, self._to_start(self.ring.head), 0))
        return self.replace(ring=ring.clear(where), num_open=jnp.where(where, 0, self.num_open))

    def export(self) -> dict[str, Array]:
        return self.ring.export() | self.episodes.export() | self.view.export()

    def restore(self, state: dict[str, Array]) -> Self:
        new = self.replace(ring=self.ring.restore(state), view=self.view.restore(state))
        history, ends = new.history(), None
        if self.episodes.marks is not None:
            ends = self.view.ends(take(state["kind"], history))
        new = new.replace(episodes=self.episodes.restore(state, history, ends))
        is_open = new.is_open(iota(new.num_slots)).reshape(new.ring.head.size, -1)
        return new.replace(num_open=count(is_open, 1))
