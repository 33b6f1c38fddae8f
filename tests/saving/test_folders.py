"""A checkpoint's files under damage, crashes, neighbours and other saves."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.checkpoints import folders, reader
from tests.saving.checkpoint_cases import FIXTURES, abstract
from tests.support.pages import ROOT

ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu"}


def full_of(value):
    return jr.item_buffer(0, 5).add(np.full(5, value))


def value_at(path):
    (value,) = set(jr.load(path, full_of(0)).peek(5).data.tolist())
    return value


def subfolders(path):
    return [x for x in path.iterdir() if x.is_dir()]


def listing(path):
    return {x.relative_to(path): x.stat().st_mtime_ns for x in path.rglob("*") if x.is_file()}


@pytest.fixture
def random_floats(tmp_path):
    floats = np.random.default_rng(0).random(1000, np.float32)
    buffer = jr.item_buffer(0.0, 1000, sampler=jr.Proportional()).add(floats, priority=floats)
    jr.save(tmp_path, buffer)
    return buffer


def test_a_flipped_bit_in_any_file_is_found(random_floats, tmp_path):
    files = list(tmp_path.glob("*/*/*"))
    assert len(files) > 10
    for file in files:
        intact = file.read_bytes()
        for at in (0, len(intact) // 2, len(intact) - 1):
            file.write_bytes(intact[:at] + bytes([intact[at] ^ 4]) + intact[at + 1 :])
            with pytest.raises(ValueError, match=rf"{file.parent.name}\S* is damaged"):
                jr.load(tmp_path, random_floats)
        file.write_bytes(intact)


def test_a_flipped_bit_anywhere_in_the_manifest_is_found(random_floats, tmp_path):
    file = tmp_path / "jaxreplay.json"
    intact = file.read_bytes()
    for at in range(len(intact)):
        file.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
        with pytest.raises(ValueError, match=r"jaxreplay.json is truncated or damaged"):
            jr.load(tmp_path, random_floats)


@pytest.mark.parametrize("format", [1, 2])
def test_any_truncated_or_missing_file_is_named(format, tmp_path):
    like = abstract("transitions")
    shutil.copytree(FIXTURES / "format1" / "transitions", tmp_path, dirs_exist_ok=True)
    if format == 2:
        jr.save(tmp_path, jr.load(tmp_path, like))
    files = [x for x in tmp_path.rglob("*") if x.is_file()]
    assert len(files) > 3
    for file in files:
        intact = file.read_bytes()
        file.write_bytes(intact[: len(intact) // 2])
        with pytest.raises(ValueError, match=f"{file.name} is truncated"):
            jr.load(tmp_path, like)
        file.unlink()
        with pytest.raises(FileNotFoundError, match=f"{file.name} is missing"):
            jr.load(tmp_path, like)
        file.write_bytes(intact)


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "jaxreplay.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(ValueError, match=r"has format 99.*Upgrade"):
        jr.load(tmp_path, full_of(0))


@pytest.mark.parametrize("old", [None, "format1"])
def test_a_save_deletes_only_the_checkpoint_that_it_replaces(old, tmp_path):
    if old:
        shutil.copytree(FIXTURES / old / "items", tmp_path, dirs_exist_ok=True)
    else:
        jr.save(tmp_path, full_of(1))
    (replaced,) = subfolders(tmp_path)
    backup = shutil.copytree(replaced, tmp_path / f"{replaced.name}0")
    jr.save(tmp_path / "jaxreplay-1000", full_of(2))
    (tmp_path / "notes.txt").touch()
    jr.save(tmp_path, full_of(3))
    assert (value_at(tmp_path / "jaxreplay-1000"), value_at(tmp_path)) == (2, 3)
    assert backup.exists() and (tmp_path / "notes.txt").exists() and not replaced.exists()


def test_a_damaged_manifest_can_be_saved_over_and_leads_to_no_deletion(tmp_path):
    (tmp_path / "mine").mkdir()
    manifest = {"format": 1, "settings": {}, "files": {}, "folder": "mine"}
    (tmp_path / "jaxreplay.json").write_text(json.dumps(manifest))
    jr.save(tmp_path, full_of(1))
    assert value_at(tmp_path) == 1 and (tmp_path / "mine").exists()


KILLED_SAVE = """
import os, sys
import jaxreplay, numpy as np
from jaxreplay._src.checkpoints import folders

