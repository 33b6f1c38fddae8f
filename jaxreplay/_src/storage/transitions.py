"""Steps in, n-step transitions out.

Every episode ends either in a terminal row or in an observation-only row, which is bootstrapped
from and never drawn. The autoreset modes differ only in where that row comes from. With
`keep_final_obs`, one follows each terminal row too.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.config import TransitionConfig
from jaxreplay._src.config.kinds import without_ends
from jaxreplay._src.records import PyTree, Step, Transition
from jaxreplay._src.storage.cursors import Cursors
from jaxreplay._src.storage.episodes import OBS_ONLY, ORDINARY, TERMINAL, Episodes, is_last
from jaxreplay._src.storage.lanes import Lanes, NewRows, View, dummies
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.storage.returns import returns
from jaxreplay._src.storage.steps import as_added, flagged
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.indexing import iota, only
from jaxreplay._src.xla.selects import interleaved, second_axis_reversed_and_last, zero_unless


def _kinds(terminal: Array, obs_only: Array | bool) -> Array:
    return jnp.where(obs_only, OBS_ONLY, jnp.where(terminal, TERMINAL, ORDINARY)).astype(jnp.uint8)


class Transitions(View):
    """A slot is a row, and yields the transition that starts there."""

    gamma: Array  # float32[]

    @classmethod
    def empty(cls, config: TransitionConfig, gamma: Array) -> Lanes:
        past, sizes = config.reach.past, (config.capacity, config.num_envs)
        episodes = Episodes.empty(*sizes, max(config.n_step, past), depth=past > 0, marks=True)
        return Lanes.empty(cls(config, gamma), episodes)

    def ends(self, kind: Array) -> Array:
        return is_last(kind, self.config.keep_final_obs)

    def rows(self, steps: Step, kept: Kept, cursors: Cursors) -> tuple[Cursors, NewRows]:
        data, each = without_ends(steps), 1
        done = steps.terminated if steps.truncated is None else steps.terminated | steps.truncated
        has_final = done if self.config.keep_final_obs else done & ~steps.terminated
        if self.config.autoreset == "next_step":
            cursors, is_dummy = dummies(done, kept, cursors)
            kind = _kinds(steps.terminated, obs_only=is_dummy)
        elif steps.final_obs is None:
            kind = _kinds(steps.terminated, obs_only=has_final)
        else:
            # Offer an observation-only row after every step, and keep it only after an end.
            kind = _kinds(steps.terminated, obs_only=False)
            data, kind, keep = jax.tree.map(
                interleaved,
                (data, kind, kept.flags),
                (data.replace(obs=steps.final_obs), kind * 0 + OBS_ONLY, kept.flags & has_final),
            )
            kept, each = Kept.of(keep, keep.shape), 2
        return cursors, NewRows(data, kept, self.ends(kind), kind, each)

    def ending(self, kept: Kept, final_obs: PyTree) -> NewRows | None:
        if final_obs is None:
            return None
        nothing = jax.tree.map(lambda _: None, without_ends(self.config.step))
        kind = jnp.full(kept.flags.shape, OBS_ONLY, jnp.uint8)
        return NewRows(nothing.replace(obs=final_obs), kept, kept.flags, kind)

    def usable(self, lanes: Lanes, env: Array, at: Array) -> Array:
        return lanes.kind(env, at) != OBS_ONLY

    def read(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, options: ReadOptions
    ) -> tuple[Transition, None]:
        return self._transitions(lanes, table, env, at, valid, options, self.config.n_step), None

    def around(
        self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array, offsets: Array
    ) -> tuple[Transition, Array]:
        """The one-step transitions at int32[k] `offsets` from flat positions, and which exist.

        Both have the flat axis `[positions * k]`.
        """
        marks = lanes.episodes.marks
        assert marks is not None
        env, at, ring = env[:, None], at[:, None], lanes.ring.of(env[:, None])
        age = ring.age(at) - offsets[None]
        is_held = valid[:, None] & (age >= 0) & (age < ring.held)
        there = ring.wrap(at + jnp.where(is_held, offsets[None], 0))
        kind = lanes.kind(env, there)
        same = marks.episode(lanes.row(env, there)) == marks.episode(lanes.row(env, at))
        has_past = age + lanes.past(env, there) < ring.held
        has_next = (age > 0) | self.ends(kind)
        exists = (is_held & same & (kind != OBS_ONLY) & has_past & has_next).ravel()
        env = jnp.broadcast_to(env, there.shape).ravel()
        return self._transitions(lanes, table, env, there.ravel(), exists, ReadOptions(), 1), exists

    def _transitions(
        self,
        lanes: Lanes,
        table: Table,
        env: Array,
        at: Array,
        valid: Array,
        options: ReadOptions,
        longest: int,
    ) -> Transition:
        """The transitions of at most `longest` steps that start at flat positions."""
        later = iota(longest)[None]
        window = env[:, None], at[:, None] + later
        first = table.read(only(valid, lanes.row(env, at)))
        ahead = (
            jax.tree.map(lambda x: x[:, None], first)
            if longest == 1
            else table.read(lanes.row(*window))
        )
        kind = lanes.kind(*window)

        # A terminal step counts, and an observation-only row does not.
        stops = jnp.where(
            kind == ORDINARY, later.size, later + (kind == TERMINAL).astype(jnp.int32)
        )
        taken = (
            stops.min(1) if options.n_step is None else jnp.minimum(stops.min(1), options.n_step)
        )
        counts = valid[:, None] & (later < taken[:, None])
        terminated = (counts & (kind == TERMINAL)).any(1)
        gamma = self.gamma if options.gamma is None else options.gamma
        reward, discount = returns(ahead.reward, ahead.discount, counts, valid & ~terminated, gamma)
        if not self.config.keep_final_obs:
            taken -= terminated.astype(jnp.int32)

        last = lanes.wrap(at + taken)
        obs = self._observation(lanes, table, env, at, valid, lanes.past(env, at), first)
        next_obs = self._observation(lanes, table, env, last, valid, lanes.past(env, last))
        return Transition(obs, first.action, reward, discount, next_obs, first.extras)

    def step(self, lanes: Lanes, table: Table, env: Array, at: Array, valid: Array) -> Step:
        """The steps at flat positions, with their observations stacked.

        A frame that has been overwritten is padded, as if the episode began after it.
        """
        step = flagged(table.read(lanes.row(env, at)), lanes, env, at)
        if self.config.step.truncated is None:
            step = step.replace(truncated=None)
        ring = lanes.ring.of(env)
        past = jnp.minimum(lanes.past(env, at), ring.held - 1 - ring.age(at))
        obs = self._observation(lanes, table, env, at, valid, jnp.maximum(past, 0))
        return zero_unless(valid, step.replace(obs=None)).replace(obs=obs)

    def held_steps(
        self, lanes: Lanes, table: Table, env: Array, at: Array, held: Array
    ) -> tuple[Step, Array]:
        is_step = held & (lanes.kind(env, at) != OBS_ONLY)
        return self.step(lanes, table, env, at, is_step), is_step

    def as_added(self, lanes: Lanes, data: Step, held: Array) -> tuple[Step, Array]:
        return as_added(self.config, lanes, data, held)

    def unpadded_frames(self, lanes: Lanes, env: Array, at: Array) -> Array:
        """How many of the newest frames in each row's stack are not padding of zeros."""
        past = self.reach.past if self.config.padding == "repeat" else lanes.past(env, at)
        return jnp.broadcast_to(jnp.asarray(past + 1, jnp.int32), at.shape)

    def _observation(
        self,
        lanes: Lanes,
        table: Table,
        env: Array,
        at: Array,
        valid: Array,
        past: Array | int,
        own: Step | None = None,
    ) -> PyTree:
        """The observations at flat positions, whose stacks reach at most `past` rows back.

        `own` is the data of those rows, if that has been read.
        """
        past = jnp.broadcast_to(past, at.shape)[:, None]

        @functools.cache
        def leaves(frames: int | None) -> list[Array]:
            if frames is None:
                return jax.tree.leaves((own or table.read(only(valid, lanes.row(env, at)))).obs)
            back = iota(frames)[None]  # the newest frame first
            rows = lanes.row(env[:, None], at[:, None] - jnp.minimum(back, past))
            shown = valid[:, None] & ((back <= past) | (self.config.padding == "repeat"))
            return jax.tree.leaves(table.read(only(shown, rows)).obs)  # [batch, frames, ...]

        observed = (
            leaves(None)[i] if frames is None else second_axis_reversed_and_last(leaves(frames)[i])
            for i, frames in enumerate(self.config.frame_stack)
        )
        return jax.tree.unflatten(jax.tree.structure(self.config.step.obs), observed)

    def export(self) -> dict[str, Array]:
        return {"gamma": self.gamma}

    def restore(self, state: dict[str, Array]) -> Self:
        return self.replace(gamma=state["gamma"])
