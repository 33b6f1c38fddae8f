"""Our Vault and flashbax's read each other's files."""

import datetime
import json
import shutil
import subprocess
import sys
import types
from pathlib import Path
from typing import NamedTuple

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay.flashbax as fbx
from jaxreplay._src import state as engine
from jaxreplay._src.flashbax import bookmarks
from jaxreplay._src.flashbax import vault as vault_module
from jaxreplay.flashbax.vault import Vault
from tests.support.checks import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:::flashbax")
TheirVault = pytest.importorskip("flashbax.vault", exc_type=ImportError).Vault


class Timestep(NamedTuple):
    obs: dict
    zero: jax.Array


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def steps(start, stop):
    t = np.arange(start, stop)[None] + np.array([[0], [100]])
    obs = {"pixels": np.stack([t, t], -1).astype(np.uint8), "seen": t % 2 == 0}
    return jax.device_put(Timestep(obs | {"half": t.astype(jnp.bfloat16)}, np.zeros(t.shape)))


def start(library=fbx, vault_type=Vault, **options):
    buffer = library.make_trajectory_buffer(2, 4, 2, 1, 2, max_length_time_axis=8)
    if library is flashbax:  # Its eager add would compile each of its operations.
        buffer = buffer.replace(add=jax.jit(buffer.add))
    state = buffer.init(jax.tree.map(lambda x: x[0, 0], steps(0, 1)))
    return buffer, state, vault_type("runs", state.experience, vault_uid="a", **options)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("library", "writer", "reader", "compression"),
    [
        (fbx, Vault, TheirVault, None),
        (flashbax, TheirVault, Vault, {"id": "zstd", "level": 3}),
        (flashbax, Vault, TheirVault, {"id": "bz2", "level": 1}),
        (fbx, TheirVault, Vault, None),
    ],
)
@pytest.mark.first_is_quick
def test_writes_that_wrap_and_partial_reads(library, writer, reader, compression, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_BYTES", 50)
    metadata = {"task": "walk", "path": Path("x")}
    buffer, state, vault = start(library, writer, compression=compression, metadata=metadata)
    for first, stop in (0, 5), (5, 11), (11, 11), (11, 16), (16, 20):
        state = buffer.add(state, steps(first, stop)) if stop > first else state
        assert vault.write(state) == stop - first and vault.vault_index == stop
    opened = reader("runs", state.experience, vault_uid="a")
    assert_close(opened.read().experience, steps(0, 20))
    assert_close(opened.read(timesteps=3).experience, steps(17, 20))
    read = reader("runs", vault_uid="a").read(percentiles=(25, 50))
    assert_close(read.experience, steps(5, 10)._asdict())
    assert (read.current_index, read.is_full, opened._metadata["path"]) == (0, True, "x")

    assert opened.write(state, source_interval=(6, 2)) == 4  # The reader goes on writing.
    assert_close(writer("runs", state.experience, vault_uid="a").read(4).experience, steps(14, 18))


def test_both_write_the_same_metadata_and_codec():
    ours, theirs = start(rel_dir="ours")[2], start(fbx, TheirVault, rel_dir="theirs")[2]
    assert ours._metadata == theirs._metadata
    assert ours._arrays["zero."].schema == theirs._all_datastores.zero.schema


@pytest.mark.parametrize("library", [fbx, flashbax])
def test_a_state_that_is_exactly_full_is_written_whole_and_once(library):
    buffer, state, vault = start(library)
    for first in 0, 8:
        state = buffer.add(state, steps(first, first + 8))
        assert (vault.write(state), vault.write(state)) == (8, 0)
    state = buffer.add(buffer.add(state, steps(16, 22)), steps(22, 26))
    with pytest.warns(UserWarning, match="gap"):
        assert vault.write(state) == 8
    state = buffer.add(state.replace(current_index=0, is_full=False), steps(26, 27))
    assert vault.write(state) == vault.write(state, (0, 1), dest_start=0) == 1
    times = vault.read().experience.obs["pixels"][0, :, 0].tolist()
    assert times == [26, *range(1, 16), *range(18, 27)]


def ring(library=fbx, kind="item_buffer"):
    """A function that adds numbers to a state, or to a new ring of 4."""
    buffer = getattr(library, f"make_{kind}")(4, 1, 1)
    add = jax.jit(buffer.add)

    def added(numbers, state=None):
        state = buffer.init({"x": jnp.int32(0)}) if state is None else state
        for x in numbers:
            state = add(state, {"x": jnp.int32(x)})
        return state

    return added


RINGS = {"ours": ring(), "theirs": ring(flashbax)}


def numbers_vault(vault_type=Vault, uid="a", **options):
    return vault_type("runs", {"x": jnp.zeros((1, 4), jnp.int32)}, vault_uid=uid, **options)


def stored(uid="a"):
    ours, theirs = (x("runs", vault_uid=uid).read().experience["x"][0] for x in (Vault, TheirVault))
    assert ours.tolist() == theirs.tolist()
    return ours.tolist()


FRESH = "a fresh state"


@pytest.mark.filterwarnings("error:the state has overwritten")
@pytest.mark.parametrize("reopens", [False, True])
@pytest.mark.parametrize("library", RINGS)
@pytest.mark.parametrize(
    "turns",
    [
        [[1, 2], [3]],
        [[1, 2], FRESH, [3, 4]],
        [[1, 2], FRESH, [3, 2, 5]],
        [[1, 2, 3], FRESH, [1], [7, 8, 9], [4, 5]],
        [[1, 2, 3, 0], [5, 6, 7, 0]],
        [[1], [2, 3, 4, 5], [], [6, 7, 8]],
    ],
    ids=str,
)
def test_each_step_is_stored_once(turns, library, reopens):
    vault, state, wanted = numbers_vault(), None, []
    for turn in turns:
        if turn is FRESH:
            state = None
            continue
        state, vault = RINGS[library](turn, state), numbers_vault() if reopens else vault
        assert vault.write(state) == len(turn)
        wanted += turn
    assert stored() == wanted


@pytest.mark.parametrize(
    "make", [lambda: RINGS["ours"], lambda: ring(flashbax, "prioritised_item_buffer")]
)
@pytest.mark.first_is_quick
def test_a_count_tells_equal_turns_apart(make):
    vault, added = numbers_vault(), make()
    vault.write(state := added([1, 2, 3, 4]))
    state = added([1, 2, 3, 4], state)
    assert vault.write(state) == 4
    with pytest.warns(UserWarning, match="gap"):
        assert vault.write(added([1, 2, 3, 4] * 2, state)) == 4


def test_a_vault_goes_on_after_other_writers():
    added, early = RINGS["ours"], numbers_vault()
    numbers_vault().write(state := added([1, 2]))
    state = added([3], state)
    numbers_vault(TheirVault).write(state, source_interval=(2, 3))
    assert early.write(added([4, 5], state)) == 2
    # A run that resumes from the vault itself has a longer ring than the last writer.
    assert early.write(added([6], early.read())) == 1
    assert stored() == [1, 2, 3, 4, 5, 6]


def test_a_vault_of_the_first_release_is_read_and_continued():
    shutil.copytree(Path(__file__).parent / "vault_0_3_0", "vaults/runs/a")
    assert stored() == [1, 2, 3, 4, 5, 6]
    assert numbers_vault().write(RINGS["ours"](range(1, 8))) == 1
    assert stored() == [1, 2, 3, 4, 5, 6, 7]


def test_long_states_that_end_alike_are_told_apart(monkeypatch):
    monkeypatch.setattr(bookmarks, "_MOST_STEPS", 16)
    vault, state_type = numbers_vault(), fbx.trajectory_buffer.TrajectoryBufferState
    for first, count in (1, 500), (1, 0), (2, 500):
        padded = {"x": np.pad(np.int32([[first]]), [(0, 0), (0, 499)])}
        assert vault.write(state_type(experience=padded, current_index=0, is_full=True)) == count


def test_a_write_that_fails_midway_is_repeated_whole(monkeypatch):
    vault, added = numbers_vault(), RINGS["ours"]
    vault.write(state := added([1, 2]))
    state = added([3], state)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(vault_module.json, "dumps", lambda _: 0)  # fails after the count's write
        vault.write(state)
    assert stored() == [1, 2] and numbers_vault().write(state) == 1


def test_vaults_made_in_one_second_get_folders_of_their_own(monkeypatch):
    clock = types.SimpleNamespace(now=lambda: datetime.datetime(2020, 1, 2, 3, 4, 5))
    monkeypatch.setattr(vault_module, "datetime", types.SimpleNamespace(datetime=clock))
    for i, vault in enumerate([numbers_vault(uid=None) for _ in range(3)]):
        vault.write(RINGS["ours"]([i]))
    assert [stored(f"20200102030405{x}") for x in ("", "_1", "_2")] == [[0], [1], [2]]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    numbers_vault(rel_dir="~/x")
    assert (tmp_path / "home/x/runs/a/metadata.json").exists() and not Path("~").exists()


@pytest.mark.slow
def test_it_is_read_and_sampled_without_flashbax():
    buffer, state, vault = start(flashbax, TheirVault)
    vault.write(buffer.add(state, steps(0, 7)))
    code = """
import sys; sys.modules["flashbax"] = sys.modules["orbax"] = None
import jax, jaxreplay.flashbax as fbx
buffer = fbx.make_trajectory_buffer(1, 64, 7, 1, 1, max_size=7)
sample = jax.jit(buffer.sample)(fbx.vault.Vault("runs", vault_uid="a").read(), jax.random.key(0))
print(sorted(set(sample.experience["obs"]["pixels"][:, 6, 0].tolist())))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[6, 106]\n"


def largest_file(folder):
    return max((folder / "d").iterdir(), key=lambda x: x.stat().st_size)


def edited(folder, **changes):
    file = folder / "metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder, _: (folder / "metadata.json").unlink(),
        lambda folder, _: (folder / "metadata.json").write_text('{"version": 1.2, "str'),
        lambda folder, _: (folder / "manifest.ocdbt").unlink(),
        lambda folder, _: largest_file(folder).write_bytes(b"half"),
        lambda folder, _: edited(folder, version=2.0),
        lambda folder, _: edited(folder, structure_shape={"x": "__import__('os').abort()"}),
        lambda _, vault: vault._index.write(10**7).result(),  # counted, but never written
    ],
)
def test_damage_is_a_clear_error(damage):
    buffer, state, vault = start()
    vault.write(buffer.add(state, steps(0, 7)))
    damage(Path("vaults/runs/a"), vault)
    with pytest.raises(ValueError, match=r"vault at .*runs/a, which may be damaged"):
        Vault("runs", vault_uid="a").read(timesteps=7)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("Vault('runs', vault_uid='b')", r"no vault at .*\['a'\]"),
        ("Vault('runs', {'x': np.zeros((2, 8))}, vault_uid='a')", "the vault holds"),
        ("Vault('pairs', (np.zeros((2, 8)),) * 2)", "dicts"),
        ("vault.write(state.replace(experience={'x': np.zeros((2, 8))}))", "the vault holds"),
        ("vault.write(state, (0, 9))", "source_interval"),
        ("vault.write(state, (0, 2), dest_start=1)", "dest_start"),
        ("vault.read(timesteps=1)", "timesteps"),
        ("vault.read(percentiles=(50, 150))", "percentiles"),
    ],
)
def test_mistakes(code, message):
    _, state, vault = start()
    with pytest.raises(ValueError, match=message):
        eval(code, {"Vault": Vault, "np": np, "state": state, "vault": vault})
    assert [x.name for x in Path("vaults").iterdir()] == ["runs"]
