"""Writes notebooks from the scripts in this folder, and runs them: build.py [notebook ...]

Colab has only the notebook and the installed package. So each notebook starts with install.py, and
a cell such as `from dqn import DQN` becomes the source of that example, up to its `main`. Only
the check of accelerators needs the repository, which it clones.
"""

import re
import sys
import tempfile
from pathlib import Path

import jupytext
import nbclient
import nbformat

HERE = Path(__file__).parent
EXAMPLES = HERE.parent
NOTEBOOKS = {
    "tour.ipynb": "tour.py",
    "python_loop.ipynb": "python_loop.py",
    "dqn_sweep.ipynb": "dqn_sweep.py",
    "blind_cliffwalk.ipynb": "cliffwalk.py",
    "accelerator.ipynb": "accelerator.py",
}


def inline(source: str) -> str:
    imported = re.fullmatch(r"from (\w+) import .*", source)
    if not imported or not (example := EXAMPLES / f"{imported[1]}.py").exists():
        return source
    body = example.read_text().partition("\n\n\ndef main(")[0]
    return body.replace("import argparse\n", "")


def build(name: str) -> nbformat.NotebookNode:
    scripts = [HERE / "install.py"] * (name != "accelerator.ipynb") + [HERE / NOTEBOOKS[name]]
    cells = [cell for script in scripts for cell in jupytext.read(script, fmt="py:percent").cells]
    for i, cell in enumerate(cells):
        cell.update(id=f"cell-{i}", metadata={}, source=inline(cell.source))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


def run(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """In an empty folder. Warnings are left out, since they name paths of this machine."""
    with tempfile.TemporaryDirectory() as folder:
        nbclient.execute(notebook, cwd=folder, timeout=900, record_timing=False)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


if __name__ == "__main__":
    for name in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(run(build(name)), EXAMPLES / name)
