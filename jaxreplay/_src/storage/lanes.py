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

from jaxreplay._src.config import Config, Reach
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.storage.cursors import Cursors
from jaxreplay._src.storage.episodes import Episodes
from jaxreplay._src.storage.layout import Layout, Placement, ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept, Ring, wrap
from jaxreplay._src.structures.turn import Turn
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, take
from jaxreplay._src.xla.sums import ceil_div, count


class NewRows(NamedTuple):
    """What to append to the lanes. Every array has the leading axes `[time, env]`."""

    data: PyTree
    kept: Kept
    ends: Array  # whether the row is the last of its episode
    kind: Array | None = None  # for transitions
    each: int = 1  # rows for each step that was added; the first takes the step's priority


class View(struct.PyTreeNode):
    """Turns steps into rows, and rows into examples. `at` is a position in the lane `env`."""

    config: Config = struct.field(pytree_node=False)

    @property
    def reach(self) -> Reach:
        return self.config.reach

    def rows(self, steps: PyTree, kept: Kept, cursors: Cursors) -> tuple[Cursors, NewRows]:
        raise NotImplementedError

    def ending(self, kept: Kept, final_obs: PyTree) -> NewRows | None:
        """The rows that end the running episodes, if any are needed."""
        return None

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

    def held_steps(
        self, lanes: "Lanes", table: Table, env: Array, at: Array, held: Array
    ) -> tuple[PyTree, Array]:
        """The step in each row that is `held`, or else zeros, and which rows hold one."""
        return table.read(only(held, lanes.row(env, at))), held

    def as_added(self, lanes: "Lanes", data: PyTree, held: Array) -> tuple[PyTree, Array]:
        """The lanes' history as the steps and the mask that `add` would take."""
        return data, held

    def export(self) -> dict[str, Array]:
        return {}

    def restore(self, state: dict[str, Array]) -> Self:
        return self


def dummies(done: Array, kept: Kept, cursors: Cursors) -> tuple[Cursors, Array]:
    """Under "next_step", which of `[time, env]` steps are dummies, given their flags.

    The step after an episode's end is a dummy, and its flags are ignored. So among consecutive
    flagged steps, real and dummy ones alternate.
    """
    before, last = kept.run_lengths(~done, cursors["resetting"].astype(jnp.int32))
    return cursors.set(resetting=last % 2 == 1), before % 2 == 1


