"""Gives the rows of a data set to the loop that fills a buffer."""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay._src.config import Config
from jaxreplay._src.data.containers import read
from jaxreplay._src.data.survey import Stretch, Survey, stored
from jaxreplay._src.data.tables import Tables
from jaxreplay._src.inputs.casts import typed
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.moving.held import Held
from jaxreplay._src.moving.moves import matched
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.state import OBS_ONLY, ORDINARY, TERMINAL


class DataSet:
    """Surveys all the tables now, or the first stretch of them if they can be read only once."""

    def __init__(self, tables: Tables) -> None:
        self._tables, self._survey = tables, Survey(tables)
        self._later = self._survey.stretches(cut=tables.is_read_once)
        self._first = next(self._later)
        self.example = self._survey.example

    def rows(self, keep_final_obs: bool) -> int:
        """How many rows the surveyed steps take."""
        return len(self._first.terminated) + len(self._first.with_final_rows(keep_final_obs))

    def sources(self, new: Config) -> Iterator["Rows"]:
        survey, stretches = self._survey, self._later
        whole = Rows(self._first, survey, new)  # This refuses what does not suit the target.
        if self._first.part is not None:
            yield whole
        else:  # The tables cannot be indexed, so they are read again from the start.
            stretches = (survey := Survey(self._tables)).stretches(cut=True)
        for stretch in stretches:
            yield Rows(stretch, survey, new)


class Rows:
    """A stretch as a `Source` of one lane, for a target with these settings."""

    def __init__(self, stretch: Stretch, survey: Survey, new: Config) -> None:
        survey.require_ordered(new)
        self._stretch, self._spec, self._leaves = stretch, new.stored, _matched(survey, new.stored)
        self.config, self.has_priorities = new, False

        terminated, truncated, has_next, firsts, _ = stretch
        ended = stretch.with_final_rows(new.keep_final_obs)
        # The positions of those rows, and of each part's first row
        self._finals = ended + np.arange(1, len(ended) + 1)
        self._starts = firsts + np.searchsorted(ended, firsts)
        kind = np.where(truncated & ~has_next, np.uint8(OBS_ONLY), np.uint8(ORDINARY))
        kind = np.insert(np.where(terminated, np.uint8(TERMINAL), kind), ended + 1, OBS_ONLY)
        self.held = [Held.of_episodes(kind, int(firsts[-1]))]
        # Each lane takes episodes from every shard of a data set, so those are read abreast.
        self.is_sequential = len(firsts) - 1 in (1, np.count_nonzero(terminated | truncated))
        # A part stays open until its last row has been read, so that it is not decoded again.
        self._open: dict[int, Step] = {}
        self._unread = np.diff(self._starts)

    def data(self, positions: np.ndarray) -> PyTree:
        leaves = [np.zeros((positions.size, *x.shape), x.dtype) for x in self._spec.leaves]
        wanted = np.flatnonzero(positions >= 0)
        at = positions.ravel()[wanted]
        # Files are read in slices, so the rows are taken in runs of consecutive ones.
        breaks = np.flatnonzero((np.diff(at) != 1) | (np.diff(wanted) != 1)) + 1
        for start, stop in itertools.pairwise([0, *breaks, len(at)]):
            while start < stop:  # once for each part in the run
                i = int(np.searchsorted(self._starts, at[start], "right")) - 1
                n = min(stop - start, self._starts[i + 1] - at[start])
                self._fill([x[wanted[start] :][:n] for x in leaves], i, at[start], n)
                start += n
        return self._spec.unflatten(x.reshape(positions.shape + x.shape[1:]) for x in leaves)

    def _part(self, i: int, rows: int) -> Step:
        assert self._stretch.part is not None
        steps = self._open.pop(i, None) or self._stretch.part(i)
        self._unread[i] -= rows
        if self._unread[i]:
            self._open[i] = steps
        return steps

    def _fill(self, run: list[np.ndarray], number: int, position: int, n: int) -> None:
        """Write `n` rows from `position` on into `run`. All belong to the part of this `number`."""
        part = self._part(number, n)
        before, within = self._finals.searchsorted([position, position + n])
        # A final observation's row repeats the step before it, and then takes its next observation.
        finals = self._finals[before:within] - position
        advances = np.ones(n, np.int64)
        advances[finals] = 0
        steps = advances.cumsum() - 1
        first = position - before - self._stretch.firsts[number]
        at, nth = slice(first + steps[0], first + steps[-1] + 1), steps - steps[0]
        columns = jax.tree.leaves(stored(part).replace(discount=part.discount))
        afters = jax.tree.leaves(part.final_obs)  # The observation's leaves come first in a Step.
        for out, i, leaf in zip(run, self._leaves, self._spec.leaves, strict=True):
            if i is None or i >= len(columns):
                out[:] = leaf.within("discount")
                continue
            x = typed(read(columns[i], at), leaf.dtype, leaf.path)
            if len(finals):
                x.take(nth, 0, out, mode="clip")
            else:
                out[:] = x
            if len(finals) and leaf.within("obs"):
                after = read(afters[i], at)[nth[finals]]
                out[finals] = typed(after, leaf.dtype, "next_observations")


def _matched(survey: Survey, new: Spec) -> list[int | None]:
    """For each of the target's leaves, the data's. None means extras of 0 or discounts of 1."""
    if survey.needs_discount and new.abstract().discount is None:
        raise ValueError(
            "data has discounts, as a terminal before an episode's last step gives, but the target "
            "has no place for them. Pass discount=True to make_buffer or record, or give the "
            "template a discount. A generator needs 'discounts' in its first episode."
        )
    discount = None if new.abstract().discount is None else survey.discount
    own = Spec.of(stored(survey.example).replace(discount=discount))
    paths = {x.path for x in own.leaves}
    lacking = [x for x in new.leaves if x.path not in paths and x.within("extras")]
    lacking += [x for x in new.leaves if discount is None and x.within("discount")]
    found = matched(dataclasses.replace(own, leaves=(*own.leaves, *lacking)), new)
    return [i if i < len(own.leaves) else None for i in found]
