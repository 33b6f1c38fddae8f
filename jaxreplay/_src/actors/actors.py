"""The learner's side: stores the actors' chunks, and restarts actors that fail."""

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.actors.crew import Crew, Life, Request
from jaxreplay._src.actors.engines import Ray, Threads
from jaxreplay._src.actors.worker import Actor, Job
from jaxreplay._src.config import Config
from jaxreplay._src.inputs import arguments
from jaxreplay._src.memory import access
from jaxreplay._src.memory.access import uninterrupted
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.records import PyTree

_GRACE = 10.0  # seconds that stopping waits for generators to close, unless `timeout` is less
_can_draw = jax.jit(state.can_draw, static_argnums=1)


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
        backlog: How many yields of each actor may wait for the learner before that actor pauses.
            None means two chunks. A robot, which must not pause, needs the learner's longest
            absence times its own rate.
        min_size: The first `wait` lasts until the pool has had so many steps, earlier ones too.
        samples_per_step: The rows that the learner draws for each step of one environment, or each
            item. Without it, the learner never waits after the first time.
        max_restarts: For each actor. Past that, `wait` raises with the actor's traceback.
        timeout: The seconds after which an actor that sends nothing has failed.
        pool: If the memory is a mixture, the pool that the actors feed.
        ray_options: Options for each Ray actor, such as `{"num_cpus": 2}`. Workers use JAX's CPU
            back end, unless these ask for an accelerator, whose memory they then take as needed.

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
        backlog: int | None = None,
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
        self._memory, self._pool = memory, pool
        whole = state.config_of(access.like(memory))
        self._position = whole.position(pool)
        self._config = whole.pools[self._position]
        self._count = arguments.integer(count, "count")
        self._min_size = arguments.integer(min_size, "min_size", 0, 2**31 - 1)
        self._max_restarts = arguments.integer(max_restarts, "max_restarts", 0, 2**63)
        self._timeout = _positive(timeout, "timeout")
        self._ratio = (
            None if samples_per_step is None else _positive(samples_per_step, "samples_per_step")
        )
        self._envs = _envs_of_each(self._config, self._count)
        job, chunk = Job(act, self._config.example, self._envs), arguments.integer(chunk, "chunk")
        backlog = None if backlog is None else arguments.integer(backlog, "backlog")
        is_ray = arguments.choice(engine, "engine", ("threads", "ray")) == "ray"
        if ray_options and not is_ray:
            raise TypeError("ray_options are for engine='ray'.")
        self._engine = Ray(job, ray_options or {}) if is_ray else Threads(job)

        self._steps = self._rows = self._restarts = self._weights_age = 0
        self._steps_at_first: int | None = None  # when the first `wait` returned
        self._waited, self._looked = 0.0, time.monotonic()
        self._logs: list[Any] = []
        self._error: Exception | None = None  # Every later `wait` raises it.
        self._refills = access.refills(self._memory, self._position)
        self._earlier = access.added(memory, self._position)
        self._crew = Crew(self._engine, weights, chunk, backlog, min(self._timeout, _GRACE))
        try:
            self._end_episodes(range(self._count))
            for number in range(self._count):
                uninterrupted(self._crew.start, number, 0)
        except BaseException:
            self.close()
            raise

    def wait(self, rows: int) -> None:
        """Store chunks, in order of arrival, until the learner may draw `rows` more.

        The first call waits for `min_size` steps and something to draw. With `samples_per_step=r`,
        a later call waits until the rows of earlier calls are at most r times the steps stored
        since the first returned. Without, it stores what has arrived. Under `Custom`, every call
        also waits while no example has a positive probability. If all actors have returned and the
        learner may not draw, it raises `EOFError`.
        """
        rows = arguments.integer(rows, "rows", 0)
        self._check()
        if self._steps_at_first is not None and self._ratio is None:
            for _ in range(self._crew.count_arrived()):
                self._store_next(0)
        steps_before = self._steps
        while not self._may_draw(rows, steps_before):
            if not self._crew.lives:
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
        self._crew.publish(weights)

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
        """Stop the actors, close their generators, store what they yielded, and end the episodes.

        It raises if one of those last steps does not fit the memory.
        """
        uninterrupted(self._close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    # Waiting

    def _may_draw(self, rows: int, steps_before: int) -> bool:
        if self._steps_at_first is None:
            if self._earlier + self._steps < self._min_size:
                return False
        elif self._ratio and self._rows > self._ratio * (self._steps - self._steps_at_first):
            return False
        elif not rows or self._config.states is None:  # Only `Custom` retires examples.
            return True
        if access.read(self._memory, lambda buffer: _can_draw(buffer, self._position)):
            return True
        if self._steps - steps_before > 2 * self._config.capacity * self._config.shards + 1000:
            raise RuntimeError(
                f"the actors have filled the memory twice over, and still no example can be drawn. "
                f"Their episodes may be shorter than a window, or a Custom sampler may give new "
                f"examples no mass. {self._counts}"
            )
        return False

    def _store_next(self, seconds: float) -> None:
        """Store the chunk that arrived first, if one comes within so many seconds."""
        start = time.monotonic()
        life = self._crew.first_arrived(seconds)
        self._waited += time.monotonic() - start
        if life is not None:
            # An interruption could lose a chunk, and so join steps that do not follow each other.
            uninterrupted(self._go_on, life)
        self._check()

    def _check(self) -> None:
        """Deal with actors that have been silent for too long, and raise what has gone wrong."""
        if self._error is None and self._was_refilled:
            self._error = RuntimeError(
                "the memory was loaded or transferred into while its actors ran, so their episodes "
                "are gone. Do that before you start the Actors."
            )
        # A learner that was away, compiling or saving, may have kept the actors from running.
        now = time.monotonic()
        seconds, self._looked = min(now - self._looked, self._timeout / 5), now
        for life in self._crew.lives if self._error is None else ():
            if not life.started.done():
                self._wait_for_start(life, seconds)
            elif not life.unstored[0].has_arrived:
                life.silence += seconds
            if life.silence > self._timeout:
                cause = f"sent no step for {self._timeout:g} seconds."
                uninterrupted(self._fail, life, cause, True)
        if self._error is not None:
            raise self._error

    def _wait_for_start(self, life: Life, seconds: float) -> None:
        """A cluster may be adding machines, so an actor gets as long as all its lives would."""
        earlier, life.pending = life.pending, life.pending + seconds
        is_late = life.pending > self._timeout * (self._max_restarts + 1)
        if isinstance(self._engine, Ray) and (is_late or earlier <= self._timeout < life.pending):
            message = (
                f"Ray has not scheduled actor {life.number} in {life.pending:.0f} seconds. "
                f"{self._engine.why_pending(self._count)}"
            )
            if is_late:
                self._error = TimeoutError(message)
            else:
                arguments.warn(message)

    @property
    def _counts(self) -> str:
        return (
            f"The actors have stored {self._steps:,} steps after {self._earlier:,} earlier ones, "
            f"with min_size={self._min_size:,}, and the learner has been granted {self._rows:,} "
            f"rows, with samples_per_step={self._ratio}."
        )

    # The actors' lives

    def _go_on(self, life: Life) -> None:
        """Store an actor's oldest chunk, and deal with its end if that was its last."""
        # During a wait, a signal handler may have closed the actors, or loaded the memory.
        if life not in self._crew.lives or self._was_refilled:
            return None
        try:
            failure = self._store(life, request := life.unstored[0])
            self._crew.release(life)
        except Exception as error:
            self._error = error
            return self._retire(life)
        if failure is not None:
            return self._fail(life, failure)
        if (chunk := request.future.result()).has_returned:
            return self._retire(life)
        # Empty chunks must not keep the learner waiting for ever.
        life.silence = 0 if chunk.steps else life.silence + chunk.seconds
        return None

    def _store(self, life: Life, request: Request) -> str | None:
        """Add a chunk to the memory. If the actor failed after it, return the cause."""
        if (cause := request.future.exception()) is not None:
            return f"died: {cause}"
        chunk, envs = request.future.result(), self._envs_of([life.number])
        self._logs += chunk.logs
        self._weights_age = self._crew.version - request.version
        try:
            for items, priority in chunk.adds:
                self._memory.add(items, priority=priority, pool=self._pool, envs=envs)
            self._steps += chunk.steps
            if chunk.refusal is not None:
                raise chunk.refusal
        except Exception as error:
            error.add_note(f"This came from storing the steps of actor {life.number}.")
            raise
        return chunk.failure

    def _fail(self, life: Life, cause: str, hangs: bool = False) -> None:
        self._retire(life, waits=not hangs)
        cause = f"actor {life.number} {cause}"
        if hangs and isinstance(self._engine, Threads):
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
            self._crew.start(life.number, life.restarts + 1)
            arguments.warn(f"{cause}\nIts episodes were ended, and it has been started again.")

    def _retire(self, life: Life, waits: bool = True) -> None:
        try:
            self._end_episodes([life.number])
        finally:
            self._crew.stop([life], waits)

    def _close(self) -> None:
        has_raised, lives = self._error is not None, self._crew.lives
        self._error = RuntimeError("these Actors have been closed. Start new ones.")
        errors, warnings = [], []
        try:
            self._crew.stop(lives)
            for life in [] if self._was_refilled else lives:
                try:
                    for request in self._crew.last_requests(life):
                        if (failure := self._store(life, request)) is not None:
                            # Stopping a worker that is busy or unscheduled kills it.
                            if request.future.exception() is None:
                                warnings.append(f"actor {life.number} {failure}")
                            break
                except Exception as error:
                    errors.append(error)
            if lives:
                self._end_episodes(life.number for life in lives)
        finally:
            for name in self._crew.close():
                warnings.append(f"{name} hangs, and a thread cannot be killed. It is left running.")
        for message in warnings:
            arguments.warn(message)
        if errors and not has_raised:
            raise errors[0]

    # The memory

    @property
    def _was_refilled(self) -> bool:
        return self._refills != access.refills(self._memory, self._position)

    def _envs_of(self, numbers: Iterable[int]) -> np.ndarray | None:
        """The environments of these actors, or None if that is all of them."""
        if self._envs is None or self._count == 1:
            return None
        return (
            np.fromiter(numbers, np.int32)[:, None] * self._envs + np.arange(self._envs)
        ).ravel()

    def _end_episodes(self, numbers: Iterable[int]) -> None:
        if self._envs is not None:
            envs, lanes = self._envs_of(numbers), np.arange(self._config.lanes)
            where = np.isin(lanes, lanes if envs is None else envs)
            self._memory.end_episodes(where=where, pool=self._pool)


def _envs_of_each(config: Config, count: int) -> int | None:
    if config.storage == "items":
        return None
    if not config.tracks_episodes:
        raise ValueError(
            "the memory's windows could not show where an actor was stopped or restarted. Build it "
            "with episode_end=..."
        )
    if config.lanes % count:
        raise ValueError(
            f"the memory's {config.lanes} environments do not divide among {count} actors. Make "
            f"num_envs the number of actors times the environments of each."
        )
    return config.lanes // count


def _positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not value > 0:
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)
