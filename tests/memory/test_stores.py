"""Host stores give the device's batches, keep large leaves off it, and mind their folder."""

import errno
import functools
import gc
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxreplay as jr
from jaxreplay._src.memory import stores as chunking
from tests.memory.support import STORES, assert_same
from tests.support.meshes import make_mesh
from tests.support.spellings import enable_x64

FRAME = np.zeros((12, 12), np.uint8)


def steps(rng, shape):
    frames = rng.integers(256, size=(2, *shape, 12, 12), dtype=np.uint8)
    ends = rng.random((2, *shape)) < 0.1
    return jr.Step(frames[0], rng.integers(4, size=shape), rng.normal(size=shape), *ends, frames[1])


def pixels(capacity=50):
    example = jr.Step(FRAME, 0, 0.0, False, False, FRAME)
    options = {"n_step": 3, "frame_stack": 4, "sampler": jr.Proportional()}
    return jr.transition_buffer(example, capacity, num_envs=2, autoreset="same_step", **options)


def run(memory, rounds=12, seed=0):
    rng, batches = np.random.default_rng(seed), []
    for _ in range(rounds):
        for _ in range(rng.integers(7)):
            memory.add(steps(rng, (2,)))
        batches.append(memory.sample(8))
        memory.update_priorities(batches[-1].index, rng.normal(size=8))
    return batches


def frames(store, capacity=8):
    return jr.ReplayMemory(jr.item_buffer, FRAME, capacity, store=store)


@pytest.mark.portable
def test_every_store_gives_the_same_batches(stores):
    wanted, *others = (run(jr.ReplayMemory(pixels, store=stores(x), seed=5)) for x in STORES)
    assert wanted[-1].valid.all() and wanted[-1].data.obs.any()
    for got in others:
        assert_same(got, wanted)


@pytest.mark.parametrize("store", STORES[1:])
def test_large_leaves_stay_off_the_device(store, stores):
    before = {id(x): x for x in jax.live_arrays()}
    memory = frames(stores(store), 100_000)
    memory.add(FRAME + 1)
    assert memory.sample(2).data.min() == 1
    assert sum(x.nbytes for x in jax.live_arrays() if id(x) not in before) < 100_000


@pytest.mark.portable
@pytest.mark.parametrize(("first", "second"), [("device", "files"), ("host", "device")])
def test_checkpoints_open_under_any_store(first, second, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "_CHUNK_BYTES", 2000)  # of a snapshot
    memory, resumed = (jr.ReplayMemory(pixels, store=stores(x)) for x in (first, second))
    run(memory)
    memory.add(steps(np.random.default_rng(1), (2,)))  # still waiting
    memory.save(tmp_path / "saved")
    if first == "device":
        resumed.add(steps(np.random.default_rng(2), (2,)))  # to be replaced
    resumed.load(tmp_path / "saved")
    assert resumed.added == memory.added
    assert_same(jr.load(tmp_path / "saved", pixels()).contents(), memory.snapshot().contents())
    assert_same(run(resumed, 4, seed=3), run(memory, 4, seed=3))


@pytest.mark.parametrize("store", STORES)
def test_a_failed_load_keeps_the_contents(store, stores, tmp_path):
    memory, other = frames(stores(store)), frames("device")
    other.add(np.random.default_rng(0).integers(256, size=(8, 12, 12), dtype=np.uint8))
    other.save(tmp_path / "saved")
    largest = max(
        (x for x in (tmp_path / "saved").rglob("*") if x.is_file() and x.suffix != ".json"),
        key=os.path.getsize,
    )
    largest.write_bytes(bytes(x ^ 1 for x in largest.read_bytes()))
    for _ in range(2):  # empty, and then with an add that still waits
        with pytest.raises(ValueError):
            memory.load(tmp_path / "saved")
        memory.add(FRAME + 7)
    assert len(memory) == 2 and (memory.sample(2).data == 7).all()


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.slow
def test_pools_of_different_storages_that_come_filled(store):
    online = pixels().add(steps(np.random.default_rng(0), (20, 2)))
    data = online.sample(jax.random.key(0), 8).data
    elite = jr.item_buffer(jax.tree.map(lambda x: x[0], data), 8).add(data)
    pools, shares = {"online": online, "elite": elite}, {"online": 1, "elite": 1}
    memory = jr.ReplayMemory(jr.mixture, pools, shares, store=store)
    batch = memory.sample(8)
    assert batch.valid.all() and batch.index.pool.sum() == 4
    assert_same(batch.data, jr.mixture(pools, shares).get(batch.index).data)


