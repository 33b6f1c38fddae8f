"""Lets a task run to its end, whatever signals come and whatever JAX has been told.

A call that donates the buffer deletes the old arrays before it returns the new ones. A signal
handler that ran in between would find no buffer, and an exception would lose it for good.
"""

import _signal  # type: ignore[import-not-found]  # as `signal`, without its slow enums
import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

from jaxreplay._src.xla.compat import enable_x64, is_tracing

T = TypeVar("T")
_SIGNALS = sorted(_signal.valid_signals())
_config: Any = jax.config
_Action = (
    ctypes.c_uint64 * 32
)  # room for any system's `struct sigaction`, which is only handed back
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0


def uninterrupted(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`. The handlers of any signals that come meanwhile run after it."""
    if threading.current_thread() is not threading.main_thread():  # which alone runs handlers
        return function(*args)
    return _Deferral().run(lambda: function(*args))


class Shield:
    """Runs tasks under the settings of the moment when it was made, for a buffer on `device`."""

    def __init__(self, device: Any) -> None:
        self._device, self._x64 = device, _config.jax_enable_x64
        self._is_default_device = device == jax.local_devices()[0]

    def run(self, task: Callable[[], T]) -> T:
        return uninterrupted(self.run_interruptibly, task)

    def run_interruptibly(self, task: Callable[[], T]) -> T:
        if is_tracing():  # A handler has interrupted a trace. Another thread is outside it.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._with_own_settings, task).result()
        is_debugging = _config.jax_disable_jit or _config.jax_debug_nans or _config.jax_debug_infs
        is_usual = self._is_default_device and _config.jax_enable_x64 == self._x64
        is_steered = _config.jax_default_device or _config.jax_transfer_guard_host_to_device
        is_steered = is_steered or _config.jax_transfer_guard_device_to_host
        return (
            self._with_own_settings(task) if is_debugging or is_steered or not is_usual else task()
        )

    def _with_own_settings(self, task: Callable[[], T]) -> T:
        """Checks for debugging are meant for the user's code. Here they could stop a donation."""
        with (
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            jax.default_device(self._device),
            enable_x64(self._x64),
        ):
            return task()


class _Deferral:
    """Holds back every Python signal handler during one task, and then runs those that are due."""

    def __init__(self) -> None:
        handled = itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS)))
        self._handlers = {number: _signal.getsignal(number) for number in handled}
        self._actions = {number: _Action() for number in self._handlers}
        for number, action in self._actions.items():
            _sigaction(number, None, action)
        self._due: list[tuple[int, Any]] = []
        self._is_holding = False

    def run(self, task: Callable[[], T]) -> T:
        try:
            for number in self._handlers:
                self._install(number, self._hear)
            self._is_holding = True
            return task()
        finally:
            self._release()

    def _hear(self, number: int, frame: Any) -> None:
        self._due.append((number, frame))
        if not self._is_holding:  # The task has not begun, or is over.
            self._run_due()

    def _release(self) -> None:
        try:
            self._is_holding = False
            self._restore()
        except BaseException:  # from a handler that was already back in place
            self._restore()
            raise
        finally:
            self._run_due()

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) in (self._hear, handler):  # unless one has set another
                self._install(number, handler)

    def _install(self, number: int, handler: Any) -> None:
        """Python's call also removes what C code has put in front of it, as faulthandler does."""
        try:
            _signal.signal(number, handler)
        finally:
            _sigaction(number, self._actions[number], None)

    def _run_due(self) -> None:
        while self._due:
            number, frame = self._due.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self._run_due()  # even if that one raises
