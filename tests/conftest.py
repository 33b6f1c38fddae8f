import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

from jaxreplay._src.xla import indexing
from tests.support.spellings import OLD_EMITTERS, SOUND_CACHE

# Before any array exists. The tests of sharding use these even when there is an accelerator.
jax.config.update("jax_num_cpu_devices", 8)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

# The tests spend most of their time compiling, so workers, subprocesses and later runs share the
# compiled programs. Subprocesses read the environment, which this process has already read.
if SOUND_CACHE:
    default = str(Path(__file__).parents[1] / ".jax_cache")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", default)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
else:
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    jax.config.update("jax_enable_compilation_cache", False)

# A run that spares LLVM's optimizations also takes XLA's older code generator, which is quicker.
# Tests that inspect a program undo that, by compiling it with `tests.support.hlo.compiled`.
if OLD_EMITTERS and "--xla_backend_optimization_level=0" in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# Tracing makes millions of objects that stay alive, which Python would keep looking through.
gc.set_threshold(100_000)

# Lowering would otherwise give every operation its whole traceback, which no test reads.
jax.config.update("jax_traceback_in_locations_limit", 0)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `first_is_quick`, every combination but one is slow."""
    seen = set()
    for item in items:
        if item.get_closest_marker("first_is_quick") and not item.get_closest_marker("slow"):
            if item.function in seen:
                item.add_marker("slow")
            seen.add(item.function)


def pytest_sessionfinish():
    """Spares pytest and Python their last searches for garbage, through gigabytes of traces."""
    gc.freeze()


@pytest.fixture(autouse=True)
def room_for_programs():
    """Each compiled kernel maps memory, and XLA crashes at Linux's limit of 65,530 maps."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def platform(request, monkeypatch):
    """Runs, on the CPU, the form of the code that is meant for each platform."""
    if request.param == "cpu":
        yield
        return

    def choose(*args, default, **others):
        return others.get(request.param, default)(*args)

    def scatter_backwards(array, index, values, *args, **options):
        axes = range(index.ndim - 1)
        return jax.lax.scatter(
            array, *(jax.lax.rev(x, axes) for x in (index, values)), *args, **options
        )

    # Of two writes to one place, a CPU always keeps the later. An accelerator may keep either.
    monkeypatch.setattr(indexing.put, "__defaults__", (scatter_backwards,))
    monkeypatch.setattr(jax.lax, "platform_dependent", choose)
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)  # It lays tables out.
    # JAX keeps traces apart by this setting, which a CPU ignores.
    with jax.default_matmul_precision({"cuda": "high", "tpu": "highest"}[request.param]):
        yield


@pytest.fixture
def strict():
    """No implicit promotion of dtypes or ranks, as some users run."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
