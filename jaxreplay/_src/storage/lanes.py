"""Steps from parallel environments. Each environment has a lane: a ring of rows.

               tail                                           head
                v                                              v
    | unused    | past | open  open  ----  open  open | waiting | unused    |

An example starts at one row, and needs some later rows and perhaps some earlier ones. So the
newest rows cannot be drawn yet, and the oldest no longer once their earlier rows are overwritten.
In between, the view can rule a row out. Lanes lie one after another in the table.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.layout import Layout, Placement, Reach, ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept, Ring
from jaxreplay._src.xla.arrays import NOWHERE, ceil_div, count, iota, only, put, take


class NewRows(NamedTuple):
    """What to append to the lanes. Every array has the leading axes `[time, env]`."""

    data: PyTree
    kept: Kept
    ends: Array  # whether the row is the last of its episode
    kind: Array | None = None  # for transitions
    each: int = 1  # rows for each step that was added; the first takes the step's priority


class View(struct.PyTreeNode):
    """Turns steps into rows, and rows into examples. `at` is a position in the lane `env`."""

    resetting: Array | None  # bool[env]: whether the next step is a dummy

    @property
    def reach(self) -> Reach:
        raise NotImplementedError

    def rows(self, steps: PyTree, kept: Kept) -> tuple[Self, NewRows]:
        raise NotImplementedError

    def ending(self, where: Array, kept: Kept, final_obs: PyTree) -> tuple[Self, NewRows | None]:
        """The rows that end the running episodes, if any are needed."""
        return self, None

    def dummies(self, done: Array, kept: Kept) -> tuple[Self, Array]:
        """Under "next_step", which of `[time, env]` steps are dummies, given their flags.

        The step after an episode's end is a dummy, and its flags are ignored. So among consecutive
        flagged steps, real and dummy ones alternate.
        """
        assert self.resetting is not None
        before, last = kept.run_lengths(~done, self.resetting.astype(jnp.int32))
        return self.replace(resetting=last % 2 == 1), before % 2 == 1

    def ends(self, kind: Array) -> Array:
        """Which kinds of row are the last of an episode. Asked only if rows have kinds."""
        raise NotImplementedError

    def usable(self, lanes: "Lanes", env: Array, at: Array) -> Array | bool:
        """Whether the rows from `at` make an example, given that they are all there."""
        raise NotImplementedError

    def read(
        self,
        lanes: "Lanes",
        table: Table,
        env: Array,
        at: Array,
        valid: Array,
        options: ReadOptions,
    ) -> tuple[PyTree, Any]:
        raise NotImplementedError

    def as_added(self, lanes: "Lanes", data: PyTree, held: Array) -> tuple[PyTree, Array]:
        """The lanes' history as the steps and the mask that `add` would take."""
        return data, held

    def export(self) -> dict[str, Array]:
        return {}

    def restore(self, state: dict[str, Array]) -> Self:
        return self


