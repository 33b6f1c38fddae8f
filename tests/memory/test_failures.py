"""Whatever a learner, a transform or a signal does, a memory keeps every add that had returned."""

import faulthandler
import itertools
import signal
import tempfile
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import jaxreplay as jr
from jaxreplay._src.memory import access
from tests.memory.support import STORES, signal_at_line
from tests.memory.test_memory import EXAMPLE, filled, ids, item, learn

CAPACITY, BATCH = 24, 4


def four_terabytes(weights):
    ordered = jnp.sort(jnp.arange(10**12, dtype=jnp.float32) * weights[0])
    return jax.lax.slice_in_dim(ordered, 0, None, 10**12 // BATCH)  # JAX 0.7's indexing overflows


def greedy_step(state, batch):
    errors = four_terabytes(batch.weight)
    return state + errors[0], errors, None


def greedy_transform(buffer, batch, key):
    return batch.replace(weight=four_terabytes(batch.weight))


def broken(*_):
    raise ZeroDivisionError


def by_id(state, batch):
    return state, batch.data["id"] + state, batch.data["id"]


greedy_learner = jax.jit(four_terabytes)


def fail_in_own_learner(memory):
    batch = memory.sample(BATCH)
    memory.update_priorities(batch.index, greedy_learner(batch.weight))
    len(memory)


FAILURES = {
    "step runs out of memory": lambda memory: memory.train(greedy_step, 0.0, BATCH, updates=2),
    "transform runs out of memory": lambda memory: memory.sample(BATCH, transform=greedy_transform),
    "own learner runs out of memory": fail_in_own_learner,
    "step raises": lambda memory: memory.train(broken, 0.0, BATCH),
    "transform raises": lambda memory: memory.train(by_id, 0.0, BATCH, transform=broken),
}
ERRORS = jax.errors.JaxRuntimeError, ValueError, ZeroDivisionError
LINES = st.integers(1, 150)


def saved_ids(folder):
    items, mask = jax.device_get(jr.load(folder, make()).contents())
    assert (items["x"] == items["id"][:, None]).all()
    return items["id"][mask].tolist()


def make():
    return jr.item_buffer(EXAMPLE, CAPACITY, sampler=jr.Proportional())


class Machine(RuleBasedStateMachine):
    """The model is a dict from the ids that are held, oldest first, to their priorities."""

    def __init__(self, store, folder):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(dir=folder))
        self.memory = jr.ReplayMemory(make, store=store())
        self.model, self.largest, self.count, self.background = {}, 1, 0, None

    def new_ids(self, n):
        return np.arange(self.count, self.count + n)

    def record_add(self, new):
        self.model = dict([*self.model.items(), *((id, self.largest) for id in new)][-CAPACITY:])
        self.count += len(new)

    def record_priorities(self, drawn, offset):
        for id in set(drawn.ravel().tolist()) & self.model.keys():
            self.model[id] = id + offset
            self.largest = max(self.largest, id + offset)

    @rule(n=st.sampled_from([1, 3, 40]), one_by_one=st.booleans())
    def add(self, n, one_by_one):
        new = self.new_ids(n)
        for id in new if one_by_one else [new]:
            self.memory.add(item(id))
        self.record_add(new.tolist())

    @rule(offset=st.sampled_from([1.0, 50.0]), updates=st.integers(1, 2))
    def train(self, offset, updates):
        _, drawn = self.memory.train(by_id, offset, BATCH, updates=updates)
        self.record_priorities(np.asarray(drawn), offset)

    @rule()
    def sample_and_update(self):
        batch = self.memory.sample(BATCH)
        drawn = np.asarray(batch.data["id"])
        assert bool(batch.valid.all()) == bool(self.model)
        assert not self.model or set(drawn.tolist()) <= self.model.keys()
        self.memory.update_priorities(batch.index, drawn + 2.0)
        self.record_priorities(drawn, 2)

    @rule(failure=st.sampled_from(list(FAILURES)))
    def fail(self, failure):
        with pytest.raises(ERRORS):
            FAILURES[failure](self.memory)

    @rule(line=LINES, saves=st.booleans(), call=st.sampled_from(["add", "train", "save", "size"]))
    def signal(self, line, saves, call):
        """A handler saves or raises, at one line of a call."""
        new, before = self.new_ids(1), list(self.model)

        def save(*_):
            self.memory.save(self.folder)

        with signal_at_line(line, save if saves else signal.default_int_handler) as outcome:
            if call == "add":
                self.memory.add(item(new[0]))
            elif call == "train":
                self.memory.train(without_priorities, 0.0, BATCH)
            else:
                save() if call == "save" else len(self.memory)
        # An add that was interrupted may have been stored or not.
        if call == "add" and (not outcome.interrupted or self.memory.added > self.count):
            self.record_add(new.tolist())
        if saves and outcome.was_sent:
            assert saved_ids(self.folder) in (before, list(self.model))

    @rule()
    def save_in_the_background(self):
        self.check_background_save()
        self.background = self.memory.save(self.folder / "later", wait=False), list(self.model)

    def check_background_save(self):
        if self.background:
            future, wanted = self.background
            future.result()
            assert saved_ids(self.folder / "later") == wanted

    @rule()
    def save_and_load(self):
        self.memory.save(self.folder)
        assert saved_ids(self.folder) == list(self.model)
        self.memory.load(self.folder)

    @rule()
    def compare(self):
        """Not an invariant, which would apply the pending calls after every rule."""
        held = jax.device_get(self.memory.peek(CAPACITY))
        priorities = np.asarray(self.memory.priorities(held.index))[held.valid]
        assert (held.data["x"] == held.data["id"][:, None]).all()
        found = zip(held.data["id"][held.valid].tolist(), priorities.tolist(), strict=True)
        assert list(found) == list(self.model.items())

    @invariant()
    def every_add_is_counted(self):
        assert self.memory.added == self.count

    def teardown(self):
        self.check_background_save()
        self.compare()


