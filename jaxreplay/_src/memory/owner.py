"""Holds a memory's buffer, and changes it in place.

Adds and updates of priorities wait in `pending`. Every other call is a task, which runs behind the
shield and first applies what waited. Only programs of our own donate the buffer, and only to inputs
that are known to be sound. So neither the user's code nor a signal can lose it.
"""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Change, placement
from jaxreplay._src.memory.adds import Form
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.host_table import Columns, with_tickets
from jaxreplay._src.memory.pending import GROUPS_IN_A_SCAN, Group, Pending
from jaxreplay._src.memory.programs import WORTH_SPLITTING, Leaves, programs_for
from jaxreplay._src.memory.shield import Shield
from jaxreplay._src.xla.compat import is_tracing

T = TypeVar("T")


class Owner:
    """`columns` are the buffer's leaves on the host, or None if it all lies on the device."""

    def __init__(self, buffer: Buffer, columns: Columns | None) -> None:
        self.like: Buffer = jax.tree.map(_abstract, buffer)
        self.pending = Pending()
        # For each pool, how often a load or a transfer has taken a recorder's episodes away.
        self.refills = [0] * len(rows.tables(buffer))
        self._lock = threading.RLock()  # A signal handler may call in while its thread holds it.
        self._process = os.getpid()
        (some_leaf, *_), structure = jax.tree.flatten(buffer)
        self.programs = programs_for(structure, tuple(rows.settings(buffer)), columns is not None)
        self._shield = Shield(device := some_leaf.addressable_shards[0].device)
        self.on_cpu, self._devices = device.platform == "cpu", some_leaf.devices()
        self._last_form: Form | None = None
        self._shield.run(lambda: self.hold(buffer, columns))

    @property
    def added(self) -> int:
        return min(self._added_elsewhere + self.pending.rows_so_far, 2**31 - 1)

    def turn(self, even_in_a_trace: bool = False) -> Any:
        """The lock that makes calls take turns, once this call is known to be allowed."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "this ReplayMemory belongs to the process that made it, and this is a forked "
                "child, whose adds would be lost. Send the steps to the parent, and add them there."
            )
        if is_tracing() and not even_in_a_trace:
            raise TypeError(
                "a ReplayMemory is mutable, so it cannot be used inside jit, vmap or scan. Give "
                "your learner to memory.train, or pass it the batch; for a fully jitted loop, use "
                "a buffer."
            )
        return self._lock

    def read(self, read: Callable[[Buffer], T]) -> T:
        """`read(buffer)`, as a whole call."""
        with self.turn():
            return self.run(lambda: self.finished(read(self.buffer)))

    def run(self, task: Callable[[], T], *, reports_failures: bool = True) -> T:
        """`task()`, once the pending calls are applied."""

        def apply_and_run() -> T:
            self._apply_all(self._groups(reports_failures))
            return task()

        return self._shield.run(apply_and_run)

    def draw(self, draw: Draw, header: bytes, size: int) -> Any:
        """Draw about `size` bytes, in one compiled call with the newest update and adds."""

        def apply_and_draw() -> Any:
            groups = self._groups(reports_failures=True)
            adds = groups.pop() if groups and groups[-1].joins_a_draw else None
            update = groups.pop() if groups and groups[-1].form is None else None
            self._apply_all(groups)
            # An add of nothing saves compiling the same program without an add.
            self._last_form = form = adds.form if adds else self._last_form
            return self._step(update, adds or Group([], form), draw, header, size)

        return self._shield.run(apply_and_draw)

    # Only tasks may use what follows.

    @property
    def buffer(self) -> Buffer:
        """Good until the next write."""
        return self.programs.structure.unflatten(self.leaves)

    def hold(self, buffer: Buffer, columns: Columns | None) -> None:
        """Swap in a buffer of the same structure."""
        self.leaves: Leaves = jax.tree.leaves(buffer)
        self.columns = columns
        self.count_added()

    def finished(self, result: T) -> T:
        """The `result` of a read, once it is safe to write again."""
        # The host's rows must not change under a read. And on JAX 0.5's CPU, a read that fails
        # spoils a donation that is waiting for it.
        return jax.block_until_ready(result) if self.columns or self.on_cpu else result

    def write(self, change: Change) -> None:
        sources: list[np.ndarray] = []
        change = jax.block_until_ready(with_tickets(change, sources) if self.columns else change)
        self.leaves, writes = self.programs.write(self.leaves, jax.tree.map(self.usable, change))
        if self.columns:
            self.columns.write(writes, sources)

    def count_added(self) -> None:
        """Take `added` from the buffer, after a write that was no pending add has changed it."""
        self._added_elsewhere = int(self.buffer.added) - self.pending.rows_applied

    def _groups(self, reports_failures: bool) -> list[Group]:
        groups = self.pending.groups()
        if reports_failures and self.pending.failures:
            raise self.pending.failures.pop(0)
        return groups

    def _apply_all(self, groups: list[Group]) -> None:
        while groups:
            run, form = groups[:GROUPS_IN_A_SCAN], groups[0].form
            alike = all(group.is_usual and group.form is form for group in run)
            if form and alike and len(run) == GROUPS_IN_A_SCAN and not self.columns:
                words, sent, _ = zip(*(form.joined(x.calls) for x in run), strict=True)
                stacked = [np.stack(leaf) for leaf in zip(*sent, strict=True)]
                steps = np.frombuffer(b"".join(words), np.uint32).reshape(len(run), -1)
                self.leaves = self.programs.add_each(self.leaves, form, steps, stacked)
                self.pending.remove(run)
                groups = groups[len(run) :]
            elif form:
                self._step(None, groups.pop(0))
            else:  # An update shares its call with the short adds that follow it.
                update = groups.pop(0)
                self._step(
                    update, groups.pop(0) if groups and groups[0].is_usual else Group([], None)
                )

    def _step(
        self,
        update: Group | None,
        adds: Group,
        draw: Draw | None = None,
        header: bytes = b"",
        size: int = 0,
    ) -> Any:
        """Make `update` and `adds`, which are the oldest pending calls, and draw."""
        words, sent, kept = adds.form.joined(adds.calls) if adds.form else (b"", [], [])
        size += len(words) + sum([x.nbytes for x in sent])
        program = self.programs.small_step if size < WORTH_SPLITTING else self.programs.large_step
        arrays = update and tuple(map(self.usable, update.calls[0].arrays))
        self.leaves, writes, result = program(
            self.leaves, adds.form, draw, arrays, np.frombuffer(header + words, np.uint32), sent
        )
        self.pending.remove([update, adds] if update else [adds])
        if self.columns:
            self.columns.write(writes, kept)
        return result

    def usable(self, x: Any) -> Any:
        """An input that does not pull the buffer to another device."""
        is_elsewhere = isinstance(x, Array) and x.committed and not x.devices() <= self._devices
        return jax.device_get(x) if is_elsewhere else x


def _abstract(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement(x))