def test_a_transform_may_compute_with_host_leaves_and_follow_them():
    def follow(buffer, batch, key):
        return buffer.get(buffer.index_of(batch.data[:, 0, 0].astype(jnp.int32))).data / 2

    def looped(buffer, batch, key):
        return jax.lax.map(lambda index: buffer.get(index).data, batch.index)

    memory = frames("host")
    memory.add(np.stack([FRAME + 1, FRAME + 1]))
    assert (memory.sample(2, transform=follow) == 0.5).all()
    assert (memory.sample(2, transform=looped) == 1).all()


@pytest.mark.portable
def test_a_large_read_of_wide_numbers():
    with enable_x64():
        memory = jr.ReplayMemory(jr.item_buffer, np.zeros(8), 100_000, store="host")
        data = np.random.default_rng(0).random((100_000, 8))
        memory.add(data)
        assert (np.asarray(memory.contents()[0]) == data).all()


def test_large_leaves_never_visit_the_device_on_the_way_in(monkeypatch):
    memory, arrays = jr.ReplayMemory(pixels, store="host"), []

    def watched(program):
        def call(leaves, *inputs):
            result = program(leaves, *inputs)
            arrays.extend(x for x in jax.tree.leaves((inputs, result[1:])) if hasattr(x, "dtype"))
            return result

        return call

    for name in "small_step", "large_step", "write":
        programs = memory._owner.programs
        monkeypatch.setattr(programs, name, watched(getattr(programs, name)))
    step = steps(np.random.default_rng(0), (2,)).replace(truncated=[0, 0], terminated=[0, 0])
    memory.add(step)
    memory.end_episodes(final_obs=step.final_obs)
    sizes = [x.nbytes for x in arrays]
    assert sizes and not any(x.dtype == FRAME.dtype for x in arrays)
    assert sum(sizes) < 6 * FRAME.nbytes  # the bookkeeping of 16 padded rows, and no more
    got = memory.get(memory.index_of(np.array([0, 25]))).data
    assert (got.obs[..., -1] == step.obs).all() and (got.next_obs[..., -1] == step.final_obs).all()


@pytest.mark.parametrize("store", STORES[:2])
@pytest.mark.parametrize("way", ["default_device", "bound buffer", "unbound buffer"])
def test_a_memory_stays_on_its_device(way, store, tmp_path):
    device = jax.devices("cpu")[1]
    with jax.default_device(device):
        buffer = jr.item_buffer(FRAME, 8, sampler=jr.Proportional())
        memory = jr.ReplayMemory(jr.item_buffer, FRAME, 8, store=store, sampler=jr.Proportional())
    if way != "default_device":
        buffer = jax.device_put(buffer, device) if way == "bound buffer" else buffer
        memory = jr.ReplayMemory(lambda: buffer, store=store)
    memory.add(FRAME + 1)
    memory.update_priorities(memory.sample(2).index, jax.device_put(np.ones(2), jax.devices()[0]))
    memory.save(tmp_path)
    memory.load(tmp_path)
    state, _ = memory.train(lambda state, batch: (batch.data.max(), None, None), 0, 2)
    results = state, memory.sample(2), memory.snapshot()
    assert state == 1 and {x.device for x in jax.tree.leaves(results)} == {device}


