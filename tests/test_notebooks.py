"""The notebooks match their sources, show their plots, and run in an otherwise empty folder."""

import json
import runpy
import types
from importlib import metadata, util

import pytest

from tests.support.pages import ROOT

EXAMPLES = ROOT / "examples"
NOTEBOOKS = ["tour.ipynb", "python_loop.ipynb", "dqn_sweep.ipynb", "blind_cliffwalk.ipynb"]
NOTEBOOKS += ["accelerator.ipynb"]
EACH = pytest.mark.parametrize("name", NOTEBOOKS)


@pytest.fixture(scope="module")
def builder():
    pytest.importorskip("jupytext", reason="needs the notebooks extra")
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / "notebooks" / "build.py")))


def stored(name):
    return json.loads((EXAMPLES / name).read_text())


def sources(notebook):
    return ["".join(cell["source"]) for cell in notebook["cells"]]


def plots(notebook):
    outputs = [output for cell in notebook["cells"] for output in cell.get("outputs", [])]
    return [output for output in outputs if "image/png" in output.get("data", {})]


def test_the_notebooks_match_their_sources(builder):
    assert {path.name for path in EXAMPLES.glob("*.ipynb")} == {*builder.NOTEBOOKS} == {*NOTEBOOKS}
    for name in NOTEBOOKS:
        in_sync = sources(stored(name)) == sources(builder.build(name))
        assert in_sync, f"out of date: run python examples/notebooks/build.py {name}"


@EACH
def test_a_notebook_is_stored_with_its_outputs(name):
    cells = [cell for cell in stored(name)["cells"] if cell["cell_type"] == "code"]
    assert all(cell["execution_count"] for cell in cells) and cells[-1]["outputs"]
    assert (EXAMPLES / name).stat().st_size < 300_000


def test_the_first_cell_installs_only_what_is_missing_and_keeps_jax(monkeypatch, tmp_path):
    ipython = pytest.importorskip("IPython", reason="needs the notebooks extra")
    shell, commands = ipython.InteractiveShell(ipython_dir=str(tmp_path)), []
    shell.register_magic_function(lambda line: commands.append(line), magic_name="pip")
    cell = sources(stored("tour.ipynb"))[0]

    def run(source, installed):
        with monkeypatch.context() as patch:
            patch.setattr(util, "find_spec", lambda name: installed)
            shell.run_cell(cell.replace('SOURCE = ""', f"SOURCE = {source!r}")).raise_error()

    run("", installed=True)
    with pytest.raises(AssertionError, match="Set SOURCE"):
        run("", installed=False)
    run("git+file:///jaxreplay", installed=False)
    pins = f"jax=={metadata.version('jax')} jaxlib=={metadata.version('jaxlib')}"
    packages = "gymnasium matplotlib optax seaborn"
    assert commands == [
        f'install -q "jaxreplay @ git+file:///jaxreplay" {packages} {pins}',
        'install -q --no-deps "gymnax>=1.1"',
    ]
    # The Makefile installs Colab's stack by these same commands, and checks its pins.
    assert all(x in (ROOT / "Makefile").read_text() for x in (packages, commands[1]))


@pytest.mark.notebooks
@EACH
def test_a_notebook_runs_alone_and_plots(builder, name, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    assert len(plots(builder.run(builder.build(name)))) == len(plots(stored(name)))
