"""One suite for both engines."""

import functools
import importlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxreplay as jr
from jaxreplay._src.actors import worker
from tests.actors.scripts import ENVS, check, transitions, walk

MODES = ["next_step", "same_step", "manual"]


def start(engine, memory=None, script=None, count=2, **options):
    script = script or {}
    if memory is None:
        memory = jr.ReplayMemory(transitions, script.get("mode", "same_step"))
    options = {"chunk": 5, "samples_per_step": 1} | options
    return memory, jr.Actors(
        memory, functools.partial(walk, **script), count, engine=engine, **options
    )


def until(actors, is_done, rows=4):
    deadline = time.monotonic() + 120
    while not is_done():
        actors.wait(rows)
        assert time.monotonic() < deadline


def items(example=0, capacity=4096, **options):
    return jr.ReplayMemory(jr.item_buffer, example, capacity, **options)


def through_a_restart(engine, mode, then, folder=None, **options):
    script = {"mode": mode, "steps": 17, "then": then, "folder": folder, "pause": 0.01}
    memory, actors = start(engine, script=script, **options)
    with actors, pytest.warns(UserWarning, match="actor 0 (?s:.*) started again") as caught:
        until(actors, lambda: actors.stats()["restarts"])
        until(actors, lambda: memory.contents()[0].obs[:, 0, 1].max() == 2, rows=40)
    # On a busy machine, a warning that Ray is slow to schedule the actors may come first.
    return memory, next(x for warning in caught if "started again" in (x := str(warning.message)))


@pytest.mark.parametrize("mode", MODES)
def test_nothing_joins_two_lives_of_an_actor(engine, mode):
    memory, warning = through_a_restart(engine, mode, "exit" if mode == "manual" else "raise")
    assert ("SystemExit" if mode == "manual" else "ZeroDivisionError") in warning
    times = check(memory, mode)
    assert times.keys() == {(0, 0), (0, 1), (1, 0)}
    assert times[0, 0][-1] == 15  # The last step, 16, has no next observation.


def test_the_check_fails_without_the_ending_of_episodes(engine, monkeypatch):
    monkeypatch.setattr(jr.Actors, "_end_episodes", lambda *_: None)
    with pytest.raises(AssertionError, match="joins two lives"):
        check(through_a_restart(engine, "same_step", "raise")[0])


@pytest.mark.ray
@pytest.mark.parametrize(("then", "cause"), [("kill", "died"), ("freeze", "no step for 15 sec")])
def test_a_process_that_is_killed_or_frozen_is_replaced(cluster, then, cause, tmp_path):
    memory, warning = through_a_restart("ray", "next_step", then, tmp_path, timeout=15)
    assert cause in warning and (0, 1) in check(memory, "next_step")
    assert_gone(tmp_path)


@pytest.mark.ray
def test_the_actors_of_a_lost_node_go_on_elsewhere(cluster):
    first = cluster(simulator=2)
    options = {"ray_options": {"resources": {"simulator": 1}}, "script": {"pause": 0.01}}
    memory, actors = start("ray", **options)
    lives = lambda: memory.contents()[0].obs[..., 1].max(0).tolist()  # noqa: E731
    with actors, pytest.warns(UserWarning, match="died"):
        until(actors, lambda: lives() == [1] * 4)
        first.kill_all_processes(check_alive=False, wait=True)
        second = cluster(simulator=2)
        until(actors, lambda: min(lives()) > 1, rows=40)
    second.kill_all_processes(check_alive=False, wait=True)
    assert len(check(memory)) == 4
    nodes = importlib.import_module("ray").nodes  # Later tests must not be sent to a dead one.
    eventually(lambda: sum(node["Alive"] for node in nodes()) == 1)


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_gone(folder):
    pids = {int(x.read_text()) for x in folder.glob("*.pid")} - {os.getpid()}
    eventually(lambda: not any(map(psutil.pid_exists, pids)))
    assert not [x for x in threading.enumerate() if x.name.startswith("jaxreplay")]


