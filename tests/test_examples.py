"""Runs each example through its command line, briefly."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def compile_quickly(monkeypatch):
    """These runs are so short that compiling takes most of their time."""
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def gymnax():
    pytest.importorskip("gymnax", reason="gymnax does not support the newest JAX")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs an example in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *flags])
        importlib.import_module(name).main()
        return capsys.readouterr().out

    return run


def number(pattern, output):
    return float(re.search(pattern.replace("#", r"([\d.,]*\d)"), output)[1].replace(",", ""))


def is_png(path):
    return Path(path).read_bytes().startswith(b"\x89PNG")


def test_dqn_learns_cartpole(gymnax, run):
    output = run("dqn", "--steps=1500", "--capacity=16384")
    assert number("final mean return over 100 episodes: #", output) > 150  # random play gets 22
    assert is_png("dqn.png")


@pytest.mark.slow
def test_debug_replay_shows_each_fault(gymnax, run):
    healthy, spike, stale = run("debug_replay", "--steps=300").splitlines()
    assert number("effective_size=#", spike) < number("effective_size=#", healthy) / 10
    assert number("drawn_age=#", stale) > 1.2 * number("drawn_age=#", healthy)
    assert all(is_png(f"replay_{x}.png") for x in ("healthy", "spike", "stale"))


@pytest.mark.slow
def test_minatar_trains_and_measures_a_random_policy(gymnax, run):
    output = run("minatar", "--steps=20")  # too few to learn; the agent is tested on CartPole
    assert number("final mean return.*: #", output) < 5
    assert 0.3 < number("random policy.*: #", output) < 0.6
    assert is_png("minatar.png")


def test_cliffwalk_memory_holds_the_moves_of_every_action_sequence():
    cliffwalk, n = importlib.import_module("blind_cliffwalk"), 4
    expected = []
    for actions in np.ndindex((2,) * n):
        for state, action in enumerate(actions):
            right, last = action == state % 2, state == n - 1
            expected.append((state, action, right and last, 0.75 * (right and not last)))
            if not right:
                break
    moves, present = cliffwalk.all_moves(n, longest=6)
    assert sorted(map(tuple, np.stack(moves, 1)[np.asarray(present)])) == sorted(expected)


@pytest.mark.slow
def test_prioritized_replay_crosses_the_cliffwalk_sooner(run):
    output = run("blind_cliffwalk", "--longest=7", "--seeds=3")
    for q in "tabular", "linear":
        uniform = number(f"{q}, uniform.*median #", output)
        for sampler in "proportional", "rank-based":
            assert 3 * number(f"{q}, {sampler}.*median #", output) <= uniform
    assert is_png("blind_cliffwalk.png")


def test_the_elite_pool_holds_the_episodes_with_the_best_score(gymnax):
    two_pools = importlib.import_module("two_pools")
    jaxreplay, Move = two_pools.jaxreplay, two_pools.Move
    pool = jaxreplay.item_buffer(Move(0, 0, 0.0, 0.0, 0), 16)
    memory, best = jaxreplay.mixture({"all": pool, "elite": pool}, {"all": 1, "elite": 1}), -np.inf
    remember = jax.jit(two_pools.remember)
    for name, score in enumerate([1.0, 2.0, 0.0, 2.0]):
        episode = jax.tree.map(lambda x: np.full(2, x), Move(name, 0, score, 0.0, 0))
        memory, best = remember(memory, np.float32(best), episode)
    elite = memory.pools["elite"]
    assert (memory.pools["all"].size, elite.size) == (8, 4)
    assert elite.peek(4).data.cell.tolist() == [1, 1, 3, 3]


@pytest.mark.slow
def test_two_pools_reach_the_treasure(gymnax, run):
    output = run("two_pools", "--episodes=300", "--seeds=32")
    assert number("two pools: #", output) > 0
    assert number("one uniform pool: #", output) > 0
    assert is_png("two_pools.png")


@pytest.mark.slow
def test_atari_stores_frames_and_learns_from_them(run):
    pytest.importorskip("ale_py", reason="needs the atari extra")
    output = run("atari", "--quick")
    assert 900 < number("# transitions stored", output) <= 1000  # the ring has wrapped
    assert number("# episodes", output) >= 1
    assert 0 < number("last loss #", output) < 1


@pytest.mark.slow
def test_sharded_dqn_resumes_after_a_kill(gymnax, tmp_path):
    command = [sys.executable, EXAMPLES / "sharded_dqn.py", "--steps=900", "--every=300"]
    # The second process reuses what the first compiled.
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "xla"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    options = {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as first:
        try:
            assert first.stdout.readline() == "started on 4 devices\n"
            assert first.stdout.readline().startswith("step 300:")
        finally:
            first.kill()
    # A save that the kill cut short must not matter.
    root = tmp_path / "checkpoints" / "sharded_dqn"
    (root / "draft").mkdir(exist_ok=True)
    (root / "draft" / "learner.msgpack").write_bytes(b"cut short")

    output = subprocess.run(command, check=True, timeout=300, **options).stdout
    assert number("resumed at step # on 4 devices", output) in (300, 600)
    assert number("step 900: mean return #", output) > 100  # random play gets 22
    assert [folder.name for folder in root.iterdir()] == ["step-000000000900"]


@pytest.mark.slow
def test_offline_data_gives_a_head_start(gymnax, run, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "")  # the example sets it, and this restores it
    output = run("offline_to_online", "--episodes=30", "--steps=400", "--seeds=3")
    assert number("# offline transitions", output) > 30 * 30
    assert number("half offline: mean return #", output) > number("scratch: mean return #", output)
    assert is_png("offline_to_online.png")


@pytest.mark.slow
def test_the_recurrent_agent_needs_its_memory(run):
    remembering, forgetting = re.findall(r": (-?[\d.]+)", run("recurrent_dqn", "--seeds=1"))
    assert float(remembering) > 0.95 and abs(float(forgetting)) < 0.2
