"""The example of a Python loop that resumes. The Atari one runs with the other examples."""

import re
import runpy
import signal
import subprocess
import sys

import pytest

from tests.support.pages import ROOT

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
def test_sac_learns(sac):
    assert int(re.findall(r"return (-\d+)", sac())[-1]) > -200


def test_sac_has_few_lines_about_replay():
    assert len([line for line in SAC.read_text().splitlines() if "memory" in line]) < 10
