import re
import subprocess
import sys

import pytest

from tests.support.pages import ROOT


@pytest.mark.parametrize(
    "options",
    [
        pytest.param("--engine threads", marks=pytest.mark.slow),
        pytest.param("--engine ray --crash-at 2000", marks=pytest.mark.ray),
    ],
)
def test_apex_solves_cartpole(options, request, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # A run this long repays LLVM's optimizations.
    if "ray" in options:
        request.getfixturevalue("on_loopback")
    command = [sys.executable, ROOT / "examples" / "apex.py", *options.split()]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    restarts, score = re.findall(r"restarts (\d+).* return (\d+)", output)[-1]
    assert int(score) >= 475 and int(restarts) == ("crash" in options)
