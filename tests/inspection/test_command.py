"""The command `jaxreplay`."""

import subprocess
import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.inspection.command import main
from tests.inspection.test_repr import blended, mixture
from tests.support.kinds import ALL, SAMPLERS, filled
from tests.support.pages import ROOT


@pytest.fixture
def command(capsys, monkeypatch):
    """Gives the exit status, the output and the errors. It leaves JAX's settings alone."""
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    return lambda *args: (main(list(map(str, args))), *capsys.readouterr())


@pytest.fixture
def saved(tmp_path):
    jr.save(tmp_path / "replay", mixture())
    return tmp_path / "replay"


def chunks(folder, arrays):
    return [x for x in folder.glob(f"*/{arrays}/**/*") if x.is_file() and x.suffix != ".json"]


def flip_a_bit(file):
    file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:])


def comparable(text):
    """A checkpoint knows its size only from a pass over it, and `Custom`'s params not by name."""
    return [x.partition(", size=")[0].partition("Custom(")[0] for x in text.splitlines()[:-1]]


def test_info_reads_nothing_that_grows_with_the_capacity(command, saved):
    large = chunks(saved, "*-rows-*") + chunks(saved, "*-sampler-priority")
    assert len(list(map(flip_a_bit, large))) >= 2
    status, out, _ = command("info", saved)
    assert (status, comparable(out)) == (0, comparable(repr(mixture())))
    assert out.endswith("kB on disk, in format 2\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: filled(kind := ALL["sharded_transitions"], kind.make(SAMPLERS["blend"])),
        lambda: jax.vmap(blended)(np.float32([0.1, 0.2])),
    ],
)
def test_info_of_shards_and_stacks(command, make, tmp_path):
    jr.save(tmp_path, buffer := make())
    assert comparable(command("info", tmp_path)[1]) == comparable(repr(buffer))


@pytest.mark.slow
def test_every_released_checkpoint_is_described_and_checked(command):
    folders = [x.parent for x in (ROOT / "tests" / "checkpoints").glob("*/*/jaxreplay.json")]
    assert len(folders) > 10
    for folder in folders:
        assert command("info", folder)[::2] == command("check", folder)[::2] == (0, ""), folder


def test_check_names_the_damaged_file(command, saved):
    status, out, _ = command("check", saved)
    assert status == 0 and "intact" in out
    flip_a_bit(file := chunks(saved, "pools-0-rows-0")[0])
    status, out, errors = command("check", saved)
    assert (status, out) == (1, "") and str(file) in errors


def test_plot_writes_a_picture(command, saved, tmp_path):
    assert command("plot", saved, tmp_path / "a.png", "--pool", "a")[0] == 0
    assert plt.imread(tmp_path / "a.png").std() > 0.05
    status, _, errors = command("plot", saved, tmp_path / "a.png", "--pool", "c")
    assert status == 1 and "pool must be one of" in errors
    plt.close("all")


@pytest.mark.parametrize("path", ["missing", "file", ".", "damaged"])
@pytest.mark.parametrize("args", [["info"], ["check"], ["plot", "a.png"]], ids=lambda x: x[0])
def test_a_path_that_is_no_checkpoint_gets_one_line(command, args, path, tmp_path):
    (tmp_path / "file").write_text("text")
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "jaxreplay.json").write_text("[]")
    status, out, errors = command(args[0], tmp_path / path, *args[1:])
    assert (status, out, errors.count("\n")) == (1, "", 1) and str(tmp_path / path) in errors


@pytest.mark.slow
def test_it_runs_as_a_module_and_plots_64_bit_leaves(tmp_path):
    def run(*args):
        return subprocess.check_output([sys.executable, *args], text=True, cwd=ROOT)

    save = "import jax, jaxreplay as jr, sys; jax.config.update('jax_enable_x64', True); "
    run("-c", f"{save}jr.save(sys.argv[1], jr.item_buffer(0.0, 4).add(1.0))", tmp_path)
    assert "float64[]" in run("-m", "jaxreplay", "info", tmp_path)
    run("-m", "jaxreplay", "plot", tmp_path, tmp_path / "a.svg")
    assert "<svg" in (tmp_path / "a.svg").read_text()