def without_priorities(state, batch):
    return state, None, None


@pytest.mark.parametrize(
    "store", [pytest.param(STORES[0], marks=pytest.mark.portable), *STORES[1:]]
)
@pytest.mark.first_is_quick
def test_random_calls_and_failures_follow_the_model(store, stores, tmp_path):
    run_state_machine_as_test(
        lambda: Machine(lambda: stores(store), tmp_path),
        settings=settings(max_examples=8, stateful_step_count=25),
    )


@pytest.mark.portable
@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.parametrize("failure", FAILURES)
def test_an_error_is_raised_once_whether_or_not_the_program_has_run(failure, store):
    memory = filled(capacity=CAPACITY, store=store)
    for _ in range(3):
        with pytest.raises(ERRORS):
            FAILURES[failure](memory)
        assert ids(memory) == list(range(20))


def test_a_save_does_not_fail_for_a_learner_and_leaves_its_error_to_be_raised(tmp_path):
    memory = filled(capacity=CAPACITY)
    batch = memory.sample(BATCH)
    for _ in range(2):  # Only a program that has run before returns before it fails.
        with pytest.raises(ERRORS):
            errors = greedy_learner(batch.weight)
            memory.update_priorities(batch.index, errors)
            memory.add(item(memory.added))
            memory.save(tmp_path)
            assert saved_ids(tmp_path) == list(range(memory.added))
            memory.sample(BATCH)
    assert len(memory) == memory.added > 20


@pytest.mark.parametrize("store", STORES[:2])
def test_an_interrupt_at_every_line_loses_and_repeats_nothing(store):
    memory = filled(0, capacity=CAPACITY, store=store)
    for line in itertools.count(0):  # Line 0 never comes, so that round compiles.
        memory.add(item(line))
        with signal_at_line(line or -1, signal.default_int_handler) as outcome:
            memory.train(learn, 0.0, BATCH)
        assert ids(memory) == list(range(line + 1))[-CAPACITY:]
        if line and not outcome.was_sent:
            break
    assert line > 100


def test_a_handler_may_save_while_a_learner_is_traced(tmp_path):
    def traced(state, batch):
        memory.save(tmp_path)  # as a handler would, at this moment
        return state, None, None

    memory = filled(capacity=CAPACITY)
    memory.train(traced, 0.0, BATCH)
    assert saved_ids(tmp_path) == list(range(20))


def test_a_signal_at_a_random_moment_is_followed_by_a_whole_save(tmp_path):
    """The signal comes from another thread, so it can also land inside JAX."""
    memory, main = filled(0, capacity=CAPACITY), threading.get_ident()
    returned, before = 0, signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(0.002, 0.01, 10):
            for _ in range(2):  # so that everything is compiled
                memory.train(learn, 0.0, BATCH)
            timer = threading.Timer(delay, signal.pthread_kill, (main, signal.SIGTERM))
            with pytest.raises(KeyboardInterrupt):
                timer.start()
                for _ in range(5000):
                    memory.add(item(memory.added))
                    returned = memory.added
                    memory.train(learn, 0.0, BATCH)
            timer.join()
            memory.save(tmp_path)
            assert memory.added - returned in (0, 1)
            assert saved_ids(tmp_path) == list(range(memory.added))[-CAPACITY:]
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.skipif(not hasattr(faulthandler, "register"), reason="needs POSIX")
def test_a_handler_that_faulthandler_has_chained_stays(tmp_path):
    memory, heard = filled(capacity=CAPACITY), []
    before = signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            memory.sample(BATCH)
            signal.raise_signal(signal.SIGUSR1)
            access.read(memory, lambda _: signal.raise_signal(signal.SIGUSR1))  # inside a task
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert len(heard) == (tmp_path / "dump").read_text().count("most recent call first") == 2