def die(*args, commit=folders.commit):
    if sys.argv[2] == "after":
        commit(*args)
    os._exit(9)

folders.commit = die
jaxreplay.save(sys.argv[1], jaxreplay.item_buffer(0, 5).add(np.full(5, int(sys.argv[3]))))
"""


@pytest.mark.slow
def test_killed_saves_leave_a_whole_checkpoint_and_do_not_pile_up(tmp_path):
    jr.save(tmp_path, full_of(1))
    for moment, value, wanted in (("before", 2, 1), ("after", 3, 3), ("before", 4, 3)):
        command = [sys.executable, "-c", KILLED_SAVE, tmp_path, moment, str(value)]
        assert subprocess.run(command, env=ON_CPU, cwd=ROOT).returncode == 9
        assert (value_at(tmp_path), len(subfolders(tmp_path))) == (wanted, 2)
    jr.save(tmp_path, full_of(5))
    assert (value_at(tmp_path), len(subfolders(tmp_path))) == (5, 1)


@pytest.mark.parametrize("failure", [OSError, KeyboardInterrupt])
def test_a_failed_save_leaves_no_litter(failure, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    jr.save(tmp_path, full_of(1))
    before = listing(tmp_path).keys()
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(folders, "commit", fail)
        jr.save(tmp_path, full_of(2))
    assert listing(tmp_path).keys() == before and value_at(tmp_path) == 1


def test_saves_take_turns_and_loads_go_on_meanwhile(tmp_path):
    buffers, done = [full_of(value) for value in range(4)], threading.Event()
    jr.save(tmp_path, buffers[0])

    def keep_loading():
        seen = {value_at(tmp_path)}
        while not done.is_set():
            seen.add(value_at(tmp_path))
        return seen

    with ThreadPoolExecutor(5) as threads:
        loads = threads.submit(keep_loading)
        try:
            list(threads.map(lambda buffer: jr.save(tmp_path, buffer), buffers * 5))
        finally:
            done.set()
    assert loads.result() | {value_at(tmp_path)} <= {0, 1, 2, 3}
    assert len(subfolders(tmp_path)) == 1


def test_a_load_that_a_save_overtakes_starts_again(tmp_path, monkeypatch):
    jr.save(tmp_path, full_of(1))
    real = reader.restored

    def overtaken(*args):
        monkeypatch.undo()
        jr.save(tmp_path, full_of(2))
        return real(*args)

    monkeypatch.setattr(reader, "restored", overtaken)
    assert value_at(tmp_path) == 2


def test_loading_writes_nothing(tmp_path):
    jr.save(tmp_path, full_of(1))
    before, everything = listing(tmp_path), [tmp_path, *tmp_path.rglob("*")]
    for path in everything:
        path.chmod(0o555)
    try:
        assert value_at(tmp_path) == 1 and listing(tmp_path) == before
    finally:
        for path in everything:
            path.chmod(0o755)


@pytest.mark.parametrize(
    ("path", "reason"),
    [("runs\\replay", "backslash"), (Path("memory://a") / "replay", "URL"), ("nosuch://b", "URL")],
)
def test_a_path_that_would_lead_elsewhere_is_refused(path, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=reason):
        jr.save(path, full_of(1))
    if reason == "URL":
        with pytest.raises(ValueError, match=reason):
            jr.ReplayMemory(jr.item_buffer, np.zeros(64), 4, store=Path(path))
    assert not any(tmp_path.iterdir())


def test_a_checkpoint_in_a_local_folder_that_looks_like_a_url_still_loads(tmp_path, monkeypatch):
    jr.save(tmp_path / "memory:" / "bucket", full_of(3))
    monkeypatch.chdir(tmp_path)
    assert value_at(Path("memory://bucket")) == 3


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_save_needs_no_locks_of_the_file_system(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    for name in "flock", "lockf":
        monkeypatch.setattr(f"fcntl.{name}", refuse)
    jr.save(tmp_path, full_of(1))
    jr.save(tmp_path, full_of(2))
    assert value_at(tmp_path) == 2


HOLDER = """
import socket, sys
socket.gethostname = lambda: "another-node"
import filelock
with filelock.SoftFileLease(sys.argv[1], lease_duration=1.0):
    print("held", flush=True)
    sys.stdin.read()