class Lanes(Layout):
    cursors: Cursors
    episodes: Episodes
    view: Any  # a View
    # Apart from the cursors, so that under `vmap` a read of batched data does not batch them.
    turn: Turn
    # Only during `within`: int32[env], the lanes to which the cursors belong.
    chosen: Array | None = None

    @classmethod
    def empty(cls, view: View, episodes: Episodes) -> Self:
        names = "head", "held", "laps", "num_open", "elapsed"
        optional = {
            "opened": view.reach.gaps,
            "running": episodes.marks is not None,
            "resetting": view.config.autoreset == "next_step",
        }
        needed = (name for name, is_needed in optional.items() if is_needed)
        return cls(
            Cursors.zeros((*names, *needed), view.config.num_envs), episodes, view, Turn.first()
        )

    @property
    def ring(self) -> Ring:
        cursors = self.cursors
        return Ring(cursors["head"], cursors["held"], cursors["laps"], self.length)

    def after(self, reads: PyTree) -> Self:
        return self.replace(turn=self.turn.after(reads)[0])

    def in_turn(self, positions: Array) -> Array:
        return self.turn.taken_by(positions)

    def with_cursors(self, **columns: Array) -> Self:
        return self.replace(cursors=self.cursors.set(**columns))

    @property
    def resetting(self) -> Array:
        """bool[env]: whether each environment's next step is a dummy."""
        has_dummies = "resetting" in self.cursors
        return self.cursors["resetting"] if has_dummies else jnp.zeros(self._envs.size, bool)

    @property
    def reach(self) -> Reach:
        return self.view.reach

    @property
    def length(self) -> int:
        """The rows of a lane."""
        return self.view.config.capacity // self.view.config.num_envs

    @property
    def num_slots(self) -> int:
        return self.view.config.capacity // self.reach.stride

    @property
    def size(self) -> Array:
        return self.cursors["num_open"].sum(-1, dtype=jnp.int32)

    @property
    def population(self) -> Population:
        ring, stride = self.ring, jnp.int32(self.reach.stride)
        first = lax.div(ring.wrap(ring.tail + self._to_start(ring.tail)), stride)
        counts, opened = self.cursors["num_open"], self._opened
        return Population(self.num_slots, self.size, counts, first, opened, self.is_open, self.age)

    @property
    def _opened(self) -> Array | None:
        return self.cursors["opened"] if self.reach.gaps else None

    def wrap(self, at: Array) -> Array:
        return wrap(at, self.length)

    def row(self, env: Array, at: Array) -> Array:
        """The table's row for a position that may be up to one turn out of range."""
        return self._first_row(env) + self.wrap(at)

    def _first_row(self, env: Array) -> Array:
        lane = env if self.chosen is None else take(self.chosen, env)
        return lane * self.length + self.turn.zero

    def slot_at(self, env: Array, age: Array) -> Array:
        """The slot that starts at that age, whether or not it is open, or -1 if there is none."""
        row, stride = self.row(env, take(self.cursors["head"], env) - 1 - age), self.reach.stride
        exists = (env >= 0) & (env < self._envs.size) & (age >= 0) & (age < self.length)
        return jnp.where(exists & (row % stride == 0), row // stride, -1)

    def locate(self, slots: Array) -> tuple[Array, Array]:
        """The lane and the position at which each slot starts."""
        row, length = self.in_turn(slots * self.reach.stride), jnp.int32(self.length)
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
        last = self.episodes.marks.last_row(env, row, self.cursors)
        return jnp.where(last == NOWHERE, self.ring.of(env).age(at), self.wrap(last - row))

    def past(self, env: Array, at: Array) -> Array | int:
        """How many earlier rows the example needs."""
        return self.reach.past and jnp.minimum(self.depth(env, at), self.reach.past)

    def _waiting(self, env: Array) -> Array | int:
        """How many of a lane's newest rows wait for later rows before they can be drawn."""
        future = self.reach.future
        return jnp.minimum(take(self.cursors["elapsed"], env), future) if self.reach.cut else future

    def _is_open(self, env: Array, at: Array, age: Array) -> Array:
        held = take(self.cursors["held"], env)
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
        nth = iota(self.length)[:, None]
        return only(nth < self.ring.held[None], self.row(self._envs, self.ring.tail[None] + nth))

    def steps(self, table: Table, rows: Array) -> tuple[PyTree, Array]:
        env, at = jnp.divmod(rows, self.length)
        ring = self.ring.of(env)
        held = (env < self._envs.size) & (ring.age(at) < ring.held)
        return self.view.held_steps(self, table, env, at, held)

    def contents(self, table: Table) -> tuple[PyTree, Array]:
        return self.view.as_added(self, *super().contents(table))

    def read(
        self, table: Table, slots: Array, valid: Array, options: ReadOptions
    ) -> tuple[PyTree, Any]:
        return self.view.read(self, table, *self.locate(slots), valid, options)

    def place(self, items: PyTree, shape: Shape, mask: Array | None, priorities: Any) -> Placement:
        if len(shape) == 1:
            items, shape = jax.tree.map(lambda x: x[None], items), (1, *shape)
        cursors, rows = self.view.rows(items, Kept.of(mask, shape), self.cursors)
        return self.replace(cursors=cursors).append(rows)

    def place_in(self, envs: Array, items: PyTree, shape: Shape, mask: Array) -> Placement:
        """`place` for the lanes `envs`, which are distinct, or NOWHERE and masked out."""
        return self.within(envs, lambda some: some.place(items, shape, mask, None))

    def within(self, envs: Array, write: Callable[["Lanes"], Placement]) -> Placement:
        """Make a `write` to the lanes `envs`, as if there were no others."""
        some = self.replace(
            cursors=self.cursors.of(envs), chosen=jnp.where(envs == NOWHERE, 0, envs)
        )
        placed: Any = write(some)
        cursors = self.cursors.put(envs, placed.layout.cursors)
        lanes = placed.layout.replace(cursors=cursors, chosen=None)
        return placed._replace(layout=lanes, changes=placed.changes._replace(lanes=envs))

    def end_episodes(self, where: Array, final_obs: PyTree) -> Placement:
        where = jnp.broadcast_to(where, self._envs.size)
        running = where & (self.cursors["elapsed"] > 0)
        new = self.with_cursors(resetting=self.resetting & ~where)
        if (rows := self.view.ending(Kept.of(running, (1, *where.shape)), final_obs)) is not None:
            return new.append(rows)
        newest = only(running, self.row(self._envs[0], self.ring.head - 1))
        episodes, cursors = self.episodes.cut(new.cursors, where, newest)
        new = self.replace(cursors=cursors, episodes=episodes)
        if not self.reach.cut:
            return Placement(new, Changes())
        return Placement(*new._open(self._waiting(self._envs), 0, newest[:0]))

    def append(self, new: NewRows) -> Placement:
        env, time, total = self._envs, len(new.ends), new.kept.total[None]
        oldest, closes = self._closed_by(total, time)
        turn, closes = self.turn.after(closes)
        at, survives = self.ring.of(env).place(new.kept.before, total)
        rows = only(new.kept.flags & survives, self.replace(turn=turn).row(env, at))
        num_open = self.cursors["num_open"] - count(closes, 0)
        cursors = self.cursors.set(num_open=num_open, **self.ring.advance(new.kept.total).export())
        episodes, cursors = self.episodes.record(cursors, rows, new.kept, new.ends, new.kind)
        lanes = self.replace(cursors=cursors, episodes=episodes)
        lanes, changes = lanes._open(total + self._waiting(env), time, rows[:: new.each].ravel())
        closed = self._slots(closes, oldest)
        # A row that overwrites an example's first may start another that is drawable at once.
        vacated = only(~lanes._among_opened(closed, oldest, changes), closed)
        changes = changes._replace(closed=closed, vacated=vacated)
        return Placement(lanes.replace(cursors=lanes.cursors.settled()), changes, rows, new.data)

    @property
    def _envs(self) -> Any:
        """int32[1, env]: every environment, to broadcast against `[time, env]` arrays."""
        return np.arange(self.cursors.array.shape[-1], dtype=np.int32)[None]

    def _to_start(self, at: Array) -> Array | int:
        """How far it is to the next slot's start."""
        stride = self.reach.stride
        return lax.rem(self.length - at, jnp.int32(stride)) if stride > 1 else 0

    def _starts(self, back: Array | int, span: int) -> tuple[Array, Array]:
        """The first rows of the slots in a stretch of each lane, and their ages, as `[n, env]`.

        The stretch begins `back` rows before the head and has `span` rows. The result may go a
        little beyond it. A position past the head has a negative age.
        """
        stride, head = self.reach.stride, self.ring.head[None]
        n = ceil_div(min(span, self.length), stride)
        back -= self._to_start(self.wrap(head - back)) + iota(n)[:, None] * stride
        return self.wrap(head - back), back - 1

    def _slots(self, flags: Array, at: Array) -> Array:
        """The flat slots that start at the `[n, env]` positions `at`; NOWHERE unless `flags`."""
        rows = self._first_row(self._envs) + at
        return only(flags, lax.div(rows, jnp.int32(self.reach.stride))).ravel()

    def _closed_by(self, total: Array, time: int) -> tuple[Array, Array]:
        """The oldest `[n, env]` positions, and at which an open slot is about to lose a row.

        Each lane takes `total` more rows, which is at most `time`.
        """
        env, (at, age) = self._envs, self._starts(self.ring.held[None], time + self.reach.past)
        loses = age + self.past(env, at) + total >= self.length
        return at, self._is_open(env, at, age) & loses

    def _open(self, recent: Array | int, time: int, written: Array) -> tuple[Self, Changes]:
        """Open what is drawable among the `recent` newest rows, after a write of `time` rows."""
        env, reach = self._envs, self.reach
        oldest = min(time + reach.future, self.length)
        ready = oldest if reach.cut else oldest - reach.future
        at, age = self._starts(oldest, ready)
        opens = self._is_open(env, at, age) & (age < recent)

        # The sampler needs the rows of those slots, to look up what they were added with.
        later = iota((len(at) - 1) * reach.stride + reach.span)[:, None]
        covered, depth = lax.rem(at[:1] + later, jnp.int32(self.length)), None
        if reach.cut and reach.span > 1:
            depth = jnp.where(later < oldest, self.depth(env, covered), -1)
        rows = self.row(env, covered)
        delay = Delay(written, rows, reach.stride, reach.span, depth, reach.priority_from)
        changes = Changes(opened=self._slots(opens, at), delay=delay, opened_before=self._opened)
        return self._with_opened(count(opens, 0)), changes

    def _among_opened(self, slots: Array, at: Array, changes: Changes) -> Array:
        """Which flat `slots`, at the `[n, env]` positions `at`, are among those that `_open` gave.

        In each lane it looks at consecutive slots, so a slot can be at only one place in its list.
        """
        assert changes.opened is not None and changes.delay is not None
        lanes, first = self._envs.size, changes.delay.recent[:1]
        place = lax.div(self.wrap(self.row(self._envs, at) - first), jnp.int32(self.reach.stride))
        return take(changes.opened, (place * lanes + self._envs).ravel()) == slots

    def _with_opened(self, more: Array) -> Self:
        """The lanes after so many more slots of each have opened, which is at most all."""
        new = self.with_cursors(num_open=self.cursors["num_open"] + more)
        if self._opened is None:
            return new
        return new.with_cursors(opened=wrap(self._opened + more, self.length // self.reach.stride))

    def clear(self, where: Array) -> Self:
        # Running episodes go on. The head skips to a slot's start, where the next step goes.
        ring = self.ring.advance(jnp.where(where, self._to_start(self.ring.head), 0))
        num_open = jnp.where(where, 0, self.cursors["num_open"])
        return self.with_cursors(num_open=num_open, **ring.clear(where).export())

    def export(self) -> dict[str, Array]:
        state = self.ring.export() | {"elapsed": self.cursors["elapsed"]}
        if "resetting" in self.cursors or self.episodes.marks is not None:
            state["resetting"] = self.resetting
        return state | self.episodes.export() | self.view.export()

    def restore(self, state: dict[str, Array]) -> Self:
        cursors = Cursors.zeros(self.cursors.names, self.view.config.num_envs)
        stored = "head", "held", "laps", "elapsed", "resetting"
        cursors = cursors.set(**{name: state[name] for name in stored if name in cursors})
        new = self.replace(cursors=cursors, view=self.view.restore(state), turn=Turn.first())
        episodes, cursors = self.episodes.restore(cursors, state, new.history(), self.view.ends)
        new = new.replace(cursors=cursors, episodes=episodes)
        return new._with_opened(new._count_open())

    def _count_open(self) -> Array:
        if self.reach.gaps:
            return count(self.is_open(iota(self.num_slots)).reshape(self._envs.size, -1), 1)
        starts = self.ring.held - self._to_start(self.ring.tail) - self.reach.future
        return jnp.maximum(ceil_div(starts, self.reach.stride), 0)
