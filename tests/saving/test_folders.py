"""A checkpoint's files under damage, crashes, neighbours and other saves."""

import json
import os
import platform
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.checkpoints import content, folders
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
    files = [x for x in tmp_path.rglob("*") if x.is_file() and x.suffix != ".lock"]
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
    real = content._open

    def overtaken(*args):
        opened = real(*args)
        monkeypatch.undo()
        jr.save(tmp_path, full_of(2))
        return opened

    monkeypatch.setattr(content, "_open", overtaken)
    assert value_at(tmp_path) == 2


def test_loading_writes_nothing(tmp_path):
    jr.save(tmp_path, full_of(1))
    (tmp_path / "jaxreplay.lock").unlink(missing_ok=True)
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
    [("runs\\replay", "backslash"), (Path("s3://bucket") / "replay", "URL"), ("gs://b/x", "URL")],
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
    jr.save(tmp_path / "s3:" / "bucket", full_of(3))
    monkeypatch.chdir(tmp_path)
    assert value_at(Path("s3://bucket")) == 3


# A seccomp filter makes this one process's calls of flock, and of fcntl for locks, fail with
# ENOSYS. Each instruction is (operation, jump if true, jump if false, operand).
WITHOUT_LOCKS = """
import ctypes, errno, struct, sys
LOAD, IF_EQUAL, RETURN, FLOCK, FCNTL = 0x20, 0x15, 0x06, 73, 72
program = [
    (LOAD, 0, 0, 0), (IF_EQUAL, 7, 0, FLOCK), (IF_EQUAL, 0, 5, FCNTL), (LOAD, 0, 0, 24),
    *((IF_EQUAL, 4 - i, 0, command) for i, command in enumerate([6, 7, 37, 38])),
    (RETURN, 0, 0, 0x7FFF0000), (RETURN, 0, 0, 0x50000 | errno.ENOSYS),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in program))
prctl, header = ctypes.CDLL(None).prctl, struct.pack("HP", len(program), ctypes.addressof(code))
if prctl(38, 1, 0, 0, 0) or prctl(22, 2, header, 0, 0):
    sys.exit(77)
import pathlib, jaxreplay as jr, numpy as np
folder = pathlib.Path(sys.argv[1])
for value in 1, 2:
    jr.save(folder / "saved", jr.item_buffer(0, 5).add(np.full(5, value)))
jr.ReplayMemory(jr.item_buffer, np.zeros(64), 4, store=folder / "store")
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="seccomp")
def test_a_file_system_without_locks(tmp_path):
    command = [sys.executable, "-c", WITHOUT_LOCKS, tmp_path]
    result = subprocess.run(command, env=ON_CPU, cwd=ROOT, timeout=240)
    if result.returncode == 77:
        pytest.skip("this kernel has no seccomp")
    assert result.returncode == 0 and value_at(tmp_path / "saved") == 2