def test_the_ratio_holds_and_no_actor_starves(engine, tmp_path):
    script = {"folder": tmp_path}
    memory, actors = start(engine, script=script, min_size=95, samples_per_step=2.5)
    with actors:
        actors.wait(16)
        assert memory.added == actors.stats()["steps"] == 100
        eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)  # A process is slow to start.
        for calls in range(1, 200):
            actors.wait(16)
            assert 0 <= memory.added - 100 - calls * 16 / 2.5 < 5 * ENVS
            time.sleep(0.002)
        assert actors.stats()["rows"] == 200 * 16
    lengths = [len(x) for x in check(memory).values()]
    assert len(lengths) == 2 and min(lengths) > max(lengths) / 2
    assert len(list(tmp_path.glob("*.closed"))) == 2
    assert_gone(tmp_path)
    with pytest.raises(RuntimeError, match="closed"):
        actors.wait(1)


def counting(actor, folder):
    for t in itertools.count(1):
        (folder / "draft").write_text(str(t))
        (folder / "draft").replace(folder / "count")
        yield t


def test_a_stalled_learner_stops_the_actors_and_is_not_held_against_them(engine, tmp_path):
    memory, act = items(), functools.partial(counting, folder=tmp_path)
    timeout = 0.5 if engine == "threads" else 10
    with jr.Actors(memory, act, 1, engine=engine, chunk=10, timeout=timeout) as actors:
        actors.wait(1)
        time.sleep(1.5 * timeout)
        assert (memory.added, (tmp_path / "count").read_text()) == (10, "30")
        actors.wait(10**6)  # Without a ratio, it takes what has arrived.
        assert (memory.added, actors.stats()["restarts"]) == (30, 0)
    assert memory.peek(30).data.tolist() == list(range(1, 31))


def test_actors_that_return_have_all_their_steps_stored(engine):
    memory, actors = start(engine, script={"steps": 13})
    with actors, pytest.raises(EOFError, match="stored 52 steps"):
        until(actors, lambda: False)
    assert list(check(memory).values()) == [list(range(12))] * 2


def hundred(actor, folder):
    yield from range(100 * actor.number, 100 * actor.number + 100)
    (folder / str(actor.number)).touch()


def test_close_stores_what_was_yielded(engine, tmp_path):
    memory, act = items(), functools.partial(hundred, folder=tmp_path)
    with jr.Actors(memory, act, 2, engine=engine) as actors:
        actors.wait(1)
        eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    assert sorted(memory.peek(200).data.tolist()) == list(range(200))
    assert memory.added == actors.stats()["steps"] == 200


def test_close_reports_what_went_wrong_in_the_last_chunks(tmp_path):
    def act(actor):
        yield from (1, 2)
        (tmp_path / str(actor.number)).touch()
        yield 2.5 / actor.number

    actors = jr.Actors(memory := items(), act, 2, chunk=2)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    with pytest.warns(UserWarning, match="ZeroDivision"), pytest.raises(TypeError, match="int32"):
        actors.close()
    assert memory.added == 4
    actors.close()


@pytest.mark.parametrize(("chunk", "backlog"), [(10, 95), (10, 3)])
def test_an_actor_goes_on_without_the_learner_until_its_backlog_is_full(
    engine, chunk, backlog, tmp_path
):
    memory, act = items(), functools.partial(counting, folder=tmp_path)
    count = lambda: (x := tmp_path / "count").exists() and int(x.read_text())  # noqa: E731
    with jr.Actors(memory, act, 1, engine=engine, chunk=chunk, backlog=backlog) as actors:
        for _ in range(3):
            eventually(lambda: count() >= memory.added + backlog)
            time.sleep(0.1)
            assert count() == memory.added + backlog
            actors.wait(1)
    assert memory.peek(200).data.tolist()[: count()] == list(range(1, count() + 1))[:200]
    assert_gone(tmp_path)


