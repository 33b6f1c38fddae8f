"""Adds wait for no other thread, and a save holds nobody up. Events order the threads."""

import contextlib
import errno
import functools
import itertools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src import progress
from jaxreplay._src.memory import access, owner, saves
from tests.memory.support import STORES, assert_same, signal_at_line
from tests.memory.test_episodes import make, pairs, step
from tests.memory.test_failures import CAPACITY, saved_ids
from tests.memory.test_memory import EXAMPLE, filled, ids, item, learn
from tests.memory.test_stores import pixels, run, steps
from tests.support.meshes import make_mesh

PATIENCE = 60  # seconds; only a failing test waits so long


@contextlib.contextmanager
def compiling_learner(memory):
    """Another thread holds the memory, in the trace of its learner."""
    begun, may_end = threading.Event(), threading.Event()

    def slow(state, batch):
        begun.set()
        assert may_end.wait(PATIENCE)
        return state, None, None

    with ThreadPoolExecutor(1) as thread:
        learner = thread.submit(memory.train, slow, 0.0, 4)
        try:
            assert begun.wait(PATIENCE)
            yield
        finally:
            may_end.set()
        learner.result()


def test_adds_and_ends_queue_beside_a_learner_and_keep_their_order():
    memory, wanted = make(), []
    with compiling_learner(memory):
        for obs in range(0, 600, 10):
            memory.add(step(obs, obs + 1))
            memory.add(step(obs + 1, obs + 2))
            memory.end_episodes(final_obs=obs + 2)
            wanted += [(obs, obs + 1), (obs + 1, obs + 2)]
        assert memory.added == 120
    assert pairs(memory) == wanted[-10:]


def test_an_add_waits_once_the_queue_is_huge(monkeypatch):
    monkeypatch.setattr(owner, "MOST_PENDING", 300 * 500)
    memory = filled(0)
    with ThreadPoolExecutor(1) as thread, compiling_learner(memory):
        adding = thread.submit(lambda: [memory.add(item(id)) for id in range(1000)])
        with pytest.raises(TimeoutError):
            adding.result(0.3)
        assert memory.added < 400
    assert ids(memory) == list(range(1000))[-64:]


def test_a_thread_that_only_adds_never_applies_them_but_they_do_not_pile_up(monkeypatch):
    memory, appliers = filled(0), set()
    apply_all = memory._owner._apply_all

    def watched(groups):
        appliers.add(threading.current_thread())
        apply_all(groups)

    monkeypatch.setattr(memory._owner, "_apply_all", watched)
    robot = threading.Thread(target=lambda: [memory.add(item(id)) for id in range(256)])
    robot.start()
    robot.join()
    memory._owner._helper.join()
    assert robot not in appliers and not memory._owner.pending.queue


def test_an_interrupt_at_every_line_of_a_queued_add_causes_no_loss_and_no_refusal():
    memory = make()
    with compiling_learner(memory):
        for line in itertools.count(1):
            with signal_at_line(line, signal.default_int_handler) as outcome:
                memory.add(step(memory.added, memory.added + 1))
            memory.add(step(memory.added, memory.added + 1))
            if not outcome.was_sent:
                break
    assert line > 30 and pairs(memory) == [(x, x + 1) for x in range(memory.added - 1)][-15:]


@pytest.fixture
def gate(monkeypatch):
    """A save stops before each of its small chunks, until `gate.release` lets one through."""
    monkeypatch.setattr("jaxreplay._src.state.CHUNK_BYTES", 1000)
    gate, read = threading.Semaphore(0), saves.Moment._read

    def gated(*args):
        assert gate.acquire(timeout=PATIENCE)
        return read(*args)

    def late(*args, write=saves.Moment.write):
        """So the memory has moved on before even the bookkeeping is read."""
        assert gate.acquire(timeout=PATIENCE)
        gate.release()
        return write(*args)

    monkeypatch.setattr(saves.Moment, "_read", gated)
    monkeypatch.setattr(saves.Moment, "write", late)
    yield gate
    gate.release(1000)


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES)
@pytest.mark.first_is_quick
def test_a_background_save_holds_the_moment_of_its_call(store, stores, gate, tmp_path):
    memory, twin = (jr.ReplayMemory(pixels, store=stores(store)) for _ in range(2))
    for each in memory, twin:
        run(each)
        each.add(steps(np.random.default_rng(1), (2,)))  # still waiting
    wanted = twin.snapshot()
    saving = memory.save(tmp_path / "saved", wait=False)
    for seed in range(4):  # The ring turns several times, ahead of the save and behind it.
        for each in memory, twin:
            each.end_episodes(final_obs=steps(np.random.default_rng(seed), (2,)).obs)
        assert_same(run(memory, 6, seed), run(twin, 6, seed))
        gate.release()
    assert not saving.done()
    gate.release(1000)
    assert saving.result() is None
    assert_same(*map(everything, (jr.load(tmp_path / "saved", pixels), wanted)))


@jax.jit
def everything(buffer):
    index = buffer.index_of(np.arange(buffer.capacity))
    return buffer.get(index), buffer.priorities(index), buffer.added


