"""What differs between the versions of JAX, and what the package asks of them."""

import os
import subprocess
import sys
import tomllib
import warnings

import jax
import numpy as np
import pytest
from packaging.requirements import Requirement

import jaxreplay as jr
from jaxreplay._src.xla import compat
from tests.support.meshes import make_mesh
from tests.support.pages import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run_python(code, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_package_has_a_version():
    assert jr.__version__ == "0.4.0"


def test_requirements_are_only_floors_and_chex_is_none_of_them():
    """chex follows the newest JAX closely, so pip would upgrade an older one for it."""
    requirements = [Requirement(x) for x in PROJECT["dependencies"]]
    assert {bound.operator for x in requirements for bound in x.specifier} == {">="}
    assert "chex" not in [x.name for x in requirements]
    assert not [x for x in (ROOT / "jaxreplay").rglob("*.py") if "import chex" in x.read_text()]


@pytest.mark.portable
def test_a_key_is_a_leaf_like_any_other():
    key = jax.random.key(7)
    assert jr.item_buffer(key, 2).add(key).peek(1).data[0] == key


SECOND_RUN = """
import jax, numpy as np, jaxreplay as jr
key, memory = jax.random.key(0), jr.ReplayMemory(jr.item_buffer, 0, 8)
for i in range(3):
    memory.add(i + 1)
print(sorted(set(memory.sample(64).data.tolist())))
for sampler in jr.Proportional(), jr.RankBased(alpha=30.0):
    buffer = jr.item_buffer(0, 8, sampler=sampler).add(np.arange(6)).clear()
    for item, priority in (7, 1e6), (8, 0), (9, 1e-9):
        buffer = buffer.add(item, priority=priority)
    print(set(buffer.sample(key, 16).data.tolist()), buffer.top(3).data.tolist())
"""


@pytest.mark.portable
@pytest.mark.slow
def test_programs_from_the_cache_on_disk_are_right(tmp_path):
    cache = {
        "JAX_ENABLE_COMPILATION_CACHE": "true",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        assert run_python(SECOND_RUN, **cache) == "[1, 2, 3]\n" + "{7} [7, 9, 8]\n" * 2
        assert any(tmp_path.iterdir())


def test_a_renamed_private_function_costs_only_its_feature():
    code = """
import warnings, jax._src.core as core, flax.struct
renamed = core.trace_state_clean
del core.trace_state_clean
import jaxreplay as jr
core.trace_state_clean = renamed  # JAX's own code has its new name
memory = jr.ReplayMemory(jr.item_buffer, 0, 4)
memory.add(1)
del core.trace_state_clean
with warnings.catch_warnings(record=True) as caught:
    memory.add(2)
core.trace_state_clean = renamed
print(len(memory), caught[0].message)
"""
    assert run_python(code).startswith("2 JAX ")


def test_a_renamed_private_attribute_is_reported(monkeypatch):
    class Renamed:
        pass

    monkeypatch.setattr(jax.core, "Tracer", Renamed)
    with pytest.warns(UserWarning, match="_trace.*may copy"):
        assert compat.trace_of(Renamed()) is None
    with warnings.catch_warnings(action="error"):
        assert compat.trace_of(np.zeros(1)) is None


def test_an_explicit_mesh_names_the_version_that_it_needs(monkeypatch):
    mesh = make_mesh((2,), kind=jax.sharding.AxisType.Explicit)
    items = jax.device_put(np.arange(6.0), jax.NamedSharding(mesh, jax.P("data")))
    monkeypatch.delattr(jax.sharding, "use_abstract_mesh")  # as on JAX 0.7.0
    with pytest.raises(NotImplementedError, match=r"needs JAX 0\.7\.2"):
        jr.item_buffer(0.0, 23).add(items)
