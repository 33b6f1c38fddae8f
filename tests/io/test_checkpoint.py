"""Saving and loading."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import chex
import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxreplay as jr
from tests.io.checkpoint_cases import CASES, FIXTURES, Exotic, future, with_history
from tests.support.checks import assert_close
from tests.support.draws import KEY, keys
from tests.support.items import LINEAR, contents, holding
from tests.support.kinds import KINDS, SAMPLERS, Transitions, filled
from tests.support.pages import ROOT

ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu"}


def abstract(name):
    kind, sampler, _ = CASES[name]
    return jax.eval_shape(lambda: kind.make(sampler))


@pytest.mark.parametrize("name", CASES)
def test_format_1_still_loads(name):
    """This test and its files are a promise to users. Later formats get folders of their own."""
    seen = future(name, jr.load(FIXTURES / "format1" / name, abstract(name)))
    with np.load(FIXTURES / "format1" / f"{name}.npz") as wanted:
        assert_close({key: seen[key] for key in wanted}, dict(wanted))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(name, tmp_path):
    kind, _, envs = CASES[name]
    each = (lambda f: jax.vmap(f, (0, 0, None))) if name == "vmapped" else (lambda f: f)

    @jax.jit
    @each
    def learn(buffer, index, key):
        """Updates the batch of the step before, so that an index from before the save is used."""
        buffer = buffer.update_priorities(index, index.slot % 3 + 0.1)
        return buffer, buffer.sample(key, 4)

    def run(buffer, index, seed):
        batches = []
        for key in keys(4, seed):
            buffer, batch = learn(buffer, index, key)
            buffer, index = filled(kind, buffer, seed, adds=1, envs=envs), batch.index
            batches.append(batch)
        return buffer, batches

    buffer = with_history(name)
    first = each(lambda buffer, _, key: buffer.sample(key, 4))(buffer, None, KEY)
    buffer, batches = run(buffer, first.index, 1)
    jr.save(tmp_path, buffer)
    loaded = jr.load(tmp_path, abstract(name))
    assert jax.tree.map(jax.typeof, loaded) == jax.tree.map(jax.typeof, buffer)
    chex.assert_trees_all_equal(*(run(b, batches[-1].index, 2)[1] for b in (loaded, buffer)))


def test_a_deep_tree_is_rebuilt_to_the_bit(tmp_path):
    rng = np.random.default_rng(0)
    buffer = holding(rng.random(100_000), 100_003, jr.Proportional())
    buffer = buffer.update_priorities(buffer.sample(KEY, 999).index, rng.random(999))
    jr.save(tmp_path, buffer)
    chex.assert_trees_all_equal(jr.load(tmp_path, buffer.clear().with_alpha(0.1)), buffer)


def test_a_full_buffer_does_not_look_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = empty = jr.item_buffer(0, 5, sampler=LINEAR)
    for added in range(11):
        if added in (0, 3, 5, 6, 10):
            jr.save("relative/path", buffer)
            loaded = jr.load(Path("relative/path"), empty)
            views = [
                (b.size, b.peek(5), b.sample(KEY, 4), b.add(99).peek(5)) for b in (loaded, buffer)
            ]
            chex.assert_trees_all_equal(*views)
            assert loaded.size == min(added, 5)
        buffer = buffer.add(added, priority=added + 0.5)
    assert len(list(Path("relative/path").iterdir())) == 2  # earlier saves are gone


KILLED_SAVE = """
import os, pathlib, sys
import jaxreplay, numpy as np

def dying(real):
    def rename(old, new, **options):
        if sys.argv[2] in os.fspath(old):
            os._exit(9)
        return real(old, new, **options)
    return rename

