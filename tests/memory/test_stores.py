"""Host stores give the device's batches, keep large leaves off it, and mind their folder."""

import errno
import functools
import gc
import mmap
import os
import shutil
import socket
import subprocess
import sys
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

import jaxreplay as jr
from jaxreplay._src import state
from jaxreplay._src.memory import folder, room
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
@pytest.mark.parametrize(("first", "second"), [("device", "files"), ("compressed", "device")])
def test_checkpoints_open_under_any_store(first, second, stores, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_BYTES", 2000)  # of a snapshot
    memory, resumed = (jr.ReplayMemory(pixels, store=stores(x)) for x in (first, second))
    run(memory)
    memory.add(steps(np.random.default_rng(1), (2,)))  # still waiting
    memory.save(tmp_path / "saved")
    if first == "device":
        resumed.add(steps(np.random.default_rng(2), (2,)))  # to be replaced
    resumed.load(tmp_path / "saved", continue_episodes=True)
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
    assert len(memory) == 2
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


ONE_CORE = """
import mmap
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import numpy as np, jaxreplay as jr
items = {name: np.arange(1_700_000, dtype=np.float32).reshape(-1, 17) for name in "ab"}
memory = jr.ReplayMemory(jr.item_buffer, {k: x[0] for k, x in items.items()}, 100_000, store="host")
memory.add(items)
for _ in range(30):
    snapshot = memory.snapshot()
assert (snapshot.contents()[0]["b"] == items["b"]).all()
"""


@pytest.mark.portable
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_large_reads_from_the_host_end_on_one_core():
    subprocess.run([sys.executable, "-c", ONE_CORE], check=True, timeout=120)


def test_host_stores_need_no_cpu_back_end(monkeypatch):
    """Under JAX_PLATFORMS=cuda, asking for that back end by name fails."""
    from jax._src import xla_bridge

    def local_devices(*args, backend=None, **options):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return real(*args, backend=backend, **options)

    real = xla_bridge.local_devices
    monkeypatch.setattr(xla_bridge, "local_devices", local_devices)
    memory = frames("host")
    memory.add(FRAME + 7)
    assert (memory.sample(2).data == 7).all()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host of 25 GB. `limit` puts a cgroup of either version around this process's own."""
    memory = types.SimpleNamespace(total=25 * 10**9, available=20 * 10**9)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(room, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(room, "_GROUPS", tmp_path)

    def limit(version, size, used=0, cached=0):
        names = ("limit_in_bytes", "usage_in_bytes") if version == 1 else ("max", "current")
        job = tmp_path / ("memory/job" if version == 1 else "job")
        (job / "step").mkdir(parents=True, exist_ok=True)
        (tmp_path / "cgroup").write_text(f"{'4:memory' if version == 1 else '0:'}:/job/step\n")
        for group, most in (job, size), (job / "step", 2**63 if version == 1 else "max"):
            (group / f"memory.{names[0]}").write_text(f"{most}\n")
            (group / f"memory.{names[1]}").write_text(f"{used}\n")
            (group / "memory.stat").write_text(f"{'total_' * (version == 1)}inactive_file {cached}")

    memory.limit = limit
    return memory


@pytest.mark.parametrize("version", [1, 2])
def test_more_than_the_host_or_the_cgroup_has_is_refused_at_once(host, version):
    cameras = {name: np.zeros((260, 260, 3), np.uint8) for name in "abc"}
    with pytest.raises(MemoryError, match=r"60\.8 GB.* 25\.0.*compressed"):
        jr.ReplayMemory(jr.item_buffer, cameras, 100_000, store="host")
    jr.ReplayMemory(jr.item_buffer, cameras, 3000, store="host")
    host.limit(version, 10**9)
    for store in "host", "device":
        with pytest.raises(MemoryError, match=r"1\.8 GB.* 1\.0"):
            jr.ReplayMemory(jr.item_buffer, cameras, 3000, store=store)
    jr.ReplayMemory(jr.item_buffer, cameras, 3000, store="compressed")


@pytest.mark.parametrize("version", [None, 1, 2])
def test_a_compressed_add_that_the_host_could_not_hold_is_refused(host, version, tmp_path):
    frame = np.zeros(2**20, np.uint8)
    memory = jr.ReplayMemory(jr.item_buffer, frame, 100, store="compressed")
    if version:
        host.limit(version, 10**9, used=10**9, cached=9 * 10**8)  # The cache can be given back.
    memory.add(frame + 1)
    memory.save(tmp_path / "saved")
    if version:
        host.limit(version, 10**9, used=10**9, cached=10**8)
    else:
        host.available = 10**8
    with pytest.raises(MemoryError, match="100 MB"):
        for _ in range(99):
            memory.add(frame + 1)
            returned = memory.added
    with pytest.raises(MemoryError):
        memory.load(tmp_path / "saved")
    assert len(memory) == memory.added == returned and (memory.sample(4).data == 1).all()


def test_rows_that_could_not_be_compressed_are_written_before_any_read(monkeypatch):
    def refuse(*_):
        raise MemoryError

    video = moving_square(3)
    memory = jr.ReplayMemory(jr.item_buffer, video[0], 600, store="compressed")
    memory.add(video)
    with monkeypatch.context() as patch:
        patch.setattr("jaxreplay._src.memory.columns.Compressed.write", refuse)
        for _ in range(2):
            with pytest.raises(MemoryError):
                memory.peek(600)
    assert len(memory) == 3 and (np.asarray(memory.peek(600).data)[:3] == video).all()


def moving_square(n):
    background = np.random.default_rng(0).integers(256, size=(84, 84), dtype=np.uint8)
    video = np.tile(background, (n, 1, 1))
    for t, frame in enumerate(video):
        frame[t % 80 : t % 80 + 4, t // 80 : t // 80 + 4] = 255
    return video


@pytest.mark.parametrize(("content", "most"), [("video", 0.05), ("noise", 1.1)])
def test_compressed_frames_are_exact_and_take_memory_by_their_content(content, most):
    video = moving_square(1024)
    if content == "noise":
        video = np.random.default_rng(0).integers(256, size=video.shape, dtype=np.uint8)
    memory = jr.ReplayMemory(jr.item_buffer, video[0], 600, store="compressed")
    memory.add(0 * video[:64])
    assert len(memory) == 64
    tracemalloc.start()
    try:
        for part in np.split(video, 16):  # The ring turns, and stops inside a block.
            memory.add(part)
        assert len(memory) == 600
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < most * video[:600].nbytes
    assert (np.asarray(memory.peek(600).data) == video[-600:]).all()


@pytest.mark.parametrize("store", STORES[:0:-1])
@pytest.mark.first_is_quick
def test_large_leaves_can_be_rewritten_and_transferred(store, stores):
    memory, other = frames(stores(store)), frames(stores(store))
    memory.add(np.stack([FRAME + x for x in range(1, 4)]))
    index = memory.index_of(np.int32([0, 2, 0]))
    memory.update_data(index, np.stack([FRAME + 10] * 3), combine="sum")
    memory.update_data(index[1:2], FRAME[None] + 50)
    jr.transfer(memory, other)
    assert (other.peek(3).data == np.uint8([21, 2, 50])[:, None, None]).all()


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs Linux")
def test_a_draw_from_disk_reads_little_and_a_save_reads_ahead(tmp_path):
    video = moving_square(2048)
    memory = jr.ReplayMemory(jr.item_buffer, video[0], len(video), store=tmp_path / "store")
    memory.add(video)
    memory.sample(64)
    memory.save(tmp_path / "saved")
    (column,), (file,) = memory._owner.host.columns.values(), tmp_path.glob("store/*.rows")

    def cold(call):
        """The bytes that `call` reads from the disk, and how often it waits for them."""
        for mapping in column.mappings:
            mapping.flush()
            mapping.madvise(mmap.MADV_DONTNEED)
        with open(file) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        before = resource.getrusage(resource.RUSAGE_SELF)
        call()
        after = resource.getrusage(resource.RUSAGE_SELF)
        return 512 * (after.ru_inblock - before.ru_inblock), after.ru_majflt - before.ru_majflt

    resource = pytest.importorskip("resource")
    read, _ = cold(lambda: memory.sample(64))
    if not read:
        pytest.skip("this file system keeps its files in memory")
    assert read < 2 * video[:64].nbytes
    assert cold(lambda: memory.save(tmp_path / "saved"))[1] < video.nbytes / 4096 / 10


def test_the_folder_of_a_run_that_died_on_another_host_is_used_again(tmp_path, monkeypatch):
    monkeypatch.setattr(folder, "LEASE_SECONDS", 0.3)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "another-node")
        dead = frames(tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "second")  # with a lease that nobody renews
    (left,) = tmp_path.glob("second/*.rows")
    assert len(frames(tmp_path / "second")) == len(dead) and not left.exists()