def test_a_buffer_on_another_back_end_is_copied(monkeypatch):
    """Without a name, `live_arrays` lists only the default back end, which here has none."""
    buffer, live_arrays = jr.item_buffer(FRAME, 8), jax.live_arrays
    monkeypatch.setattr(jax, "live_arrays", lambda name=None: live_arrays(name) if name else [])
    memory = jr.ReplayMemory(lambda: buffer)
    memory.add(FRAME)
    assert (len(memory), buffer.size) == (1, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_removes_no_file(tmp_path):
    memories = [frames(tmp_path)]
    memories[0].add(FRAME + 7)
    if (child := os.fork()) == 0:
        try:
            memories.pop().add(FRAME)
        except RuntimeError as error:
            refused = "forked child" in str(error)
        finally:
            gc.collect()
            os._exit(0 if locals().get("refused") else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert list(tmp_path.glob("*.rows")) and (memories[0].sample(2).data == 7).all()


def test_shards_are_resumed_and_need_the_device(tmp_path):
    make = functools.partial(jr.sharded, jr.item_buffer, FRAME, 8, mesh=make_mesh((2,)))
    memory, resumed = jr.ReplayMemory(make), jr.ReplayMemory(make)
    memory.add(np.stack([FRAME + 1, FRAME + 2]))
    memory.save(tmp_path)
    resumed.load(tmp_path)
    assert np.asarray(resumed.sample(4).data)[:, 0, 0].tolist() == [1, 1, 2, 2]
    with pytest.raises(ValueError, match="store='device'"):
        jr.ReplayMemory(make, store="host")


@pytest.mark.parametrize("name", ["notes.txt", "jaxreplay.json", "jaxreplay-store-notes.txt"])
def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match=name):
        frames(tmp_path)
    with pytest.raises(NotADirectoryError):
        frames(tmp_path / name)
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "mine")]


def test_a_folder_serves_one_memory_at_a_time(tmp_path):
    with pytest.raises(ValueError, match="capacity"):
        frames(tmp_path, capacity=0)
    memory = frames(tmp_path)
    memory.add(FRAME + 7)
    assert (memory.sample(2).data == 7).all()
    assert sum(x.read_bytes().count(7) for x in tmp_path.glob("*.rows")) == FRAME.size
    with pytest.raises(FileExistsError, match="another ReplayMemory"):
        frames(tmp_path)
    assert (memory.sample(2).data == 7).all()
    del memory
    assert not list(tmp_path.glob("*.rows"))
    assert len(frames(tmp_path)) == 0


@pytest.mark.slow
def test_the_folder_of_a_killed_run_is_used_again(tmp_path):
    code = (
        "import os, pathlib, sys, jaxreplay as jr, numpy as np\n"
        "m = jr.ReplayMemory(jr.item_buffer, np.ones(99), 8, store=pathlib.Path(sys.argv[1]))\n"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    (left,) = tmp_path.glob("*.rows")
    memory = frames(tmp_path)
    assert len(memory) == 0 and not left.exists()


def test_a_full_disk_is_an_error_at_the_start(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    frame = jax.ShapeDtypeStruct((shutil.disk_usage(tmp_path).total // 2**19,), np.uint8)
    with pytest.raises(OSError, match="disk is too full"):
        jr.ReplayMemory(jr.item_buffer, frame, 2**20, store=tmp_path)
    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(OSError, match="disk is too full"):
        frames(tmp_path)
    gc.collect()
    assert not list(tmp_path.glob("*.rows"))


@pytest.mark.parametrize("store", STORES[:2])
def test_a_buffer_that_is_too_large_names_store(store):
    frame = jax.ShapeDtypeStruct((2**30,), np.uint8)
    for make in jr.item_buffer, lambda *args: jr.item_buffer(*args):
        with pytest.raises(MemoryError, match=r"store=pathlib\.Path"):
            jr.ReplayMemory(make, frame, 2**20, store=store)


def test_nothing_needs_posix(tmp_path, monkeypatch):
    """As on Windows, which also refuses to remove a file while it is mapped."""
    unlink = os.unlink

    def unlink_unless_mapped(file, **options):
        if any(x.path == str(file) for x in psutil.Process().memory_maps()):
            raise PermissionError(file)
        unlink(file, **options)

    for name in "sysconf", "posix_fallocate":
        monkeypatch.delattr(os, name)
    monkeypatch.setattr(os, "unlink", unlink_unless_mapped)
    for store in "device", tmp_path:
        memory = frames(store)
        memory.add(FRAME + 7)
        assert (memory.sample(2).data == 7).all() and (memory.snapshot().peek(1).data == 7).all()
    del memory
    gc.collect()
    assert not list(tmp_path.glob("*.rows"))