os.rename, os.replace = dying(os.rename), dying(os.replace)
jaxreplay.save(sys.argv[1], jaxreplay.item_buffer(0, 5).add(np.arange(4)))
"""


@pytest.mark.parametrize("moment", ["orbax-checkpoint-tmp", "jaxreplay.json"])
def test_a_killed_save_leaves_the_previous_checkpoint(moment, tmp_path):
    buffer = jr.item_buffer(0, 5).add(7)
    jr.save(tmp_path, buffer)
    (tmp_path / "notes.txt").touch()
    command = [sys.executable, "-c", KILLED_SAVE, tmp_path, moment]
    assert subprocess.run(command, env=ON_CPU, cwd=ROOT).returncode == 9
    assert contents(jr.load(tmp_path, buffer)).data.tolist() == [7]
    jr.save(tmp_path, buffer.add(8))
    assert contents(jr.load(tmp_path, buffer)).data.tolist() == [7, 8]
    assert sorted(p.name for p in tmp_path.iterdir()) == [
        "jaxreplay-3",
        "jaxreplay.json",
        "notes.txt",
    ]


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(FIXTURES / "format1" / "transitions", tmp_path / "copy")


def test_any_truncated_or_missing_file_is_named(saved):
    like, files = abstract("transitions"), [file for file in saved.rglob("*") if file.is_file()]
    assert len(files) > 3
    for file in files:
        content = file.read_bytes()
        file.write_bytes(content[: len(content) // 2])
        with pytest.raises(ValueError, match=f"{file.name} is truncated"):
            jr.load(saved, like)
        file.unlink()
        with pytest.raises(FileNotFoundError, match=f"{file.name} is missing"):
            jr.load(saved, like)
        file.write_bytes(content)


def test_a_newer_format_is_refused(saved):
    (saved / "jaxreplay.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade"):
        jr.load(saved, abstract("transitions"))


def like(example=lambda step: step, capacity=18, **changes):
    step = Transitions(final_obs=False).inputs(np.random.default_rng(0), ())
    options = {"num_envs": 2, "autoreset": "next_step", "n_step": 3, "frame_stack": 3}
    options |= {"sampler": SAMPLERS["stored"], **changes}
    return jax.eval_shape(lambda: jr.transition_buffer(example(step), capacity, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 20}, "capacity is 18 in the checkpoint but 20"),
        ({"n_step": 2}, "n_step is 3 in the checkpoint but 2"),
        ({"num_envs": 1}, "num_envs is 2"),
        ({"sampler": jr.RankBased()}, "sampler is 'Proportional'"),
        ({"example": lambda s: s.replace(action=0.0)}, r"action: int32\[\].*action: float32"),
        ({"example": lambda s: s.replace(extras={"y": s.extras["x"]})}, "extras.x.*extras.y"),
    ],
)
def test_another_kind_of_buffer_is_refused(saved, changes, message):
    with pytest.raises(ValueError, match=message):
        jr.load(saved, like(**changes))


def test_misuse(tmp_path):
    buffer = jr.item_buffer(0, 5)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda b: jr.save(tmp_path, b))(buffer)
    with pytest.raises(TypeError, match="after the path, must be a buffer"):
        jr.save(buffer, tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        jr.save("gs://bucket/replay", buffer)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        jr.load(tmp_path / "nothing", buffer)


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [(Exotic(), "stored"), (KINDS["transitions"], "uniform"), (KINDS["mixture"], "rank")],
)
@pytest.mark.slow
def test_buffers_survive_in_a_users_train_state(kind, sampler, tmp_path):
    empty = {"step": 0, "replay": kind.make(SAMPLERS[sampler])}
    state = {"step": 3, "replay": filled(kind, empty["replay"])}
    chex.assert_trees_all_equal(
        flax.serialization.from_bytes(empty, flax.serialization.to_bytes(state)), state
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        chex.assert_trees_all_equal(checkpointer.restore(tmp_path / "state", empty), state)

    class Agent(nnx.Module):
        def __init__(self):
            self.replay = nnx.Variable(empty["replay"])

    @nnx.jit
    def observe(agent):
        agent.replay.set_value(filled(kind, agent.replay.get_value()))

    agent = Agent()
    observe(agent)
    assert_close(agent.replay.get_value().top(5).probability, state["replay"].top(5).probability)


def test_two_processes_add_sample_update_save_and_load(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.io.distributed_worker", address, str(tmp_path)]
    workers = [
        subprocess.Popen(
            [*command, str(i)], env=ON_CPU, cwd=ROOT, stdout=subprocess.PIPE, text=True
        )
        for i in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    results = [json.loads(output.splitlines()[-1]) for output in outputs]
    assert results == [
        {"size": 8, "data": [0, 1, 2, 3], "priorities": [1, 2, 3, 4], "default": 104},
        {
            "size": 8,
            "data": [100, 101, 102, 103],
            "priorities": [101, 102, 103, 104],
            "default": 104,
        },
    ]
