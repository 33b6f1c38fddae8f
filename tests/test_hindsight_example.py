"""The bit-flipping example, at a size that is quick but still out of plain DQN's reach."""

import re
import runpy
import sys

import pytest

from tests.support.pages import ROOT


@pytest.mark.slow
def test_only_hindsight_learns_to_flip_bits(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setattr(sys, "argv", ["hindsight", "--bits=15", "--steps=3000", "--seeds=1"])
    runpy.run_path(str(ROOT / "examples" / "hindsight.py"), run_name="__main__")
    success = dict(re.findall(r"(.*): final success (.*)", capsys.readouterr().out))
    assert float(success["with hindsight"]) > 0.9 and float(success["without"]) < 0.1
    assert (tmp_path / "hindsight.png").read_bytes().startswith(b"\x89PNG")
