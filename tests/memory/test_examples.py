"""The example of a Python loop that resumes, and the manual's own loop."""

import re
import runpy
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from tests.support.pages import ROOT, python_blocks

SAC = ROOT / "examples" / "sac.py"


@pytest.fixture
def sac(monkeypatch, capsys, tmp_path):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["sac", f"--folder={tmp_path}", *flags])
        runpy.run_path(str(SAC), run_name="__main__")
        return capsys.readouterr().out

    before = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
def test_sac_resumes(sac):
    assert sac("--steps=400", "--every=200", "--warmup=400").count("return") == 2
    output = sac("--steps=600", "--every=200", "--warmup=590")
    assert output.startswith("resumed at step 400, with 400 transitions\nstep 600: return -")


@pytest.mark.slow
def test_sac_saves_when_it_is_preempted(sac, tmp_path):
    command = [sys.executable, SAC, f"--folder={tmp_path}", "--every=1500", "--steps=1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        job.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            job.wait(0.3)
        job.terminate()
        step = int(re.findall(rb"saved at step (\d+)", job.communicate()[1])[0])
    (held,) = re.findall(rf"resumed at step {step}, with (\d+)", sac("--steps=1"))
    assert step > 1500 and int(held) >= step - 2


@pytest.mark.slow
def test_sac_learns(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # A run this long repays LLVM's optimizations.
    output = subprocess.check_output([sys.executable, SAC, f"--folder={tmp_path}"], text=True)
    assert int(re.findall(r"return (-\d+)", output)[-1]) > -200


def test_sac_has_few_lines_about_replay():
    assert len([line for line in SAC.read_text().splitlines() if "memory" in line]) < 10


def test_the_manuals_jitted_add_copies_an_array_that_is_refilled():
    names = {}
    exec(python_blocks(ROOT / "docs" / "train_under_jit.md")[0], names)
    refilled = np.zeros(32, np.float32)
    refilled = refilled[-refilled.ctypes.data % 64 // 4 :][:16]  # JAX borrows one so aligned.
    buffer = jaxreplay.item_buffer(refilled, 20)

    @jax.jit
    def learner(buffer):
        late = jnp.sort(jnp.sin(jnp.arange(2**16) * (1.0 + buffer.added)))[0]
        return buffer.clear(where=late > 2)

    for value in range(20):
        refilled[:] = value
        buffer = names["add"](learner(buffer), refilled)
    refilled[:] = -1
    assert buffer.peek(20).data[:, 0].tolist() == list(range(20))
