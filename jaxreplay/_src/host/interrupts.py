"""Keeps Ctrl-C from landing between a donation and the keeping of its result."""

import signal
import threading
from collections.abc import Callable
from typing import Any


class Uninterrupted:
    """A context in which an interrupt waits for the end, once `begun()` is true.

    Until then it goes through at once, so that a long compilation can still be stopped.
    """

    def __init__(self, begun: Callable[[], bool]) -> None:
        self._begun = begun
        self._handler: Any = None
        self._waiting: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        # Python runs signal handlers in the main thread alone.
        if threading.current_thread() is threading.main_thread():
            self._handler = signal.getsignal(signal.SIGINT)
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._hear)

    def _hear(self, *interrupt: Any) -> None:
        if self._begun():
            self._waiting = interrupt
        else:
            signal.signal(signal.SIGINT, self._handler)  # in case `__exit__` never runs
            self._handler(*interrupt)
            signal.signal(signal.SIGINT, self._hear)

    def __exit__(self, *exception: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
        if self._waiting is not None:
            self._handler(*self._waiting)