def test_a_backlog_counts_the_yields_of_short_chunks_and_leaves_the_weights_fresh(monkeypatch):
    monkeypatch.setattr(worker, "CHUNK_SECONDS", 0)  # as for a slow actor
    turns, yielded = threading.Semaphore(0), []

    def act(actor):
        while turns.acquire(timeout=60) and len(yielded) < 60:
            yielded.append(int(actor.weights))
            yield yielded[-1]

    with jr.Actors(memory := items(), act, 1, weights=0, backlog=200, samples_per_step=1) as actors:
        for version in range(1, 11):
            turns.release()
            actors.wait(1)
            actors.publish(version)
        assert yielded[-1] >= 6
        turns.release(51)
        eventually(lambda: len(yielded) == 60)
    assert memory.peek(60).data.tolist() == yielded


@pytest.mark.slow
def test_a_program_that_does_not_close_its_actors_exits_cleanly():
    code = """if True:
        import jax, jaxreplay
        def act(actor):
            while True:
                yield int(jax.jit(lambda x: (x @ x).sum())(jax.numpy.zeros((99, 99))))
        memory = jaxreplay.ReplayMemory(jaxreplay.item_buffer, 0, 100)
        jaxreplay.Actors(memory, act, 2, chunk=10**6, backlog=10**7).wait(1)"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.ray
def test_an_actor_that_cannot_be_scheduled_is_reported_and_not_restarted(cluster):
    options = {"ray_options": {"num_gpus": 1}, "timeout": 1, "max_restarts": 1}
    with jr.Actors(items(), lambda _: [1], 2, engine="ray", **options) as actors:
        message = "Ray has not scheduled actor . (?s:.*)'num_gpus': 1 / 2"
        with pytest.warns(UserWarning, match=message), pytest.raises(TimeoutError, match=message):
            actors.wait(1)
        assert actors.stats()["restarts"] == 0


@pytest.mark.ray
def test_workers_do_not_preallocate_a_gpu(cluster):
    def act(actor):
        yield os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"

    with jr.Actors(memory := items(), act, 1, engine="ray") as actors:
        actors.wait(1)
    assert memory.peek(1).data.tolist() == [1]


def test_an_actor_that_keeps_failing_is_raised_with_its_traceback(engine):
    def act(actor):
        raise OSError(f"no simulator for life {actor.restarts}")

    with jr.Actors(items(), act, 1, engine=engine, max_restarts=1) as actors:
        with pytest.warns(UserWarning, match="life 0"), pytest.raises(RuntimeError) as error:
            actors.wait(1)
        assert error.match(r"in act\n(?s:.*)life 1(?s:.*)max_restarts=1.*stored 0 steps")
        with pytest.raises(RuntimeError, match="life 1"):
            actors.wait(1)


def test_a_step_that_does_not_fit_is_raised_at_once(engine):
    with jr.Actors(items(), lambda _: [1, 2.5], 1, engine=engine) as actors:
        with pytest.raises(TypeError, match="expected int32, got float64"):
            actors.wait(1)
        assert actors.stats()["restarts"] == 0


def echo(actor):
    while True:
        assert isinstance(actor.weights["version"], jax.Array)
        actor.log((actor.number, int(actor.weights["version"])))
        yield actor.prioritized(actor.weights["version"], -actor.weights["version"] - 1.0)


def test_weights_priorities_and_logs_travel(engine, monkeypatch):
    memory, weights = items(sampler=jr.Proportional()), {"version": jnp.int32(0)}
    learn = jax.jit(lambda x: jax.tree.map(lambda y: y + 1, x), donate_argnums=0)
    options = {"engine": engine, "chunk": 4, "samples_per_step": 2, "weights": weights}
    with jr.Actors(memory, echo, 1, **options) as actors:
        sent, packed = [], actors._engine.packed
        monkeypatch.setattr(actors._engine, "packed", lambda x: sent.append(x) or packed(x))
        for _ in range(21):
            actors.wait(2)
            actors.publish(weights := learn(weights))
        assert actors.stats()["weights_age"] == 8 and len(sent) == 5
        logs = actors.logs()
        assert actors.logs() == []
    batch = memory.peek(24)
    # The first three chunks were asked for at once, and each other when one had been stored.
    assert batch.data.tolist() == np.repeat([0, 0, 0, 1, 5, 9], 4).tolist() == [x for _, x in logs]
    assert memory.priorities(batch.index).tolist() == (batch.data + 1).tolist()


def test_after_a_load_new_actors_need_no_second_warm_up(engine, tmp_path):
    memory, actors = start(engine, min_size=200)
    with actors:
        actors.wait(1)
        memory.save(tmp_path / "saved")
        memory.load(tmp_path / "saved")
        with pytest.raises(RuntimeError, match="loaded"):
            actors.wait(1)
    assert memory.added == 200  # The chunks that were waiting belong to the lost episodes.
    (resumed := jr.ReplayMemory(transitions)).load(tmp_path / "saved", continue_episodes=True)
    with start(engine, resumed, min_size=200)[1] as actors:
        actors.wait(20)
        assert resumed.added == 200
        actors.wait(20)
        assert resumed.added == 220
    data = resumed.get(resumed.index_of(np.arange(resumed.capacity))).data
    assert (data.next_obs >= data.obs)[:, 3, 1].all()


def test_ctrl_c_at_any_moment_loses_no_chunk(engine, tmp_path):
    memory, actors = start(engine, script={"folder": tmp_path})
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    with actors:
        until(actors, lambda: len(list(tmp_path.glob("*.pid"))) == 2 and memory.added > 500)
        for seconds in np.random.default_rng(0).uniform(1e-4, 3e-3, 100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, seconds)
                until(actors, lambda: False, rows=1)
    signal.signal(signal.SIGALRM, before)
    assert memory.added == actors.stats()["steps"] and len(check(memory)) == 2
    assert_gone(tmp_path)


# What follows does not depend on the engine.


def test_a_thread_that_hangs_is_raised_and_warned_of(tmp_path):
    script = {"steps": 7, "then": "hang", "folder": tmp_path, "pause": 0.002}
    memory, actors = start("threads", script=script, timeout=0.5)
    with pytest.raises(TimeoutError, match=r"actor 0 sent no step for 0.5 seconds.*stored"):
        until(actors, lambda: False)
    with pytest.warns(UserWarning, match="actor 0 hangs"):
        actors.close()
    (tmp_path / "go").touch()
    assert check(memory)[0, 0] == [0, 1, 2, 3]
    for thread in threading.enumerate():
        if thread.name.startswith("jaxreplay"):
            thread.join(10)


def test_a_slow_actor_sends_what_it_has(monkeypatch):
    monkeypatch.setattr(worker, "CHUNK_SECONDS", 0.05)
    memory, actors = start("threads", script={"pause": 0.02}, chunk=10**6, min_size=20)
    with actors:
        actors.wait(1)
    assert 20 <= memory.added < 100


def test_waits_that_could_never_end_are_errors():
    empty = lambda _: itertools.repeat(np.zeros(0, int))  # noqa: E731
    with jr.Actors(items(), empty, 1, timeout=0.2) as actors, pytest.raises(TimeoutError):
        actors.wait(1)
    options = {"num_envs": 1, "length": 2, "episode_end": "end", "within_episode": True}
    memory = jr.ReplayMemory(jr.sequence_buffer, {"end": False}, 8, **options)
    ends = lambda _: itertools.repeat({"end": True})  # noqa: E731
    with jr.Actors(memory, ends, 1) as actors, pytest.raises(RuntimeError, match="no example"):
        actors.wait(1)


def test_min_size_counts_the_steps_of_the_actors_own_pool():
    pools = {name: jr.item_buffer(0, 64).add(np.arange(n)) for name, n in [("a", 50), ("b", 2)]}
    memory = jr.ReplayMemory(jr.mixture, pools, {"a": 1, "b": 1})
    with jr.Actors(memory, lambda _: range(99), 1, pool="b", chunk=1, min_size=10) as actors:
        actors.wait(1)
        assert actors.stats()["steps"] == 8


def test_the_learner_waits_while_a_custom_sampler_has_retired_everything():
    def slow(actor):
        for t in itertools.count():
            time.sleep(0.05 * (t > 0))
            yield t

    once = jr.Custom(lambda _: 0, lambda n, _, count: n + count, lambda n, _: 1.0 * (n == 0))
    with jr.Actors(memory := items(sampler=once), slow, 1, chunk=1) as actors:
        for _ in range(8):
            actors.wait(4)
            batch = memory.sample(4)
            memory.update_priorities(batch.index, np.ones(4))
            assert batch.valid.all()


def test_windows_of_one_pool_show_where_an_actor_ended():
    def pools():
        options = {"num_envs": 2, "length": 2, "episode_end": "end"}
        pool = lambda: jr.sequence_buffer({"t": 0, "end": False}, 32, **options)  # noqa: E731
        return jr.mixture({"demos": pool(), "own": pool()}, {"demos": 1, "own": 1})

    def act(actor):
        yield from ({"t": 10 * actor.restarts + t, "end": False} for t in range(2))
        assert actor.restarts

    memory = jr.ReplayMemory(pools)
    with jr.Actors(memory, act, 2, pool="own", min_size=8) as actors, pytest.warns(UserWarning):
        actors.wait(1)
    batch = memory.get(memory.index_at(np.arange(3, 0, -1), env=1, pool="own"))
    assert batch.data["t"].tolist() == [[0, 1], [1, 10], [10, 11]] and len(memory) == 6
    assert batch.in_episode[:, 1].tolist() == [True, False, True]


def test_items_come_in_any_form_that_add_takes():
    memory = items({"x": np.zeros(2, np.uint8), "key": jax.random.key(0)})
    keys = jax.random.split(jax.random.key(1), 7)
    yields = [
        {"x": [0, 1], "key": keys[0]},
        {"x": jnp.uint8([[2, 3], [4, 5]]), "key": keys[1:3]},
        {"x": np.arange(6, 14, dtype=np.uint8).reshape(2, 2, 2), "key": keys[3:].reshape(2, 2)},
    ]
    with jr.Actors(memory, lambda _: yields, 1, min_size=7) as actors:
        actors.wait(1)
    data = memory.peek(7).data
    assert data["x"].ravel().tolist() == list(range(14)) and (data["key"] == keys).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 3}, "4 environments do not divide among 3"),
        ({"count": 0}, "count"),
        ({"chunk": 0}, "chunk"),
        ({"backlog": 0}, "backlog"),
        ({"samples_per_step": 0}, "samples_per_step must be a positive"),
        ({"timeout": float("nan")}, "timeout"),
        ({"engine": "mpi"}, "engine"),
        ({"ray_options": {"num_cpus": 1}}, "engine='ray'"),
        ({"pool": "own"}, "no pools"),
        ({"act": [1]}, "act must be a function"),
        ({"memory": transitions}, "must be a ReplayMemory"),
        ({"weights": "latest.pt"}, "str"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(options, message):
    given = {"memory": jr.ReplayMemory(transitions), "act": walk, "count": 2} | options
    threads = threading.active_count()
    with pytest.raises((TypeError, ValueError), match=message):
        jr.Actors(**given)
    assert threading.active_count() == threads


def test_steps_of_the_wrong_number_of_environments_are_refused():
    with start("threads", count=1)[1] as actors, pytest.raises(ValueError, match="its 4 env"):
        actors.wait(1)
