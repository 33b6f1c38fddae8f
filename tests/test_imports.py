"""What is public, and which way imports run."""

import ast
import inspect
from pathlib import Path

import pytest

import jaxreplay
from tests.support.pages import ROOT

SOURCE = Path(jaxreplay.__file__).parent
FILES = sorted((SOURCE / "_src").rglob("*.py"))
# A package imports only from itself and from earlier lines.
LAYERS = [
    "xla",
    "progress records slots",
    "inputs structures",
    "config frames",
    "storage sampling",
    "buffers",
    "constructors",
    "state",
    "hindsight moving",
    "checkpoints",
    "memory flashbax",
    "actors data gymnasium",
    "inspection",
]


def layer(package):
    return next(i for i, names in enumerate(LAYERS) if package in names.split())


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=lambda file: str(file.relative_to(SOURCE)))
def test_imports_run_one_way(file):
    own = file.relative_to(SOURCE).parts[1].removesuffix(".py")
    for name in imports(file):
        if name.startswith("jaxreplay."):
            assert name.startswith("jaxreplay._src.")
            other = name.split(".")[2]
            assert other == own or layer(other) < layer(own), name


def files_of(packages):
    return [x for x in FILES if x.relative_to(SOURCE).parts[1].removesuffix(".py") in packages]


def test_the_layers_use_one_door_into_the_engine():
    """That is a buffer's public methods, the config, and `state.py`."""
    layers = files_of(["hindsight", *" ".join(LAYERS[layer("moving") :]).split()])
    private = {x for x in [*dir(jaxreplay.Buffer), *dir(jaxreplay.Mixture)] if x[0] == "_"}
    private = {x for x in private | {"_router", "_fingerprint"} if not x.endswith("__")}
    private |= {"cores", "selector"}
    public = "buffers.base.Buffer", "buffers.mixture.", "buffers.functions."
    public += "buffers.sharded.sharded", "sampling.base.Sampler"
    public += "sampling.uniform.Uniform", "sampling.proportional.Proportional"
    assert len(layers) > 40
    for file in layers:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
                assert node.attr not in private, f"{file}:{node.lineno}"
        for name in (x.removeprefix("jaxreplay._src.") for x in imports(file)):
            if name.startswith(("buffers.", "storage.", "sampling.", "structures.")):
                assert name.startswith(public), f"{file} imports {name}"


def test_code_about_replay_does_not_steer_the_compiler():
    """The table, its packing and the cursors are about bytes. All else calls a structure."""
    for file in files_of(["sampling", "storage"]):
        if file.stem not in ("table", "packing", "bits", "cursors"):
            steering = [x for x in imports(file) if "xla.fusion" in x or "xla.ordering" in x]
            assert not steering, file


def test_only_compat_knows_versions_and_private_parts_of_jax():
    signs = "jax._src", "jax.__version"
    telling = [file.name for file in FILES if any(x in file.read_text() for x in signs)]
    assert telling == ["compat.py"]


def test_only_public_names_show():
    shown = {name for name in dir(jaxreplay) if not name.startswith("_")}
    layers = {name for name in shown if inspect.ismodule(getattr(jaxreplay, name))}
    assert layers <= {"flashbax", "gymnasium", "orbax"}
    assert shown - layers == set(jaxreplay.__all__)


def test_the_manual_lists_the_layers():
    page = (ROOT / "docs" / "architecture.md").read_text().partition("## Imports")[2]
    lines = page.split("```")[1].splitlines()[1:]
    assert [line.partition("  ")[0] for line in lines] == LAYERS