class Lanes(Layout):
    episodes: Episodes
    view: Any  # a View
    num_open: Array  # int32[env]
    # Only during `within`: int32[env], the lanes to which the arrays with that axis belong.
    chosen: Array | None = None

    @classmethod
    def empty(cls, view: View, episodes: Episodes, length: int) -> Self:
        ring = Ring.empty(length, episodes.elapsed.shape)
        return cls(ring, episodes, view, jnp.zeros_like(ring.head))

    @property
    def reach(self) -> Reach:
        return self.view.reach

    @property
    def num_slots(self) -> int:
        return self.ring.head.shape[-1] * self.ring.length // self.reach.stride

    @property
    def size(self) -> Array:
        return self.num_open.sum(-1, dtype=jnp.int32)

    @property
    def population(self) -> Population:
        stride = self.reach.stride
        tail = self.ring.tail
        first = lax.div(self.ring.wrap(tail + self._to_start(tail)), jnp.int32(stride))
        counts, gaps = self.num_open, self.reach.gaps
        return Population(self.num_slots, self.size, counts, first, gaps, self.is_open, self.age)

    def row(self, env: Array, at: Array) -> Array:
        """The table's row for a position that may be up to one turn out of range."""
        return self._first_row(env) + self.ring.wrap(at)

    def _first_row(self, env: Array) -> Array:
        return (env if self.chosen is None else take(self.chosen, env)) * self.ring.length

    def slot_at(self, env: Array, age: Array) -> Array:
        """The slot that starts at that age, whether or not it is open, or -1 if there is none."""
        row, stride = self.row(env, take(self.ring.head, env) - 1 - age), self.reach.stride
        exists = (env >= 0) & (env < self.ring.head.size) & (age >= 0) & (age < self.ring.length)
        return jnp.where(exists & (row % stride == 0), row // stride, -1)

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The lane and the position at which each slot starts."""
        row, length = slots * self.reach.stride, jnp.int32(self.ring.length)
        return lax.div(row, length), lax.rem(row, length)

    def depth(self, env: Array, at: Array) -> Array:
        """How many rows of its episode come before each row, up to an example's reach."""
        assert self.episodes.depth is not None
        return take(self.episodes.depth, self.row(env, at)).astype(jnp.int32)

    def kind(self, env: Array, at: Array) -> Array:
        assert self.episodes.marks is not None
        return self.episodes.marks.kind(self.row(env, at))

    def same_episode(self, env: Array, at: Array, later: Array | int) -> Array:
        """Whether the row at `at + later` is of the same episode. It must be within reach."""
        return (self.depth(env, at + later) >= later) & (self.ring.of(env).age(at) >= later)

    def steps_left(self, env: Array, at: Array) -> Array:
        """How many later rows of the same episode are stored."""
        assert self.episodes.marks is not None
        row = self.row(env, at)
        last = self.episodes.marks.last_row(env, row, self.episodes.elapsed)
        return jnp.where(last == NOWHERE, self.ring.of(env).age(at), self.ring.wrap(last - row))

    def past(self, env: Array, at: Array) -> Array | int:
        """How many earlier rows the example needs."""
        return self.reach.past and jnp.minimum(self.depth(env, at), self.reach.past)

    def _waiting(self, env: Array) -> Array | int:
        """How many of a lane's newest rows wait for later rows before they can be drawn."""
        future = self.reach.future
        return jnp.minimum(take(self.episodes.elapsed, env), future) if self.reach.cut else future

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
        (env, at), reach = self.locate(slots[:, None]), self.reach
        later = iota(reach.span)[None]
        own = self.same_episode(env, at, later) if reach.cut and reach.span > 1 else True
        return only((slots != NOWHERE)[:, None] & own, self.row(env, at + later))

    def history(self) -> Array:
        nth = iota(self.ring.length)[:, None]
        return only(nth < self.ring.held[None], self.row(self._envs, self.ring.tail[None] + nth))

    def contents(self, table: Table) -> tuple[PyTree, Array]:
        return self.view.as_added(self, *super().contents(table))

    def read(
        self, table: Table, slots: Array, valid: Array, options: ReadOptions
    ) -> tuple[PyTree, Any]:
        return self.view.read(self, table, *self.locate(slots), valid, options)

    def place(self, items: PyTree, shape: Shape, mask: Array | None, priorities: Any) -> Placement:
        if len(shape) == 1:
            items, shape = jax.tree.map(lambda x: x[None], items), (1, *shape)
        view, rows = self.view.rows(items, Kept.of(mask, shape))
        return self.replace(view=view).append(rows)

    def place_in(self, envs: Array, items: PyTree, shape: Shape, mask: Array) -> Placement:
        """`place` for the lanes `envs`, which are distinct, or NOWHERE and masked out."""
        return self.within(envs, lambda some: some.place(items, shape, mask, None))

    def within(self, envs: Array, write: Callable[["Lanes"], Placement]) -> Placement:
        """Make a `write` to the lanes `envs`, as if there were no others."""
        cursors = jax.tree.map(lambda x: take(x, envs), self._cursors)
        some = self._with_cursors(*cursors).replace(chosen=jnp.where(envs == NOWHERE, 0, envs))
        placed: Any = write(some)
        cursors = jax.tree.map(lambda x, y: put(x, envs, y), self._cursors, placed.layout._cursors)
        lanes = placed.layout._with_cursors(*cursors).replace(chosen=None)
        return placed._replace(layout=lanes, changes=placed.changes._replace(lanes=envs))

    @property
    def _cursors(self) -> tuple[Any, ...]:
        """Everything that has an element for each environment."""
        episodes = self.episodes
        running = None if episodes.marks is None else episodes.marks.running
        return self.ring, self.num_open, self.view.resetting, episodes.elapsed, running

    def _with_cursors(self, *cursors: Any) -> Self:
        ring, num_open, resetting, elapsed, running = cursors
        marks = self.episodes.marks and self.episodes.marks.replace(running=running)
        episodes = self.episodes.replace(elapsed=elapsed, marks=marks)
        view = self.view.replace(resetting=resetting)
        return self.replace(ring=ring, num_open=num_open, view=view, episodes=episodes)

    def end_episodes(self, where: Array, final_obs: PyTree) -> Placement:
        where = jnp.broadcast_to(where, self.ring.head.shape)
        running = where & (self.episodes.elapsed > 0)
        view, rows = self.view.ending(where, Kept.of(running, (1, *where.shape)), final_obs)
        if rows is not None:
            return self.replace(view=view).append(rows)
        newest = only(running, self.row(self._envs[0], self.ring.head - 1))
        new = self.replace(view=view, episodes=self.episodes.cut(where, newest))
        if not view.reach.cut:
            return Placement(new, Changes())
        return Placement(*new._open(self._waiting(self._envs), 0, newest[:0]))

    def append(self, new: NewRows) -> Placement:
        env, time, total = self._envs, len(new.ends), new.kept.total[None]
        ring, closed = self.ring.after(self._closed_by(total, time))
        at, survives = ring.of(env).place(new.kept.before, total)
        rows = only(new.kept.flags & survives, self.row(env, at))
        lanes = self.replace(
            ring=self.ring.advance(new.kept.total),
            episodes=self.episodes.record(rows, new.kept, new.ends, new.kind),
            num_open=self.num_open - count(closed.reshape(-1, env.size) != NOWHERE, 0),
        )
        lanes, changes = lanes._open(total + self._waiting(env), time, rows[:: new.each].ravel())
        return Placement(lanes, changes._replace(closed=closed), rows, new.data)

    @property
    def _envs(self) -> Any:
        """int32[1, env]: every environment, to broadcast against `[time, env]` arrays."""
        return np.arange(self.ring.head.size, dtype=np.int32)[None]

    def _to_start(self, at: Array) -> Array | int:
        """How far it is to the next slot's start."""
        stride = self.reach.stride
        return lax.rem(self.ring.length - at, jnp.int32(stride)) if stride > 1 else 0

    def _starts(self, back: Array | int, span: int) -> tuple[Array, Array]:
        """The first rows of the slots in a stretch of each lane, and their ages, as `[n, env]`.

        The stretch begins `back` rows before the head and has `span` rows. The result may go a
        little beyond it. A position past the head has a negative age.
        """
        stride, head = self.reach.stride, self.ring.head[None]
        n = ceil_div(min(span, self.ring.length), stride)
        back -= self._to_start(self.ring.wrap(head - back)) + iota(n)[:, None] * stride
        return self.ring.wrap(head - back), back - 1

    def _slots(self, flags: Array, at: Array) -> Array:
        """The flat slots that start at the `[n, env]` positions `at`; NOWHERE unless `flags`."""
        rows = self._first_row(self._envs) + at
        return only(flags, lax.div(rows, jnp.int32(self.reach.stride))).ravel()

    def _closed_by(self, total: Array, time: int) -> Array:
        """The open slots that lose a row when each lane takes `total` more, at most `time`."""
        env, (at, age) = self._envs, self._starts(self.ring.held[None], time + self.reach.past)
        loses = age + self.past(env, at) + total >= self.ring.length
        return self._slots(self._is_open(env, at, age) & loses, at)

    def _open(self, recent: Array | int, time: int, written: Array) -> tuple[Self, Changes]:
        """Open what is drawable among the `recent` newest rows, after a write of `time` rows."""
        env, reach = self._envs, self.reach
        oldest = min(time + reach.future, self.ring.length)
        ready = oldest if reach.cut else oldest - reach.future
        at, age = self._starts(oldest, ready)
        opens = self._is_open(env, at, age) & (age < recent)

        # The sampler needs the rows of those slots, to look up what they were added with.
        later = iota((len(at) - 1) * reach.stride + reach.span)[:, None]
        covered, depth = lax.rem(at[:1] + later, jnp.int32(self.ring.length)), None
        if reach.cut and reach.span > 1:
            depth = jnp.where(later < oldest, self.depth(env, covered), -1)
        rows = self.row(env, covered)
        delay = Delay(written, rows, reach.stride, reach.span, depth, reach.priority_from)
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
        return new.replace(num_open=new._count_open())

    def _count_open(self) -> Array:
        if self.reach.gaps:
            return count(self.is_open(iota(self.num_slots)).reshape(self.ring.head.size, -1), 1)
        starts = self.ring.held - self._to_start(self.ring.tail) - self.reach.future
        return jnp.maximum(ceil_div(starts, self.reach.stride), 0)
