"""Holds a memory's buffer, and changes it in place.

Adds, ends of episodes and updates of priorities wait in `pending`. Every other call is a task,
which runs behind the shield and first applies what waited. Only programs of our own donate the
buffer, and only to inputs that are known to be sound. So neither the user's code nor a signal can
lose it.

A thread that takes several of these locks takes them in this order:

    _adding     to check an add and queue it. Only a load or a transfer holds it for long.
    _turn       for a whole call, such as `train`. An add takes it only if the queue is huge.
    donating    while `leaves` are replaced, since a save reads them without taking a turn
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.memory.adds import Add, Form
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.gaps import Gaps
from jaxreplay._src.memory.host_table import HostLeaves, with_tickets
from jaxreplay._src.memory.pending import GROUPS_IN_A_SCAN, Group, Pending, Update
from jaxreplay._src.memory.programs import WORTH_SPLITTING, Leaves, OldRows, programs_for
from jaxreplay._src.memory.shield import Shield
from jaxreplay._src.state import Change, placement
from jaxreplay._src.xla.compat import is_tracing

T = TypeVar("T")
MOST_PENDING = 2**30  # bytes, beyond which an add waits for its turn
_LONG_QUEUE = 4096  # calls


class Owner:
    """`host` has the buffer's large leaves, and is None if it all lies on the device."""

    def __init__(self, buffer: Buffer, host: HostLeaves | None) -> None:
        self.like: Buffer = jax.tree.map(_abstract, buffer)
        self.config = state.config_of(buffer)
        pools = self.config.pools
        self.pending, self._gaps = Pending(len(pools)), list(map(Gaps.of, pools))
        # For each pool, how often a load or a transfer has taken a recorder's episodes away.
        self.refills = [0] * len(pools)
        # For each pool, the token of the recorder that added last. None stands for `memory.add`.
        self.recorders: list[object] = [None] * len(pools)
        self.saves: list[Any] = []  # the `Moment`s that are being saved
        self.background_save: Any = None  # the last one
        # They are reentrant, since a signal handler may call in while its thread holds them.
        self._adding, self._turn, self.donating = (threading.RLock() for _ in range(3))
        self._process, self._last_thread = os.getpid(), threading.get_ident()
        self._helper: threading.Thread | None = None
        (some_leaf, *_), structure = jax.tree.flatten(buffer)
        self.programs = programs_for(structure, pools, host is not None)
        self.shield = Shield(device := some_leaf.addressable_shards[0].device)
        self._on_cpu, self._devices = device.platform == "cpu", some_leaf.devices()
        self._last_form: Form | None = None
        self.hold(buffer, host)
        # The buffer's own counts stop at 2**31 - 1. Ours are these, plus the totals of `pending`.
        self.added_elsewhere = self.shield.run(self.counts)

    def added(self, pool: int) -> int:
        return self.added_elsewhere[pool] + self.pending.totals[pool]

    # Taking turns

    def refuse_misuse(self, may_be_tracing: bool = False) -> None:
        if os.getpid() != self._process:
            raise RuntimeError(
                "this ReplayMemory belongs to the process that made it, and this is a forked "
                "child, whose adds would be lost. Send the steps to the parent, and add them there."
            )
        if not may_be_tracing and is_tracing():
            raise TypeError(
                "a ReplayMemory is mutable, so it cannot be used inside jit, vmap or scan. Give "
                "your learner to memory.train, or pass it the batch; for a fully jitted loop, use "
                "a buffer."
            )

    def turn(self) -> Any:
        """The lock that makes calls take turns, once this call is known to be allowed."""
        self.refuse_misuse()
        self._last_thread = threading.get_ident()
        return self._turn

    @contextlib.contextmanager
    def after_saves(self, *, to_save: bool = False, stops_adds: bool = False) -> Iterator[None]:
        """A turn during which no other thread is saving. It holds no lock while it waits."""
        # A signal handler may save wherever it finds itself: in a trace, or in another save.
        self.refuse_misuse(may_be_tracing=to_save)
        me = threading.current_thread()
        if not to_save and any(save.thread is me for save in self.saves):
            raise RuntimeError(
                "this call must wait for the save that its signal handler has interrupted. Set a "
                "flag in the handler, and make the call afterwards."
            )
        while True:
            while any(save.thread is not me for save in list(self.saves)):
                time.sleep(0.005)
            with self._adding if stops_adds else contextlib.nullcontext(), self._turn:
                if all(save.thread is me for save in list(self.saves)):
                    yield
                    return

    def read(self, read: Callable[[Buffer], T]) -> T:
        """`read(buffer)`, as a whole call."""
        with self.turn():
            return self.run(lambda: self.finished(read(self.buffer)))

    def run(self, task: Callable[[], T], *, reports_failures: bool = True) -> T:
        """During a turn: `task()`, once the pending calls are applied."""

        def apply_and_run() -> T:
            self._apply_all(self._groups(reports_failures))
            return task()

        return self.shield.run(apply_and_run)

    def draw(self, draw: Draw, header: bytes, size: int) -> Any:
        """Draw about `size` bytes, in one compiled call with the newest update and adds."""

        def apply_and_draw() -> Any:
            groups = self._groups(reports_failures=True)
            adds = groups.pop() if groups and groups[-1].joins_a_draw else None
            update = groups.pop() if groups and groups[-1].is_update else None
            self._apply_all(groups)
            # An add of nothing saves compiling the same program without an add.
            self._last_form = form = adds.form if adds else self._last_form
            return self._step(update, adds or Group([], form), draw, header, size)

        return self.shield.run(apply_and_draw)

    # Queueing

    def add(self, add: Add, recorder: object) -> None:
        """A recorder's steps have no gaps, and share no episode with another writer's."""
        pool = add.form.pool
        gaps = self._gaps[pool]
        with self._adding:
            if self.host:
                self.host.admit(add.time * add.form.step_bytes)
            if gaps and recorder is None:
                gaps.check(add)
            elif gaps:
                gaps.forget()
            if self.recorders[pool] is not recorder:
                if self.added(pool):
                    name = self.config.names[pool] if self.config.names else None
                    self.pending.append(state.checker(self.like).end_episodes(pool=name))
                self.recorders[pool] = recorder
            self.pending.append(add)
            if gaps and recorder is None:
                gaps.follow(add)
        if self.pending.fullness >= 1:
            self._relieve()

    def end_episodes(self, change: Change, where: np.ndarray) -> None:
        with self._adding:
            self.forget_episodes(change.pool, where)
            self.pending.append(change)
        if self.pending.fullness >= 1:
            self._relieve()

    def update(self, update: Update) -> None:
        """Call it during a turn."""
        self.pending.append(update)
        if self.pending.fullness >= 1:
            self._relieve()

    def forget_episodes(self, pool: int | None, where: np.ndarray | None = None) -> None:
        """Let the next steps of a pool, or of all, start anywhere."""
        with self._adding:
            for i, gaps in enumerate(self._gaps):
                if gaps and pool in (None, i):
                    gaps.forget(where)

    def _relieve(self) -> None:
        """Have a full queue applied. That may take a compilation, or the learner's priorities.

        So a thread that only adds, such as a robot's, leaves it to a helper.
        """
        if self.pending.nbytes > MOST_PENDING:
            return self._apply_pending()
        if self._last_thread == threading.get_ident() and self.shield.run(self._apply_if_free):
            return None
        if self._helper is None or not self._helper.is_alive():
            self._helper = threading.Thread(target=self._help, name="jaxreplay adds", daemon=False)
            self._helper.start()
        elif len(self.pending.queue) > _LONG_QUEUE:
            time.sleep(0)  # Threads that add at full speed must not keep the GIL from it.
        return None

    def _apply_pending(self) -> None:
        with self._turn:
            self.run(lambda: None, reports_failures=False)

    def _apply_if_free(self) -> bool:
        if is_free := self._turn.acquire(blocking=False):
            try:
                self._apply_all(self._groups(reports_failures=False))
            finally:
                self._turn.release()
        return is_free

    def _help(self) -> None:
        # Calls that fail stay in the queue, so the next task tries again and raises the error.
        with contextlib.suppress(Exception):
            self._apply_pending()

    # Only tasks may use what follows.

    @property
    def buffer(self) -> Buffer:
        """Good until the next write."""
        return self.programs.structure.unflatten(self.leaves)

    def hold(self, buffer: Buffer, host: HostLeaves | None) -> None:
        """Swap in a buffer of the same structure."""
        self.leaves: Leaves = jax.tree.leaves(buffer)
        self.host = host

    def counts(self) -> list[int]:
        """The buffer's own `added`, for each pool."""
        buffer = self.buffer
        pools = buffer.pools.values() if isinstance(buffer, Mixture) else [buffer]
        return [int(pool.added) for pool in pools]

    def finished(self, result: T) -> T:
        """The `result` of a read, once it is safe to write again."""
        # The host's rows must not change under a read. And on JAX 0.5's CPU, a read that fails
        # spoils a donation that is waiting for it.
        return jax.block_until_ready(result) if self.host or self._on_cpu else result

    def write(self, change: Change, queued: Sequence[Group] = ()) -> None:
        """Make a change. If it was `queued`, it leaves the queue."""
        sources: list[np.ndarray] = []
        change = jax.block_until_ready(with_tickets(change, sources) if self.host else change)
        change = jax.tree.map(self.usable, change)
        if self.saves and change.data_axes is not None:
            self._keep_for_saves(self.programs.before_write(self.leaves, change))
        with self.donating:
            self.leaves, writes = self.programs.write(self.leaves, change)
        self.pending.remove(queued)
        if self.host:
            self.host.write(writes, sources)

    def usable(self, x: Any) -> Any:
        """An input that does not pull the buffer to another device."""
        is_elsewhere = isinstance(x, Array) and x.committed and not x.devices() <= self._devices
        return jax.device_get(x) if is_elsewhere else x

    def _groups(self, reports_failures: bool) -> list[Group]:
        if self.host:
            self.host.finish()
        groups = self.pending.groups()
        if reports_failures and self.pending.failures:
            raise self.pending.failures.pop(0)
        return groups

    def _apply_all(self, groups: list[Group]) -> None:
        groups, may_scan = groups[::-1], not self.host and not self.saves
        while groups:
            run, form = groups[: -GROUPS_IN_A_SCAN - 1 : -1], groups[-1].form
            is_run = may_scan and form and len(run) == GROUPS_IN_A_SCAN
            if form and is_run and all(x.is_usual and x.form is form for x in run):
                words, sent, _ = zip(*(form.joined(x.calls) for x in run), strict=True)
                stacked = [np.stack(leaf) for leaf in zip(*sent, strict=True)]
                steps = np.frombuffer(b"".join(words), np.uint32).reshape(len(run), -1)
                self.leaves = self.programs.add_each(self.leaves, form, steps, stacked)
                self.pending.remove(run)
                del groups[-len(run) :]
            elif form:
                self._step(None, groups.pop())
            elif groups[-1].is_update:  # It shares its call with the short adds that follow it.
                update = groups.pop()
                adds = groups.pop() if groups and groups[-1].is_usual else Group([], None)
                self._step(update, adds)
            else:
                self.write(groups[-1].calls[0], [groups.pop()])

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
        if self.saves and adds.form and adds.calls:
            inputs = adds.form, arrays, np.frombuffer(words, np.uint32), sent
            self._keep_for_saves(self.programs.before_step(self.leaves, *inputs))
        with self.donating:
            self.leaves, writes, result = program(
                self.leaves, adds.form, draw, arrays, np.frombuffer(header + words, np.uint32), sent
            )
        self.pending.remove([update, adds] if update else [adds])
        if self.host:
            self.host.write(writes, kept)
        return result

    def _keep_for_saves(self, old_rows: OldRows) -> None:
        old_rows = jax.device_get(old_rows)
        for save in list(self.saves):
            save.keep(old_rows)


def _abstract(x: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement(x))
