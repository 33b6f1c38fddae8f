"""The learner's side: asks actors for chunks, stores them, and restarts actors that fail."""

import collections
import contextlib
import dataclasses
import functools
import math
import queue
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.actors.engines import Ray, Threads
from jaxreplay._src.actors.worker import Actor, Chunk, Job
from jaxreplay._src.buffers import rows as buffer_rows
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import owned
from jaxreplay._src.memory.memory import ReplayMemory, owner_of
from jaxreplay._src.memory.shield import uninterrupted
from jaxreplay._src.records import PyTree

_AHEAD = 2  # chunks that are asked of each actor before the learner needs them
_GRACE = 10.0  # seconds that stopping waits for generators to close, unless `timeout` is less


@dataclasses.dataclass
class _Request:
    future: Future[Chunk]
    version: int  # of the weights
    arrival: float = math.inf

    @property
    def has_arrived(self) -> bool:
        return self.arrival < math.inf


@dataclasses.dataclass(eq=False)
class _Life:
    """One actor, from a start to its end."""

    number: int
    restarts: int
    worker: Any
    requests: collections.deque[_Request] = dataclasses.field(default_factory=collections.deque)
    version: int | None = None  # of the weights that it was last sent
    silence: float = 0.0  # for how many seconds it has owed steps


