"""Keeps the running actors busy: starts them, asks them for chunks, and sends them weights."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import math
import queue
import threading
import time
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.actors.engines import Ray, Threads
from jaxreplay._src.actors.worker import Chunk
from jaxreplay._src.inputs.casts import owned
from jaxreplay._src.records import PyTree

_AHEAD = 2  # So many chunks are asked of an actor at once, so that it never waits for a request.
Bell = queue.SimpleQueue[None]  # Ctrl-C inside `concurrent.futures.wait` can leave futures locked.


@dataclasses.dataclass
class Request:
    future: Future[Chunk]
    version: int  # of the weights
    size: int  # how many yields of the backlog it takes up
    arrival: float = math.inf

    @property
    def has_arrived(self) -> bool:
        return self.arrival < math.inf


@dataclasses.dataclass(eq=False)
class Life:
    """One actor, from a start to its end."""

    number: int
    restarts: int
    worker: Any
    started: Future[Any]  # done once the engine has found a place for the worker
    room: int  # how many more yields may be asked of it
    unstored: collections.deque[Request] = dataclasses.field(default_factory=collections.deque)
    unanswered: collections.deque[Request] = dataclasses.field(default_factory=collections.deque)
    version: int | None = None  # of the weights that it was last sent
    is_over: bool = False  # whether its last chunk has been asked for
    silence: float = 0.0  # for how many seconds it has owed steps
    pending: float = 0.0  # for how many seconds it has waited to be started


class Crew:
    """The lives of the actors. Stopping them waits for `grace` seconds at most.

    The learner asks for a new chunk whenever it has stored one. With a `backlog`, a thread also
    asks whenever one arrives, so that the actors go on while the learner is busy.
    """

    def __init__(
        self, engine: Threads | Ray, weights: PyTree, chunk: int, backlog: int | None, grace: float
    ) -> None:
        self.lives: list[Life] = []
        self._engine, self._chunk, self._backlog, self._grace = engine, chunk, backlog, grace
        self._published: tuple[int, PyTree] = -1, None  # the newest version, and its weights
        self._packed: tuple[int, Any] = -1, None  # the last that was sent, in the engine's form
        self.publish(weights)
        self._hung: list[Any] = []  # threads that have been given up
        self._lock = threading.Lock()  # for asking
        self._bells = [Bell()]  # Each arrival rings the learner's, and that of any asking thread.
        self._asker: threading.Thread | None = None
        if backlog is not None:
            self._bells.append(Bell())
            self._asker = threading.Thread(None, self._keep_asking, "jaxreplay asker", daemon=True)
            self._asker.start()
        # A thread that is inside JAX while the interpreter exits would abort the process.
        atexit.register(self.close)

    @property
    def version(self) -> int:
        return self._published[0]

    def publish(self, weights: PyTree) -> None:
        self._published = self.version + 1, _copied(jax.tree.map(owned, weights))

    def start(self, number: int, restarts: int) -> None:
        worker, started = self._engine.start(number, restarts)
        life = Life(number, restarts, worker, started, self._backlog or _AHEAD * self._chunk)
        self.lives = [*self.lives, life]
        self._ask(life)

    def first_arrived(self, seconds: float) -> Life | None:
        """The life whose chunk arrived first, if one comes within so many seconds."""
        while not self._bells[0].empty():
            self._bells[0].get()
        if not any(life.unstored[0].has_arrived for life in self.lives):
            with contextlib.suppress(queue.Empty):
                self._bells[0].get(timeout=seconds)
        ready = (life for life in self.lives if life.unstored[0].has_arrived)
        return min(ready, key=lambda life: life.unstored[0].arrival, default=None)

    def count_arrived(self) -> int:
        return sum(x.has_arrived for life in self.lives for x in life.unstored.copy())

    def release(self, life: Life) -> None:
        """Forget the oldest request, whose chunk has been stored, and ask for more in its place."""
        with self._lock:
            self._settle(life)
            life.room += life.unstored.popleft().size
        self._ask(life)

    def stop(self, lives: list[Life], waits: bool = True) -> None:
        with self._lock:
            self.lives = [life for life in self.lives if life not in lives]
            for life in lives:
                life.is_over = True
        if lives:
            waits = waits and any(life.started.done() for life in lives)
            self._hung += self._engine.stop([x.worker for x in lives], self._grace if waits else 0)

    def last_requests(self, life: Life) -> Iterator[Request]:
        """The answered requests that a stopped life has left, in order."""
        for request in life.unstored:
            try:  # A result may still be on its way from another process.
                request.future.exception(0 if life.worker in self._hung else self._grace)
            except TimeoutError:
                return
            yield request

    def close(self) -> list[str]:
        """Stop everything, and return the names of the threads that still run."""
        atexit.unregister(self.close)
        self.stop(self.lives)
        if (asker := self._asker) is not None:
            self._asker = None
            self._bells[1].put(None)
            asker.join()
        hung, self._hung = self._hung and self._engine.stop(self._hung, min(self._grace, 1)), []
        return [thread.name for thread in hung]

    def _keep_asking(self) -> None:
        while self._bells[1].get() is None and self._asker is not None:
            for life in self.lives:
                self._ask(life)

    def _ask(self, life: Life) -> None:
        with self._lock:
            self._settle(life)
            while not life.is_over and life.room and len(life.unanswered) < _AHEAD:
                (version, weights), size = self._published, min(self._chunk, life.room)
                if (is_behind := life.version != version) and self._packed[0] != version:
                    self._packed = version, self._engine.packed(weights)
                future = self._engine.request(
                    life.worker, size, is_behind, self._packed[1] if is_behind else None
                )
                request = Request(future, version, size)
                life.unstored.append(request)
                life.unanswered.append(request)
                life.version, life.room = version, life.room - size
                future.add_done_callback(
                    functools.partial(_arrive, weakref.ref(request), self._bells)
                )

    def _settle(self, life: Life) -> None:
        """Take note of the answers that have arrived."""
        while life.unanswered and life.unanswered[0].has_arrived:
            request = life.unanswered.popleft()
            if request.future.exception() is not None or (chunk := request.future.result()).is_last:
                life.is_over = True
            elif self._backlog is not None:  # A slow actor's chunk is shorter than was asked.
                life.room, request.size = life.room + request.size - chunk.yields, chunk.yields


def _arrive(reference: weakref.ref[Request], bells: list[Bell], _: Any) -> None:
    """The reference is weak, since a cycle through the future would keep stored chunks alive."""
    if (request := reference()) is not None:
        request.arrival = time.monotonic()
        for bell in bells:
            bell.put(None)


_copied = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
