"""The calls that have returned, but have yet to reach the buffer.

They are adds, ends of episodes, and updates of priorities. A call joins the queue in a single step,
so a signal handler finds it whole wherever it interrupts. Threads may append while one removes.
"""

import collections
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from jaxreplay._src.memory.adds import Add, Form
from jaxreplay._src.state import Change

GROUPS_IN_A_SCAN = 16  # The queue is full at so many, and one compiled call then makes them all.
_FULL_BYTES = 2**20
_BYTES_OF_A_CALL = 400  # about what Python's own objects take
_LONGEST_WITH_A_DRAW = 64  # steps, as in an actor's chunk


class Update(NamedTuple):
    """New priorities, which the device may still be computing."""

    arrays: tuple[Any, ...]  # the index's slot, lap and pool, the priorities and the mask
    reports_failure: bool  # False if the caller has other results of the same computation


Call = Add | Update | Change


class Group(NamedTuple):
    """Consecutive calls that are made as one: adds of one `form` and `envs`, or one other call."""

    calls: list[Any]
    form: Form | None

    @property
    def is_usual(self) -> bool:
        """Whether it holds adds of the size that short ones are joined to."""
        return self.form is not None and self.calls[0].time <= self.form.usual_time

    @property
    def joins_a_draw(self) -> bool:
        """Whether it holds short adds. Each size that joins draws needs programs of its own."""
        return self.form is not None and self.calls[0].time <= _LONGEST_WITH_A_DRAW

    @property
    def is_update(self) -> bool:
        return isinstance(self.calls[0], Update)


class Pending:
    def __init__(self, pools: int) -> None:
        self.failures: list[Exception] = []  # of dropped priorities, and not yet reported
        self.fullness = 0.0  # At 1, the calls are worth applying.
        # Running totals since the memory was made: the rows added to each pool, and then the bytes.
        self.applied = [0] * (pools + 1)
        # Each call, and for an add the totals up to and including it.
        self.queue: collections.deque[tuple[Call, list[int] | None]] = collections.deque()

    @property
    def totals(self) -> list[int]:
        """Of all adds, whether or not they still wait."""
        try:
            newest = self.queue[-1][1]
        except IndexError:
            return self.applied
        return newest or next((x for _, x in reversed(self.queue.copy()) if x), self.applied)

    @property
    def nbytes(self) -> int:
        """How much memory the waiting adds take."""
        return self.totals[-1] - self.applied[-1]

    def append(self, call: Call) -> None:
        """Only one thread at a time may append an add."""
        totals, share = None, 1 / GROUPS_IN_A_SCAN
        if isinstance(call, Add):
            form, time, totals = call.form, call.time, self.totals.copy()
            totals[form.pool] += time * form.columns
            totals[-1] += time * form.step_bytes + _BYTES_OF_A_CALL
            share = time * max(share / form.usual_time, form.step_bytes / _FULL_BYTES)
        self.queue.append((call, totals))
        self.fullness += share

    def groups(self) -> list[Group]:
        """The calls stay in the queue until `remove`, so a failure to apply them loses none."""
        groups: list[Group] = []
        form, envs, room, self.fullness = None, b"", 0, 0.0
        for call, _ in self.queue.copy():
            if isinstance(call, Add):
                if call.form is not form or call.time > room or call.envs != envs:
                    form, envs, room = call.form, call.envs, call.form.usual_time
                    groups.append(Group([], form))
                groups[-1].calls.append(call)
                room -= call.time
            elif isinstance(call, Change) or self._is_computed(call):
                groups.append(Group([call], form := None))
            else:
                del self.queue[sum(len(group.calls) for group in groups)]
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

    def remove(self, groups: Iterable[Group]) -> None:
        """Forget the oldest `groups`, which have been applied."""
        for group in groups:
            for _ in group.calls:
                self.applied = self.queue[0][1] or self.applied
                self.queue.popleft()
