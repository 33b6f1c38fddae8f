"""What XLA would give an H100, compiled without one: python -m benchmarks.compilers.h100

These are counts from the compiled program's text, not timings. Needs the `h100` extra. Words given
as arguments pick the rows whose names contain them.
"""

import os
import sys
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import numpy as np
from jax.experimental import topologies

import jaxreplay
from benchmarks.common.data_shapes import errors, items, team_errors, teams
from benchmarks.compilers import programs
from benchmarks.compilers.programs import CAPACITY, ENVS, MEMBERS, SAMPLERS, Program
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.reference import Reference
from benchmarks.speed.samplers import BLEND, CUSTOM, RECENT
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.programs import Programs
from jaxreplay._src.state import config_of

KERNELS = {
    "items, uniform": 7,
    "items of 32 leaves, uniform": 10,
    "transitions, uniform": 20,
    "items, proportional": 26,
    "items, rank": 120,
}
_TARGET = """
platform_name: "CUDA" device_description_str: "H100"
runtime_version { major: 13 } dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84825604096 memory_bandwidth: 3350000000000
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


def rows() -> dict[str, Program]:
    found, reference = {}, Reference(CAPACITY)
    for name, device in (("uniform", None), ("proportional", "gpu")):
        init = reference.flashbax_buffer(device).init
        found[f"flashbax items, {name}"] = Program(
            reference.flashbax_step(device), lambda f=init: f(jax.device_put(items())), items(ENVS)
        )
    team = programs.as_items(teams(ENVS), SAMPLERS["uniform"], error_of=team_errors)
    found |= {"items of 32 leaves, uniform": team} | programs.reference_programs()
    for name, sampler in ("recent", RECENT), ("custom", CUSTOM), ("blend", BLEND):
        found[f"items, {name}"] = programs.as_items(items(ENVS), sampler, error_of=errors)
    return found | {agent.title: agent.ours() for agent in AGENTS.values()}


def loops_of_a_memory(sampler: jaxreplay.Sampler, device: Any) -> int:
    """How many loops of unknown length its programs have. Each turn of one would block the host."""
    make = programs.as_transitions(items(ENVS), sampler).make
    leaves, structure = jax.tree.flatten(like := jax.eval_shape(make))
    own = Programs(structure, config_of(like).pools, False)
    form, draw = own.form(0, False, None), Draw(256, "batch", False, False, None)
    words, sent, _ = form.joined([])
    words = np.frombuffer(bytes(4 * draw.WORDS) + words, np.uint32)
    update = (
        np.zeros(256, np.int32),
        np.zeros(256, np.uint32),
        None,
        np.zeros(256, np.float32),
        None,
    )
    adds = jax.tree.map(lambda x: np.stack([x] * 16), (words[draw.WORDS :], sent))
    sharding = jax.sharding.SingleDeviceSharding(device)
    leaves = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in leaves]
    lowered = (
        own.large_step.lower(leaves, form, draw, update, words, sent),
        jax.jit(own._add_each, static_argnums=1).lower(leaves, form, *adds),
    )
    text = "".join(x.compile({"xla_gpu_autotune_level": "0"}).as_text() for x in lowered)
    return sum(" while(" in x and "known_trip_count" not in x for x in text.splitlines())


def main() -> None:
    card = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    print(f"JAX {jax.__version__}. Each cell: one buffer / a vmap over {MEMBERS}.\n")
    print(programs.HEADER)
    faults = []
    for name, program in rows().items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        one, many = (
            programs.count(program, card.devices[0], members, xla_gpu_autotune_level="0")
            for members in (None, MEMBERS)
        )
        print(programs.line(name, one, many), flush=True)
        copied = max(one.largest_copy, many.largest_copy // MEMBERS)
        # A batch may be copied, and so may the rank sampler's log, which has a fixed size.
        batch = jax.eval_shape(
            program.step, jax.eval_shape(program.make), program.new, jax.random.key(0)
        )[1]
        allowed = max(2**15, 2 * sum(x.size for x in jax.tree.leaves(batch)))
        if not name.startswith("flashbax") and copied > allowed:
            faults.append(f"{name}: copies {copied:,} elements")
        if one.kernels > KERNELS.get(name, one.kernels):
            faults.append(f"{name}: more than {KERNELS[name]} kernels")
        if name == "items, proportional" and (one.loops or one.scratch_bytes >= 1e6):
            faults.append(f"{name}: has a loop, or 1 MB of scratch")
    for name in "uniform", "proportional":
        loops = loops_of_a_memory(SAMPLERS[name], card.devices[0])
        print(f"A {name} ReplayMemory's programs have {loops} loops of unknown length.")
        faults += [f"a {name} memory has a loop of unknown length"] * bool(loops)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
