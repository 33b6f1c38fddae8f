"""Holds a buffer between calls, and runs jobs on it in place.

A job is `(function, *static arguments)`, and is called as `function(buffer, *static, *args)`.
Equal jobs share their compiled programs. Callers hold the memory's lock.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.host.blocks import HEADER, Block, Kind, padded
from jaxreplay._src.host.interrupts import Uninterrupted
from jaxreplay._src.host.programs import Program
from jaxreplay._src.host.queues import Form, Queue
from jaxreplay._src.host.stages import Staged
from jaxreplay._src.host.stores import Columns, Store, gather, scatter
from jaxreplay._src.host.tables import take_writes
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.compat import is_tracing

Job = tuple[Any, ...]
_RIDERS = 3  # so many kinds of add may be compiled into other jobs; the rest travel alone
_KEPT_BYTES = 2**22  # a larger block is sent at once, and not kept for the next add
_PROGRAMS = 256


class Owner:
    def __init__(self, store: Store, buffer: Buffer, columns: Columns) -> None:
        self.store, self.columns = store, columns
        self.leaves, self._structure = jax.tree.flatten(buffer)
        self.like = jax.eval_shape(lambda: buffer)
        self._added = int(buffer.added)
        self._queues: dict[Kind, Queue] = {}
        self._queue: Queue | None = None  # the only one in which adds may wait
        self._riders: list[Queue] = []
        self._programs: dict[Hashable, Any] = {}  # hashing a structure is too slow for every call

    @property
    def buffer(self) -> Buffer:
        """Without the waiting adds, and good until the next job."""
        return jax.tree.unflatten(self._structure, self.leaves)

    @property
    def added(self) -> int:
        return min(self._added + (self._queue.added if self._queue else 0), 2**31 - 1)

    def hold(self, buffer: Buffer, columns: Columns) -> None:
        """Swap in a buffer of the same structure, and drop any waiting adds."""
        leaves, added = jax.tree.leaves(buffer), int(buffer.added)
        with Uninterrupted(lambda: True):
            self.leaves, self.columns, self._added = leaves, self.columns | columns, added
            self._empty_queue()

    # Adds

    def offer(self, form: Form, items: PyTree, priority: Any, mask: Any) -> bool:
        """Let an unchecked add wait, if it has that form."""
        self._make_room(form.queue)
        return form.offer(items, priority, mask)

    def put(self, pool: int, shape: Shape, items: PyTree, priority: Any, mask: Any) -> Form | None:
        """Take a checked add. Returns its form, if later adds may use that."""
        core, lanes = self.like._router.cores[pool], self.lanes(pool)
        time = padded(math.prod(shape) // lanes)
        kind = Kind(core.signature.spec, pool, time, lanes, priority is not None)
        form = Form(self._queues.get(kind) or Queue(kind, kind.can_merge(core)), shape)
        self._make_room(form.queue)
        form.put(items, priority, mask)
        if kind.bytes <= _KEPT_BYTES:
            self._queues[kind] = form.queue
            return form
        self._make_room(None)
        return None

    def lanes(self, pool: int) -> int:
        """How many rows of an add stand side by side: its environments, or else its shards."""
        router = self.like._router
        return getattr(router.cores[pool].signature, "num_envs", 1) * router.shards

    def _make_room(self, queue: Queue | None) -> None:
        if queue is not self._queue or (queue and queue.calls == queue.kind.depth):
            self.flush()
            self._queue = queue

    def flush(self) -> None:
        if (queue := self._queue) is not None and queue.calls:
            merged = queue.can_merge and queue.calls == queue.kind.depth
            program = self._program(_flushing, (queue, merged), queue.kind, merged)
            self._donate(program, queue.sealed())

    # Jobs

    def write(self, job: Job, *args: PyTree) -> None:
        """Run a job that returns the new buffer."""
        self.flush()
        self._donate(self._program(_writing, job, job), *args)

    def read(self, job: Job, *args: PyTree) -> Any:
        """Run a job that returns a result."""
        self.flush()
        program = self._program(_reading, job, job)
        if not self.store.on_host:
            return program(self.leaves, *args)
        leaves, structure = jax.tree.flatten(args)
        key = Staged, job, structure, *map(jax.typeof, leaves)
        staged = self._remembered(key, lambda: Staged(program.plain, self.leaves, *args))
        return staged(functools.partial(gather, self.columns), self.leaves, *args)

    def ride(self, job: Job, numbers: Any, *args: PyTree) -> Any:
        """In one call, make the waiting adds and run a job that returns `(buffer, result)`.

        The job gets the header's `numbers` before `args`. If the call could fail after it has
        taken the buffer, or needs the host, it is not made and the result is None.
        """
        if self.store.on_host or jax.config.jax_debug_nans or jax.config.jax_debug_infs:  # type: ignore[attr-defined]
            return None
        queue = self._rider()
        block = queue.sealed(numbers) if queue else _bare(numbers)
        program = self._program(_riding, (job, queue), job, queue and queue.kind)
        if program.prepare(self.leaves, block, *args).calls_back:
            return None
        return self._donate(program, block, *args)

    def _rider(self) -> Queue | None:
        """The queue to send along. An empty one spares a program for when nothing waits."""
        if (queue := self._queue) is not None and queue not in self._riders:
            if queue.calls and len(self._riders) < _RIDERS:
                self._riders.append(queue)
            else:
                self.flush()
        return queue if queue in self._riders else next(iter(self._riders), None)

    def _donate(self, program: Program, *args: PyTree) -> Any:
        """Keep the buffer that `program` returns, which holds every waiting add."""
        old = self.leaves
        with Uninterrupted(lambda: any(x.is_deleted() for x in old)):
            leaves, writes, result = program(old, *args)
            self.leaves, self._added = leaves, self.added
            self._empty_queue()
            scatter(self.columns, writes)
        return result

    def _empty_queue(self) -> None:
        if self._queue is not None:
            self._queue.calls = 0

    def _program(self, make: Callable[..., Program], key: Hashable, *static: Any) -> Program:
        refuse_tracing()
        return self._remembered((make, key), lambda: make(self._structure, *static))

    def _remembered(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if (program := self._programs.get(key)) is None:
            if len(self._programs) == _PROGRAMS:  # as when each call brings a new lambda
                del self._programs[next(iter(self._programs))]
            program = self._programs[key] = make()
        return program


def refuse_tracing() -> None:
    if is_tracing():
        raise TypeError(
            "a ReplayMemory is mutable, so it cannot be used inside jit, vmap or scan. Give your "
            "learner to memory.train, or pass it the batch; for a fully jitted loop, use a buffer."
        )


def _bare(numbers: Any) -> Block:
    words = np.zeros(HEADER, np.uint32)
    words[1:] = numbers
    return [words]


# Each of these makes a program of the buffer's leaves. Memories of one structure share it.


@functools.lru_cache(_PROGRAMS)
def _flushing(structure: Any, kind: Kind, merged: bool) -> Program:
    def flush(leaves: list[Any], block: Block) -> Any:
        add = kind.add_as_one if merged else kind.add_each
        buffer, writes = add(structure.unflatten(leaves), block)
        return jax.tree.leaves(buffer), writes, None

    return Program(flush, donates=True)


@functools.lru_cache(_PROGRAMS)
def _writing(structure: Any, job: Job) -> Program:
    def write(leaves: list[Any], *args: PyTree) -> Any:
        buffer, writes = take_writes(job[0](structure.unflatten(leaves), *job[1:], *args))
        return jax.tree.leaves(buffer), writes, None

    return Program(write, donates=True)


@functools.lru_cache(_PROGRAMS)
def _reading(structure: Any, job: Job) -> Program:
    def read(leaves: list[Any], *args: PyTree) -> Any:
        return job[0](structure.unflatten(leaves), *job[1:], *args)

    return Program(read, donates=False)


@functools.lru_cache(_PROGRAMS)
def _riding(structure: Any, job: Job, kind: Kind | None) -> Program:
    def ride(leaves: list[Any], block: Block, *args: PyTree) -> Any:
        buffer = structure.unflatten(leaves)
        if kind is not None:
            buffer, _ = kind.add_each(buffer, block)
        buffer, result = job[0](buffer, *job[1:], block[0][1:HEADER], *args)
        return jax.tree.leaves(buffer), [], result

    return Program(ride, donates=True)
