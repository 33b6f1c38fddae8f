"""Saves a memory as it was at one moment, while it goes on changing.

Only the bookkeeping is copied. The rows are read from the live table, and the owner hands over the
old content of each row that it is about to overwrite.
"""

import logging
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.checkpoints.locations import Location, PathLike
from jaxreplay._src.checkpoints.tables import table_reader
from jaxreplay._src.checkpoints.writer import Notes, save_rows
from jaxreplay._src.memory.host_table import HostTable
from jaxreplay._src.memory.owner import Owner
from jaxreplay._src.memory.programs import OldRows, copied
from jaxreplay._src.memory.shield import uninterrupted
from jaxreplay._src.xla.indexing import NOWHERE

_MOST_KEPT = 2**30  # bytes of old rows, beyond which overwriting more waits for the save
_BYTES_OF_AN_ENTRY = 300


def save(
    owner: Owner, path: PathLike, wait: bool, notes: Callable[[], Notes]
) -> Future[None] | None:
    if not wait and not all(x.sharding.is_fully_addressable for x in owner.leaves):
        # Several processes must call their devices in the same order, so training cannot go on.
        save(owner, path, True, notes)
        (done := Future[None]()).set_result(None)
        return done
    if not wait:  # A wrong path is refused now, and a later change of directory does not move it.
        path = Location.of(path, reading=False).local or path
    moment = Moment(owner, path)

    def begin() -> None:
        moment.begin(notes())
        if not wait:
            future = BackgroundSave(moment)
            moment.thread.start()
            owner.background_save = future

    try:
        with owner.after_saves(to_save=True):
            if (earlier := owner.background_save) and not wait:
                earlier.raise_if_unreported()
            owner.run(begin, reports_failures=False)
            if not wait:
                return owner.background_save
        moment.write()
        moment.end()  # not in a `finally`, whose first line an interrupt could skip
    except BaseException:
        if moment.thread is threading.current_thread() or moment.thread.ident is None:
            moment.end()
        raise
    # This may be a job's last chance to save, so the older failure comes second.
    return earlier and earlier.raise_if_unreported()


class Moment:
    """One save. `begin` is a task for the owner, after which `thread` must call `write`."""

    def __init__(self, owner: Owner, path: PathLike) -> None:
        self._owner, self._path, self.thread = owner, path, threading.current_thread()
        # By pool, row and any shard: some old rows' leaves, and this row's place among them.
        self._kept: dict[tuple[int, ...], tuple[list[np.ndarray], int]] = {}
        self._unread = 0, 0  # the first pool and row that the save has yet to read
        row_bytes = max(pool.stored.nbytes for pool in owner.config.pools)
        self._most_rows = _MOST_KEPT // (row_bytes + _BYTES_OF_AN_ENTRY)

    def begin(self, notes: Notes) -> None:
        bookkeeping = state.with_tables(self._owner.buffer, None)
        self._bookkeeping = jax.block_until_ready(copied(bookkeeping))
        counts = zip(self._owner.added_elsewhere, self._owner.pending.applied, strict=False)
        self._notes = notes | {"added": [x + y for x, y in counts]}
        self._owner.saves.append(self)

    def write(self) -> None:
        self._owner.shield.run_interruptibly(
            lambda: save_rows(self._path, self._bookkeeping, self._read, self._notes, quietly=True)
        )

    def end(self) -> None:
        if self in self._owner.saves:
            self._owner.saves.remove(self)
        self._kept.clear()

    def keep(self, old_rows: OldRows) -> None:
        """Take in rows that are about to be overwritten."""
        is_elsewhere = self.thread is not threading.current_thread()
        while is_elsewhere and len(self._kept) > self._most_rows and self in self._owner.saves:
            time.sleep(0.005)
        for pool, writes in enumerate(old_rows):
            for rows, leaves in writes:
                *shards, _ = at = np.nonzero(rows != NOWHERE)
                leaves = [leaf[at] for leaf in leaves]
                for i, key in enumerate(np.stack([rows[at], *shards], 1).tolist()):
                    if (pool, key[0]) >= self._unread:
                        self._kept.setdefault((pool, *key), (leaves, i))

    def _read(self, pool: int, start: int, n: int) -> list[Any]:
        """The live rows are read first, so any that changed meanwhile are among those kept."""
        leaves, host = uninterrupted(self._read_device, pool, start, n), self._owner.host
        if host is not None:
            table = state.tables(self._owner.like)[pool]
            for name in table.large:
                rows = np.arange(start, min(start + n, table.rows))
                leaves.insert(name[1], host.columns[name].read(rows))
        self._unread = pool, start + n
        for key in [key for key in list(self._kept) if key[:2] < self._unread]:
            (old, i), (_, row, *shard) = self._kept.pop(key), key
            if key[:2] >= (pool, start):  # The save skips chunks that held nothing.
                for position, values in enumerate(old):
                    if values.size:
                        leaves[position] = np.require(leaves[position], requirements="W")
                        leaves[position][(*shard, row - start)] = values[i]
        return leaves

    def _read_device(self, pool: int, start: int, n: int) -> list[Any]:
        with self._owner.donating:
            buffer = self._owner.buffer
            tables = [x.small if isinstance(x, HostTable) else x for x in state.tables(buffer)]
            return list(table_reader(state.with_tables(buffer, tables))(pool, start, n))


class BackgroundSave(Future[None]):
    """Writes a `moment` in a thread, and knows whether anybody has seen that fail."""

    def __init__(self, moment: Moment) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._unreported: list[str] = []
        weakref.finalize(self, _log_failures, self._unreported)
        # The interpreter's exit waits for a thread that is no daemon.
        moment.thread = threading.Thread(
            target=self._run, args=(moment,), name="jaxreplay save", daemon=False
        )

    def _run(self, moment: Moment) -> None:
        try:
            try:
                moment.write()
            finally:
                moment.end()
        except Exception as error:
            error.add_note("This came from a save in the background, which wrote no checkpoint.")
            self._unreported.append(repr(error))
            self.set_exception(error)
        else:
            self.set_result(None)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._unreported.clear()
        return error

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()

    def raise_if_unreported(self) -> None:
        super().exception()  # waits
        if self._unreported:
            self.result()


def _log_failures(failures: list[str]) -> None:
    """At exit, or when the memory goes, no later save can raise them."""
    for failure in failures:
        logging.getLogger("jaxreplay").error("A save in the background failed: %s", failure)
