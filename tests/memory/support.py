"""What the tests of `ReplayMemory` share."""

import contextlib
import dataclasses
import linecache
import logging
import signal
import sys
import types
from collections.abc import Callable

import jax
import numpy as np

import jaxreplay as jr
from jaxreplay._src.xla.compat import one_thread_options
from tests.support.kinds import Wrapper

STORES = ["device", "host", "files", "compressed"]
KEYED = ("sample", "epoch")


class AsBuffer:
    """A memory with a buffer's calling conventions, for the driver."""

    def __init__(self, memory):
        self.memory = memory

    def __getattr__(self, name):
        member = getattr(self.memory, name)

        def call(*args, **options):
            result = member(*args[name in KEYED :], **options)
            return (self, result) if name == "pop" else self if result is None else result

        return call if callable(member) else member


@dataclasses.dataclass(frozen=True)
class Remembered(Wrapper):
    """`inner`, which may be a mixture or sharded, in a memory."""

    store: Callable = lambda: "device"

    shards = property(lambda self: self.inner.shards)
    pools = property(lambda self: self.inner.pools)

    def make(self, sampler, capacity=None):
        return AsBuffer(jr.ReplayMemory(self.inner.make, sampler, capacity, store=self.store()))

    def add(self, buffer, steps, mask=True, **options):
        for pool in self.pools:
            buffer.add(steps, pool=pool, mask=mask & self.goes_to(pool, steps), **options)
        return buffer

    def pure(self, buffer):
        return buffer.snapshot()

    def goes_to(self, pool, steps):
        return self.inner.goes_to(pool, steps)


def assert_same(got, wanted):
    """Equal in structure, dtypes and values, apart from the rounding of sums and powers."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype == np.float32:
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
        else:
            np.testing.assert_array_equal(a, b)


@contextlib.contextmanager
def compilations():
    """A list of the programs that are lowered, whether or not a cache on disk then has them."""
    one_thread_options()  # compiles an empty program, once in a process
    seen, logger = [], logging.getLogger("jax")

    class Listener(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("Compiling "):
                seen.append(record.getMessage().split()[1])

    logger.addHandler(listener := Listener())
    try:
        with jax.log_compiles():
            yield seen
    finally:
        logger.removeHandler(listener)


@contextlib.contextmanager
def signal_at_line(line, handler):
    """Send a real signal before that line, from 1, of those that the mutable layers run.

    A `KeyboardInterrupt` from the `handler` must come out of the block, and ends it.
    """
    outcome, number = types.SimpleNamespace(was_sent=False, interrupted=False), signal.SIGTERM

    def trace(frame, event, _):
        nonlocal line
        file = frame.f_code.co_filename
        if not any(f"_src/{layer}/" in file for layer in ("memory", "gymnasium")):
            return None
        # Python never delivers a signal as it leaves a lock's block, where a trace function can.
        if event == "line" and "with self._" not in linecache.getline(file, frame.f_lineno):
            line -= 1
            if line == 0:
                outcome.was_sent = True
                signal.raise_signal(number)
        return trace

    before = signal.signal(number, handler)
    sys.settrace(trace)
    try:
        yield outcome
    except KeyboardInterrupt:
        outcome.interrupted = True
    finally:
        sys.settrace(None)
        left = signal.signal(number, before)
    assert left is handler
    assert outcome.interrupted == (outcome.was_sent and handler is signal.default_int_handler)