"""


def test_a_save_waits_for_another_node_until_that_is_killed(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(folders, "LEASE_SECONDS", 1.0)
    jr.save(tmp_path, full_of(1))
    command = [sys.executable, "-c", HOLDER, tmp_path / "jaxreplay.lease"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        handler = signal.signal(signal.SIGALRM, interrupt)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.5)
            with pytest.raises(KeyboardInterrupt):
                jr.save(tmp_path, full_of(2))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, handler)
            holder.kill()
    assert value_at(tmp_path) == 1 and (tmp_path / "jaxreplay.lease").exists()
    jr.save(tmp_path, full_of(3))
    assert value_at(tmp_path) == 3


@pytest.mark.parametrize("moment", ["_sweep", "commit", "_checksum"])
def test_a_handler_saves_in_the_middle_of_a_save(moment, tmp_path, monkeypatch):
    memory, real, seen = jr.ReplayMemory(lambda: full_of(3)), getattr(folders, moment), []

    def save(*_):
        memory.save(tmp_path)
        seen.append(value_at(tmp_path))

    def interrupted(*args):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return real(*args)

    jr.save(tmp_path, full_of(1))
    monkeypatch.setattr(folders, moment, interrupted)
    handler = signal.signal(signal.SIGUSR1, save)
    try:
        jr.save(tmp_path, full_of(2))
    finally:
        signal.signal(signal.SIGUSR1, handler)
    assert (seen, value_at(tmp_path), len(subfolders(tmp_path))) == ([3], 2, 1)


def test_a_save_whose_files_another_writer_removed_commits_nothing(monkeypatch):
    """Without a lease, as in an object store, another process takes it for a killed one."""
    path, real = "memory://two-writers", folders.commit

    def overtaken(*args):
        monkeypatch.undo()
        monkeypatch.setattr(folders, "_unfinished", set())
        jr.save(path, full_of(2))
        real(*args)

    monkeypatch.setattr(folders, "commit", overtaken)
    with pytest.raises(OSError, match="one process save there at a time"):
        jr.save(path, full_of(1))
    assert value_at(path) == 2


def test_a_file_url_and_its_folder_are_one_checkpoint(tmp_path):
    jr.save((tmp_path / "a b").as_uri(), full_of(1))
    assert value_at(tmp_path / "a b") == 1
    assert value_at({"driver": "file", "path": str(tmp_path / "a b")}) == 1


@pytest.mark.slow
def test_an_s3_server_of_our_own():
    """It runs in a network namespace with only loopback, and with made-up credentials."""
    pytest.importorskip("moto")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("there are no network namespaces here")
    unset = ("aws_", "http_proxy", "https_proxy", "all_proxy")
    env = {name: x for name, x in ON_CPU.items() if not name.lower().startswith(unset)}
    env |= {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up"}
    env |= {"AWS_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [ROOT / ".ci" / "loopback", sys.executable, "-m", "tests.saving.s3_worker"]
    subprocess.run(command, env=env, cwd=ROOT, timeout=240, check=True)