@pytest.mark.parametrize("kind", ["lowest_priority", "reservoir", "sharded", "mixture"])
@pytest.mark.first_is_quick
def test_a_background_save_keeps_whichever_rows_are_overwritten(kind, gate, tmp_path):
    one, pool = functools.partial(jr.item_buffer, EXAMPLE, 32), "b" if kind == "mixture" else None
    make = {
        "lowest_priority": lambda: one(sampler=jr.Proportional(), evict=kind),
        "reservoir": lambda: one(evict=kind, key=jax.random.key(0)),
        "sharded": lambda: jr.sharded(jr.item_buffer, EXAMPLE, 32, mesh=make_mesh((2,))),
        "mixture": lambda: jr.mixture({"a": one().add(item(0)), "b": one()}, {"a": 1, "b": 1}),
    }[kind]
    memory = jr.ReplayMemory(make)
    for id in range(32):
        memory.add(item(id), pool=pool)
    saving = memory.save(tmp_path, wait=False)
    for id in range(32, 64):
        memory.add(item(id), pool=pool)
        memory.train(learn, 0.0, 4)
        gate.release() if id == 40 else None
    gate.release(1000)
    saving.result()
    saved = jr.load(tmp_path, make)
    assert sorted(ids(saved.pools[pool] if pool else saved)) == list(range(32))


@pytest.mark.parametrize("call", ["update_data", "map_data", "load", "save", "transfer"])
def test_what_rewrites_a_memory_waits_for_its_save_and_adds_do_not(call, gate, tmp_path):
    memory = filled(capacity=CAPACITY)
    index = memory.peek(4).index
    calls = {
        "update_data": lambda: memory.update_data(index, {"id": np.zeros(4, int)}),
        "map_data": lambda: memory.map_data(lambda items: {"id": items["id"] * 0}),
        "load": lambda: memory.load(tmp_path / "first"),
        "save": lambda: memory.save(tmp_path / "second"),
        "transfer": lambda: access.exclusive(memory).__enter__(),
    }
    saving = memory.save(tmp_path / "first", wait=False)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(calls[call])
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        memory.add(item(20))
        assert len(memory) == 21
        gate.release(1000)
        waiting.result()
    assert saving.done() and saved_ids(tmp_path / "first") == list(range(20))


def test_a_failure_in_the_background_is_raised_once(tmp_path, monkeypatch, caplog):
    def failing(memory):
        def full(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(saves.Moment, "_read", full)
            future = memory.save(tmp_path, wait=False)
            with access.exclusive(memory):
                return future

    memory = filled(capacity=CAPACITY)
    memory.save(tmp_path)
    memory.add(item(20))
    assert failing(memory).exception().errno == errno.ENOSPC
    failing(memory)  # The first was read, so this call is not refused.
    with pytest.raises(OSError, match="No space"):
        memory.save(tmp_path, wait=False)
    assert saved_ids(tmp_path) == list(range(20))
    failing(memory)
    with pytest.raises(OSError, match="No space"):
        memory.save(tmp_path)
    assert saved_ids(tmp_path) == ids(memory) == list(range(21))
    memory.save(tmp_path, wait=False).result()
    assert not caplog.records


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.first_is_quick
def test_an_interrupt_anywhere_in_a_save_leaves_none_behind(wait, tmp_path):
    memory = filled(capacity=CAPACITY)
    for line in itertools.count(1, 7):
        with signal_at_line(line, signal.default_int_handler) as outcome:
            memory.save(tmp_path, wait=wait)
        with access.exclusive(memory):
            assert not memory._owner.saves
        if not outcome.was_sent:
            break
    assert line > 50 and saved_ids(tmp_path) == list(range(20))


SLOW_SAVE = """
import os, signal, sys, time, numpy as np, jaxreplay as jr
from jaxreplay._src.memory import saves
path, accident = sys.argv[1:]
memory, read = jr.ReplayMemory(jr.item_buffer, np.zeros(16), 8, store="host"), saves.Moment._read
memory.add(np.full(16, 1))
memory.save(path)
memory.add(np.full(16, 2))
def slow(*args):
    saves.Moment._read = read
    time.sleep(0.3)
    if accident == "full disk":
        raise OSError("No space left on device")
    if accident != "exit":
        os.kill(os.getpid(), getattr(signal, accident))
        time.sleep(0.3)
    return read(*args)
saves.Moment._read = slow
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(memory.save(path)))
memory.save(path, wait=False)
memory.add(np.full(16, 3))
if accident.startswith("SIG"):
    time.sleep(60)
"""


@pytest.mark.parametrize(
    ("accident", "wanted"),
    [
        ("exit", [1, 2]),
        ("SIGINT", [1, 2]),
        ("SIGTERM", [1, 2, 3]),
        ("SIGKILL", [1]),
        ("full disk", [1]),
    ],
)
@pytest.mark.first_is_quick
def test_a_process_that_ends_during_a_save_leaves_a_whole_checkpoint(accident, wanted, tmp_path):
    command = [sys.executable, "-c", SLOW_SAVE, tmp_path, accident]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    items, mask = jr.load(tmp_path).contents()
    assert items[mask][:, 0].tolist() == wanted, ended.stderr
    assert ("background failed" in ended.stderr) == (accident == "full disk")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_takes_a_few_lines_in_a_log_and_one_in_a_terminal(
    is_terminal, capsys, monkeypatch
):
    clock = itertools.count(0, 0.1)
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr(progress, "_DELAY", 0 if is_terminal else 2)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert list(progress.progress(range(170), "Loading", 10, "rows")) == list(range(170))
    shown = capsys.readouterr().err
    assert "/1700" in shown and ("\r" in shown) == is_terminal
    assert shown.count("\n") == (0 if is_terminal else 4)