class Actors:
    """Runs `count` actors, whose steps the learner pulls into its `memory` with `wait`.

    It ends the running episodes of the memory or pool. An actor that raises, dies or stays silent
    has its episodes ended too, and is started again with a warning. Use it in a `with` block.

    Args:
        memory: A `ReplayMemory`. Each actor owns an equal run of its environments.
        act: A function of an `Actor` that returns an iterable, such as a generator. It yields one
            step of the actor's environments at a time; with one environment, that axis may be left
            out. For an item buffer, it yields what `add` takes. What it yields is copied at once.
        count: How many actors to run.
        weights: The first that the actors get: any pytree of arrays.
        engine: `"threads"`, or `"ray"` for other processes and machines, after `ray.init`.
        chunk: An actor sends so many yields at once, or fewer if they take over a second.
        min_size: The first `wait` lasts until the pool has had so many steps, earlier ones too.
        samples_per_step: The rows that the learner draws for each step of one environment, or each
            item. Without it, the learner never waits after the first time.
        max_restarts: For each actor. Past that, `wait` raises with the actor's traceback.
        timeout: The seconds after which an actor that sends nothing has failed.
        pool: If the memory is a mixture, the pool that the actors feed.
        ray_options: Options for each Ray actor, such as `{"num_cpus": 2}`. Workers use JAX's CPU
            back end, unless these ask for an accelerator.

    Example:
        >>> def act(actor):
        ...     for t in range(100):
        ...         yield actor.weights + t
        >>> memory = jaxreplay.ReplayMemory(jaxreplay.item_buffer, 0, 1000)
        >>> with jaxreplay.Actors(memory, act, 2, weights=1000, min_size=200) as actors:
        ...     actors.wait(32)
        >>> len(memory), int(memory.peek(1).data[0])
        (200, 1000)
    """

    def __init__(
        self,
        memory: ReplayMemory,
        act: Callable[[Actor], Iterable[Any]],
        count: int,
        *,
        weights: PyTree = None,
        engine: Literal["threads", "ray"] = "threads",
        chunk: int = 64,
        min_size: int = 1,
        samples_per_step: float | None = None,
        max_restarts: int = 3,
        timeout: float = 300,
        pool: str | None = None,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(memory, ReplayMemory):
            raise TypeError(f"memory must be a ReplayMemory, got {type(memory).__name__}.")
        if not callable(act):
            raise TypeError(f"act must be a function, got {type(act).__name__}. Pass it uncalled.")
        self._memory, self._owner, self._pool = memory, owner_of(memory), pool
        self._position = buffer_rows.position(self._owner.like, pool)
        self._settings = buffer_rows.settings(self._owner.like)[self._position]
        self._count = arguments.integer(count, "count")
        self._min_size = arguments.integer(min_size, "min_size", 0, 2**31 - 1)
        self._max_restarts = arguments.integer(max_restarts, "max_restarts", 0, 2**63)
        self._timeout = _positive(timeout, "timeout")
        self._ratio = (
            None if samples_per_step is None else _positive(samples_per_step, "samples_per_step")
        )
        self._envs = _envs_of_each(self._settings, self._count)
        job = Job(act, self._settings.example, self._envs, arguments.integer(chunk, "chunk"))
        is_ray = arguments.choice(engine, "engine", ("threads", "ray")) == "ray"
        if ray_options and not is_ray:
            raise TypeError("ray_options are for engine='ray'.")
        self._engine = Ray(job, ray_options or {}) if is_ray else Threads(job)
        self._version = -1
        self.publish(weights)

        self._steps = self._rows = self._restarts = self._weights_age = 0
        self._steps_at_first: int | None = None  # when the first `wait` returned
        self._waited, self._looked = 0.0, time.monotonic()
        self._logs: list[Any] = []
        self._error: Exception | None = None  # Every later `wait` raises it.
        self._doorbell: queue.SimpleQueue[None] = queue.SimpleQueue()  # rung at each arrival
        self._lives: list[_Life] = []
        self._hung: list[Any] = []  # threads that have been given up
        self._refills = self._owner.refills[self._position]
        self._earlier = self._of_pool("added")
        self._end_episodes(range(self._count))
        try:
            for number in range(self._count):
                uninterrupted(self._start, number, 0)
        except BaseException:
            self.close()
            raise

    def wait(self, rows: int) -> None:
        """Store chunks, in order of arrival, until the learner may draw `rows` more.

        The first call waits for `min_size` steps and something to draw. With `samples_per_step=r`,
        a later call waits until the rows of earlier calls are at most r times the steps stored
        since the first returned. Without, it stores what has arrived. If all actors have returned
        and the learner may not draw, it raises `EOFError`.
        """
        rows = arguments.integer(rows, "rows", 0)
        if self._error is None and self._refills != self._owner.refills[self._position]:
            self._error = RuntimeError(
                "the memory was loaded or transferred into while its actors ran, so their episodes "
                "are gone. Do that before you start the Actors."
            )
        self._check()
        if self._steps_at_first is not None and self._ratio is None:
            for _ in range(sum(x.has_arrived for life in self._lives for x in life.requests)):
                self._store_next(0)
        while not self._may_draw():
            if not self._lives:
                raise EOFError(
                    f"all actors have returned, and the learner may draw no more. {self._counts}"
                )
            self._store_next(min(self._timeout / 10, 1))
        if self._steps_at_first is None:
            self._steps_at_first = self._steps
        self._rows += rows

    def publish(self, weights: PyTree) -> None:
        """Give the actors new weights, with the next chunks that are asked of them.

        It only copies them on their device, so call it at every update. You may donate them later.
        """
        self._weights, self._packed = _copied(jax.tree.map(owned, weights)), None
        self._version += 1

    def logs(self) -> list[Any]:
        """What the actors logged, in the chunks that were stored since the last call."""
        logs, self._logs = self._logs, []
        return logs

    def stats(self) -> dict[str, float]:
        """Scalars to log: the `steps` stored, the `rows` granted, `restarts` and `seconds_waited`.

        `weights_age` is how many versions behind the last chunk's weights were when it was stored.
        """
        counts = {"steps": self._steps, "rows": self._rows, "restarts": self._restarts}
        return counts | {"seconds_waited": self._waited, "weights_age": self._weights_age}

    def close(self) -> None:
        """Stop the actors, close their generators, drop unstored chunks, and end the episodes."""
        self._error = RuntimeError("these Actors have been closed. Start new ones.")
        uninterrupted(self._retire, list(self._lives), min(self._timeout, _GRACE))
        hung, self._hung = self._hung and self._engine.stop(self._hung, min(self._timeout, 1)), []
        if hung:
            names = ", ".join(thread.name for thread in hung)
            arguments.warn(f"{names} hangs, and a thread cannot be killed. It is left running.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    # Waiting

    def _may_draw(self) -> bool:
        if self._steps_at_first is not None:
            steps = self._steps - self._steps_at_first
            return self._ratio is None or self._rows <= self._ratio * steps
        if self._earlier + self._steps < self._min_size:
            return False
        if self._of_pool("size") > 0:
            return True
        if self._steps > 2 * self._settings.capacity * self._settings.shards + 1000:
            raise RuntimeError(
                f"the actors have filled the memory twice over, and still no example can be drawn. "
                f"Their episodes may be shorter than a window. {self._counts}"
            )
        return False

    def _store_next(self, seconds: float) -> None:
        """Store the chunk that arrived first, if one comes within so many seconds."""
        # Ctrl-C inside `concurrent.futures.wait` can leave the futures locked. A queue is safe.
        while not self._doorbell.empty():
            self._doorbell.get()
        if not any(life.requests[0].has_arrived for life in self._lives):
            start = time.monotonic()
            with contextlib.suppress(queue.Empty):
                self._doorbell.get(timeout=seconds)
            self._waited += time.monotonic() - start
        if ready := [life for life in self._lives if life.requests[0].has_arrived]:
            # An interruption could lose a chunk, and so join steps that do not follow each other.
            uninterrupted(self._store, min(ready, key=lambda life: life.requests[0].arrival))
        self._check()

    def _check(self) -> None:
        """Deal with actors that have been silent for too long, and raise what has gone wrong."""
        # A learner that was away, compiling or saving, may have kept the actors from running.
        now = time.monotonic()
        seconds, self._looked = min(now - self._looked, self._timeout / 5), now
        for life in list(self._lives) if self._error is None else ():
            life.silence += 0 if life.requests[0].has_arrived else seconds
            if life.silence > self._timeout:
                cause = f"sent no step for {self._timeout:g} seconds."
                uninterrupted(self._fail, life, cause, True)
        if self._error is not None:
            raise self._error

    @property
    def _counts(self) -> str:
        return (
            f"The actors have stored {self._steps:,} steps after {self._earlier:,} earlier ones, "
            f"with min_size={self._min_size:,}, and the learner has been granted {self._rows:,} "
            f"rows, with samples_per_step={self._ratio}."
        )

    # The actors' lives

    def _start(self, number: int, restarts: int) -> None:
        self._lives.append(life := _Life(number, restarts, self._engine.start(number, restarts)))
        for _ in range(_AHEAD):
            self._ask(life)

    def _ask(self, life: _Life) -> None:
        if (is_behind := life.version != self._version) and self._packed is None:
            self._packed = self._engine.packed(self._weights)
        future = self._engine.request(life.worker, is_behind, self._packed if is_behind else None)
        life.requests.append(request := _Request(future, self._version))
        life.version = self._version
        future.add_done_callback(functools.partial(_arrive, weakref.ref(request), self._doorbell))

    def _store(self, life: _Life) -> None:
        request = life.requests.popleft()
        if (cause := request.future.exception()) is not None:
            return self._fail(life, f"died: {cause}")
        chunk, envs = request.future.result(), self._envs_of([life.number])
        self._logs += chunk.logs
        self._weights_age = self._version - request.version
        try:
            for items, priority in chunk.adds:
                self._memory.add(items, priority=priority, pool=self._pool, envs=envs)
            self._steps += chunk.steps
            if chunk.refusal is not None:
                raise chunk.refusal
            if not (chunk.has_returned or chunk.failure):
                # Empty chunks must not keep the learner waiting for ever.
                life.silence = 0 if chunk.steps else life.silence + chunk.seconds
                return self._ask(life)
        except Exception as error:
            error.add_note(f"This came from storing the steps of actor {life.number}.")
            self._error = error
        if chunk.failure is not None and self._error is None:
            return self._fail(life, chunk.failure)
        return self._retire([life], min(self._timeout, _GRACE))

    def _fail(self, life: _Life, cause: str, hangs: bool = False) -> None:
        self._retire([life], 0 if hangs else min(self._timeout, _GRACE))
        cause = f"actor {life.number} {cause}"
        if hangs and not self._engine.CAN_KILL:
            self._error = TimeoutError(
                f"{cause} A thread cannot be killed. Raise timeout=, or use engine='ray', which "
                f"restarts such actors. {self._counts}"
            )
        elif life.restarts >= self._max_restarts:
            self._error = RuntimeError(
                f"{cause}\nIt has been restarted max_restarts={life.restarts} times. {self._counts}"
            )
        else:
            self._restarts += 1
            self._start(life.number, life.restarts + 1)
            arguments.warn(f"{cause}\nIts episodes were ended, and it has been started again.")

    def _retire(self, lives: list[_Life], seconds: float) -> None:
        self._lives = [life for life in self._lives if life not in lives]
        if lives:
            try:
                self._end_episodes(life.number for life in lives)
            finally:
                self._hung += self._engine.stop([life.worker for life in lives], seconds)

    # The memory

    def _envs_of(self, numbers: Iterable[int]) -> np.ndarray | None:
        """The environments of these actors, or None if that is all of them."""
        if self._envs is None or self._count == 1:
            return None
        return (
            np.fromiter(numbers, np.int32)[:, None] * self._envs + np.arange(self._envs)
        ).ravel()

    def _end_episodes(self, numbers: Iterable[int]) -> None:
        if self._envs is not None:
            envs, lanes = self._envs_of(numbers), np.arange(self._settings.lanes)
            where = np.isin(lanes, lanes if envs is None else envs)
            self._memory.end_episodes(where=where, pool=self._pool)

    def _of_pool(self, name: str) -> int:
        def read(buffer: Any) -> Any:
            return getattr(buffer if self._pool is None else buffer.pools[self._pool], name)

        return int(self._owner.read(read))


def _arrive(reference: weakref.ref[_Request], doorbell: queue.SimpleQueue[None], _: Any) -> None:
    """The reference is weak, since a cycle through the future would keep stored chunks alive."""
    if (request := reference()) is not None:
        request.arrival = time.monotonic()
        doorbell.put(None)


def _envs_of_each(settings: buffer_rows.Settings, count: int) -> int | None:
    if settings.storage == "items":
        return None
    if not settings.tracks_episodes:
        raise ValueError(
            "the memory's windows could not show where an actor was stopped or restarted. Build it "
            "with episode_end=..."
        )
    if settings.lanes % count:
        raise ValueError(
            f"the memory's {settings.lanes} environments do not divide among {count} actors. Make "
            f"num_envs the number of actors times the environments of each."
        )
    return settings.lanes // count


def _positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not value > 0:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)


_copied = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
