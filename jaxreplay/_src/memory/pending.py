"""The adds and the updates of priorities that have returned, but have yet to reach the buffer.

A call joins the queue in a single step, so a signal handler finds it whole wherever it interrupts.
"""

import collections
from typing import Any, NamedTuple

import jax

from jaxreplay._src.memory.adds import Add, Form

GROUPS_IN_A_SCAN = 16  # The queue is full at so many, and one compiled call then makes them all.
_MOST_BYTES = 2**20
_LONGEST_WITH_A_DRAW = 64  # steps, as in an actor's chunk


class Update(NamedTuple):
    """New priorities, which the device may still be computing."""

    arrays: tuple[Any, ...]  # the index's slot, lap and pool, the priorities and the mask
    reports_failure: bool  # False if the caller has other results of the same computation


class Group(NamedTuple):
    """Consecutive calls that are made as one: a single update, or adds of one `form` and `envs`."""

    calls: list[Any]
    form: Form | None

    @property
    def is_usual(self) -> bool:
        """Whether it holds adds of the size that short ones are joined to."""
        return self.form is not None and self.calls[0].time <= self.form.usual_time

    @property
    def joins_a_draw(self) -> bool:
        """Each size of add that does is one more program for each kind of draw."""
        return self.form is not None and self.calls[0].time <= _LONGEST_WITH_A_DRAW


class Pending:
    def __init__(self) -> None:
        self.failures: list[Exception] = []  # of dropped priorities, and not yet reported
        self.rows_applied = 0
        self.fullness = 0.0  # from 0 to 1
        # Each call, and the rows of all adds up to and including it.
        self._queue: collections.deque[tuple[Add | Update, int]] = collections.deque()

    @property
    def rows_so_far(self) -> int:
        """Of all the adds since the memory was made, whether or not they still wait."""
        try:
            return self._queue[-1][1]
        except IndexError:
            return self.rows_applied

    def append(self, call: Add | Update) -> None:
        rows, share = 0, 1 / GROUPS_IN_A_SCAN
        if isinstance(call, Add):
            form, time = call.form, call.time
            rows = time * form.columns
            share = time * max(share / form.usual_time, form.step_bytes / _MOST_BYTES)
        self._queue.append((call, self.rows_so_far + rows))
        self.fullness += share

    def groups(self) -> list[Group]:
        """The calls stay in the queue until `remove`, so a failure to apply them loses none."""
        groups: list[Group] = []
        form, envs, room, self.fullness = None, b"", 0, 0.0
        for call, _ in self._queue.copy():
            if isinstance(call, Add):
                if call.form is not form or call.time > room or call.envs != envs:
                    form, envs, room = call.form, call.envs, call.form.usual_time
                    groups.append(Group([], form))
                groups[-1].calls.append(call)
                room -= call.time
            elif self._is_computed(call):
                groups.append(Group([call], form := None))
            else:
                del self._queue[sum(len(group.calls) for group in groups)]
        return groups

    def _is_computed(self, update: Update) -> bool:
        """Wait for its priorities. An array that has failed would spoil the whole buffer."""
        try:
            for array in update.arrays:
                if isinstance(array, jax.Array):
                    array.block_until_ready()
        except Exception as error:
            if update.reports_failure:
                error.add_note("This came from computing earlier priorities, which were ignored.")
                self.failures.append(error)
            return False
        return True

    def remove(self, groups: list[Group]) -> None:
        """Forget the oldest `groups`, which have been applied."""
        for group in groups:
            for _ in group.calls:
                self.rows_applied = self._queue[0][1]
                self._queue.popleft()
