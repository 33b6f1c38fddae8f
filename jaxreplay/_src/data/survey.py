"""A first pass over a data set's tables, which checks them and keeps their flags."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.data import misreadings
from jaxreplay._src.data.advice import Inspector, demonstrations, has_rewards
from jaxreplay._src.data.columns import Columns
from jaxreplay._src.data.containers import read
from jaxreplay._src.data.reader import TableSteps, jumps, read_part, row_of
from jaxreplay._src.data.seams import Seams
from jaxreplay._src.data.tables import Tables
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.progress import progress
from jaxreplay._src.records import PyTree, Step

_KEPT_BYTES = 2**27  # of episodes. A data set that is larger is read twice, or in stretches.
_Flags = list[tuple[np.ndarray, ...]]  # for each part: terminated, truncated and has_next


class Stretch(NamedTuple):
    """The flags of some consecutive parts, for each step, and the way to the parts themselves."""

    terminated: np.ndarray
    truncated: np.ndarray
    has_next: np.ndarray  # whether the step's next observation is known
    firsts: np.ndarray  # each part's first step, and then the number of steps
    part: Callable[[int], Step] | None  # None if they have been let go, and cannot be fetched

    def with_final_rows(self, keep_final_obs: bool) -> np.ndarray:
        """The steps whose next observation takes a row of its own."""
        if keep_final_obs and (self.terminated & ~self.has_next).any():
            raise ValueError(
                "keep_final_obs=True needs the observation after each termination, but data has "
                "no 'next_observations'. Add them, or leave the option out."
            )
        return np.flatnonzero(
            np.where(self.terminated, keep_final_obs, self.truncated) & self.has_next
        )


class Survey:
    """One pass over the tables. It checks each, and whatever shows only across them."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._inspector = tables, Inspector()
        self._stored: Spec | None = None  # of a step, without its flags and its discount
        self.discount: PyTree = None  # abstract, once a part has had one
        self.needs_discount = False  # Some discount makes a difference.
        self._steps = self._jumps = 0
        self._has_rewards, self._advice_for_last_rows = False, ("", "")
        self._seams = Seams()
        self._last_row_fault = ""  # the error, if the last part's last row turns out to be a step

    @property
    def example(self) -> Step:
        assert self._stored is not None
        step, flag = self._stored.abstract(), jax.ShapeDtypeStruct((), bool)
        return step.replace(
            terminated=flag, truncated=flag, final_obs=step.obs, discount=self.discount
        )

    def stretches(self, cut: bool) -> Iterator[Stretch]:
        """With `cut`, each holds its parts. Otherwise there is one, which keeps all flags."""
        flags: _Flags = []
        places: list[int] = []  # of each part's table
        kept: dict[int, Step] = {}
        size, tables = 0, self._tables
        for place, data in enumerate(progress(tables, "Reading", 1, "episodes", tables.count)):
            if data is None:
                continue
            misreadings.refuse_stacked_episodes(data, not data.is_member or tables.count == 1)
            if not len((part := self._inspector.read(data)).steps.terminated):
                continue
            if (seam := self._seams.before(part, data)) != "end":
                if self._last_row_fault:
                    self._seams.settle()
                    raise ValueError(self._last_row_fault)
                terminated, truncated, _ = flags[-1]
                terminated[-1], truncated[-1] = False, seam == "jump"
            if size > _KEPT_BYTES and not cut:
                kept = {}
            elif size > _KEPT_BYTES and (rest := _split_off_unfinished(flags, kept)):
                yield self._stretch(flags, places, kept)
                (flags, kept), places, size = rest, [], 0
            steps = self._admit(part, data)
            if not tables.is_indexable:  # A generator may go on to close a file or reuse an array.
                steps = jax.tree.map(lambda x: np.array(read(x)), steps)
            has_next = np.full(len(steps.terminated), steps.final_obs is not None)
            kept[len(flags)] = steps
            flags.append((steps.terminated, steps.truncated, has_next))
            places.append(place)
            # An open HDF5 array takes some kilobytes too.
            leaves = jax.tree.leaves(steps)
            size += sum(math.prod(x.shape) * x.dtype.itemsize + 2**13 for x in leaves)
        if not flags:
            raise ValueError("data holds no steps.")
        yield self._stretch(flags, places, kept)

    def _admit(self, part: TableSteps, data: Columns) -> Step:
        steps, jumped = part.steps, jumps(part)
        self._widen(Spec.of(jax.tree.map(row_of, stored(steps))), data.title)
        self._steps += len(jumped)
        self._jumps += int((jumped & ~steps.terminated & ~steps.truncated).sum())
        if steps.discount is not None:
            own = jax.tree.map(row_of, steps.discount)
            if self.discount not in (None, own):
                raise ValueError(f"{data.title} has the discounts {own}, unlike those before it.")
            self.discount = own
            goes_on = (x[~steps.terminated] for x in jax.tree.leaves(steps.discount))
            self.needs_discount |= any((x != 1).any() for x in goes_on)
        self._has_rewards = self._has_rewards or has_rewards(part)
        if part.drops_reward:
            self._advice_for_last_rows = demonstrations(data)
        steps = steps.replace(truncated=steps.truncated | jumped)
        unusable = misreadings.unusable_rows(steps)
        if (rows := np.flatnonzero(unusable & misreadings.real_steps(steps))).size:
            repairs = misreadings.repairs_for_unusable(data, steps, rows)
            raise ValueError(" ".join([misreadings.unusable_row(data, rows[0]), *repairs]))
        last = len(unusable) - 1
        self._last_row_fault = misreadings.unusable_row(data, last) if unusable[last] else ""
        return steps

    def _widen(self, new: Spec, title: str) -> None:
        """Take in a part's dtypes: a first episode may happen to hold only whole numbers."""
        old = self._stored or new
        if new != old:
            if [x[:2] for x in new.leaves] != [x[:2] for x in old.leaves]:
                raise ValueError(
                    f"{title} holds {new}, but the episodes before it hold {old}. Every step "
                    f"needs the same leaves and shapes."
                )
            pairs = zip(old.leaves, new.leaves, strict=True)
            with jax.numpy_dtype_promotion("standard"):
                leaves = [x._replace(dtype=jnp.promote_types(x.dtype, y.dtype)) for x, y in pairs]
            old = dataclasses.replace(old, leaves=tuple(leaves))
        self._stored = old

    def _stretch(self, flags: _Flags, places: list[int], kept: dict[int, Step]) -> Stretch:
        self._inspector.settle()
        self._seams.settle()
        if self._advice_for_last_rows[0] and not self._has_rewards:
            when, how = self._advice_for_last_rows
            raise ValueError(
                f"the only rewards stand in the episodes' last rows, which layout='rlds' takes for "
                f"mere observations. If {when}, pass {how}."
            )

        def part(i: int) -> Step:
            if i in kept:
                return kept.pop(i)
            steps = read_part(self._tables[places[i]]).steps
            if not np.array_equal(steps.terminated[:-1], flags[i][0][:-1]):
                raise ValueError(
                    "an episode changed between two readings of data. To read it only once, pass "
                    "iter(data), with capacity= or into=."
                )
            return steps

        terminated, truncated, has_next = map(np.concatenate, zip(*flags, strict=True))
        firsts = np.cumsum([0, *(len(x[0]) for x in flags)])
        can_fetch = self._tables.is_indexable or len(kept) == len(flags)
        return Stretch(terminated, truncated, has_next, firsts, part if can_fetch else None)

    def require_ordered(self, new: Config) -> None:
        """Refuse rows out of order, if returns or stacks would silently be cut short by them."""
        if 2 * self._jumps > self._steps and (new.reach.past or new.n_step > 1):
            columns = self._tables.naming.columns | {"next_observations": None}
            raise ValueError(
                f"in {self._jumps:,} of {self._steps:,} rows, the next observation is not the "
                f"following row's observation, though no flag ends the episode. So returns and "
                f"stacks would have one step. If several environments take turns, or the rows are "
                f"shuffled, sort them by environment and time, or use n_step=1 and no frame_stack. "
                f"If the next observations are only rounded, pass columns={columns}."
            )


def _split_off_unfinished(
    flags: _Flags, parts: dict[int, Step]
) -> tuple[_Flags, dict[int, Step]] | None:
    """Remove and return what follows the last end of an episode. None if no episode has ended."""
    for i in reversed(range(len(flags))):
        if (ends := np.flatnonzero(flags[i][0] | flags[i][1])).size:
            break
    else:
        return None
    rest = [(flags[j], parts.pop(j)) for j in range(i + 1, len(flags))]
    del flags[i + 1 :]
    if (stop := ends[-1] + 1) < len(flags[i][0]):
        rest.insert(0, jax.tree.map(lambda x: x[stop:], (flags[i], parts[i])))
        flags[i] = tuple(x[:stop] for x in flags[i])
    return [own for own, _ in rest], {j: part for j, (_, part) in enumerate(rest)}


def stored(steps: Step) -> Step:
    return Step(steps.obs, steps.action, steps.reward, None, None, extras=steps.extras)
