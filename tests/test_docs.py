"""The docs' code runs, their links lead somewhere, and what they say of the layout is true."""

import contextlib
import doctest
import functools
import importlib
import inspect
import pkgutil
import re

import jax
import numpy as np
import pytest

import jaxreplay
from docs import make_api
from tests.support.pages import ROOT, python_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What a block may import that does not work on every supported version of JAX.
LAGGING = {"import gymnax": "gymnax", "from flax import nnx": "flax.nnx"}
MODULES = [m.name for m in pkgutil.walk_packages(jaxreplay.__path__, "jaxreplay.")]


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
@pytest.mark.portable
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "page"}
    for number, block in enumerate(python_blocks(page), 1):
        for line, module in LAGGING.items():
            if line in block:
                pytest.importorskip(module, exc_type=ImportError)
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)


@pytest.mark.slow
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jaxreplay": jaxreplay, "jax": jax, "jnp": jax.numpy, "np": np}
    results = [doctest.testmod(importlib.import_module(m), extraglobs=names) for m in MODULES]
    assert sum(r.failed for r in results) == 0 < sum(r.attempted for r in results)


def test_the_api_reference_is_current_and_whole():
    assert make_api.PATH.read_text() == make_api.build(), "run `make api`"
    assert sorted(n for names in make_api.SECTIONS.values() for n in names) == sorted(
        jaxreplay.__all__
    )


def test_every_public_name_has_an_example():
    page = make_api.PATH.read_text()
    entries = re.split(r"(?m)^### ", page)[1:]
    assert [x.split()[0] for x in entries if "```pycon" not in x.partition("\n#### ")[0]] == []
    examples = "".join(re.findall(r"```pycon(.*?)```", page, re.DOTALL))
    operations = re.findall(r"(?m)^#### Buffer(\.\w+)", page)
    assert operations and [x for x in operations if not re.search(rf"\{x}\b", examples)] == []


def test_the_api_page_lists_all_that_a_memory_has():
    pools = {"only": jaxreplay.item_buffer(0, 4)}
    memory = jaxreplay.ReplayMemory(jaxreplay.mixture, pools, {"only": 1})
    listed = re.findall(r"\[`(\w+)`\]", make_api.what_a_memory_has())
    assert sorted(listed) == [name for name in dir(memory) if name[0] != "_"]


@pytest.mark.slow
@pytest.mark.parametrize("holder", [None, "In a mixture", "Sharded"])
@pytest.mark.parametrize("kind", make_api.KINDS[:3])
def test_the_api_page_says_which_kinds_are_served(kind, holder):
    step = jaxreplay.Step(0, 0, 0.0, False, None)
    constructor, template, options = {
        "Items": (jaxreplay.item_buffer, 0, {}),
        "Transitions": (jaxreplay.transition_buffer, step, {"autoreset": "same_step"}),
        "Sequences": (
            jaxreplay.sequence_buffer,
            {"end": False},
            {"length": 2, "episode_end": "end"},
        ),
    }[kind]
    options |= {"num_envs": 2} if options else {}
    if holder == "Sharded":
        constructor = functools.partial(jaxreplay.sharded, constructor)
        options["mesh"] = jax.sharding.Mesh(jax.devices()[:2], "data")
    buffer, pool = constructor(template, 16, **options), {}
    if holder == "In a mixture":
        buffer, pool = jaxreplay.mixture({"only": buffer}, {"only": 1}), {"pool": "only"}

    def use(name, buffer):
        index, member = buffer.index_of(np.arange(2), **pool), getattr(buffer, name)
        if callable(member):
            given = {"index": index, "age": np.arange(2), "n": 2, "k": 2, "length": 2, "offset": 1}
            wanted = inspect.signature(member).parameters
            member(**{key: value for key, value in (given | pool).items() if key in wanted})

    for names, row in make_api.SERVED.items():
        answers = [row[make_api.KINDS.index(column)] for column in (kind, holder or kind)]
        refused = "No" in answers or (kind == "Items" and "For steps" in answers)
        for name in names:
            with pytest.raises(TypeError) if refused else contextlib.nullcontext():
                jax.eval_shape(functools.partial(use, name), buffer)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
