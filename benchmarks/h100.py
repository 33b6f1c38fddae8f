"""What XLA would give an H100, compiled without one: python -m benchmarks.h100

These are counts from the compiled program's text, not timings. Needs the `h100` extra. Words given
as arguments pick the rows whose names contain them.
"""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
from jax.experimental import topologies

from benchmarks import programs
from benchmarks.data_shapes import items, team_errors, teams
from benchmarks.programs import CAPACITY, ENVS, MEMBERS, SAMPLERS, Program
from benchmarks.reference import Reference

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
    return found | {"items of 32 leaves, uniform": team} | programs.reference_programs()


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
        if not name.startswith("flashbax") and copied > 2**15:  # the rank log's fixed limit
            faults.append(f"{name}: copies {copied:,} elements")
        if one.kernels > KERNELS.get(name, one.kernels):
            faults.append(f"{name}: more than {KERNELS[name]} kernels")
        if name == "items, proportional" and (one.loops or one.scratch_bytes >= 1e6):
            faults.append(f"{name}: has a loop, or 1 MB of scratch")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
