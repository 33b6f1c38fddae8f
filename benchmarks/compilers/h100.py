"""What XLA would give an H100, compiled without one: python -m benchmarks.compilers.h100

These are counts from the compiled program's text, not timings. It needs the `h100` extra, and fails
if a step has more launches than `LAUNCHES` allows, or copies a table. Words given as arguments pick
the rows whose names contain them.
"""

import argparse
import functools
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
from benchmarks.compilers.programs import CAPACITY, ENVS, MEMBERS, SAMPLERS, Counts, Program
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.reference import Reference
from benchmarks.speed.samplers import BLEND, CUSTOM, RECENT
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.programs import Programs
from jaxreplay._src.state import config_of

# Kernels and copies, as they are today. Lower a count when a change earns it.
LAUNCHES = {
    "purejaxrl's DQN": 12,
    "A sweep over 4 seeds": 13,
    "FastTD3": 17,
    "Stoix's Rainbow": 37,
    "Mava's recurrent IQL": 14,
    "JaxMARL's teams": 18,
    "Atari stacks": 35,
    "DrQ's colour stacks": 16,
    "Dreamer's image windows": 10,
    "items of 32 leaves, uniform": 11,
    "items, uniform": 9,
    "transitions, uniform": 17,
    "sequences, uniform": 13,
    "items, no replacement": 16,
    "transitions, no replacement": 23,
    "sequences, no replacement": 19,
    "items, proportional": 30,
    "transitions, proportional": 38,
    "sequences, proportional": 35,
    "items, rank": 134,
    "transitions, rank": 144,
    "sequences, rank": 142,
    "items, recent": 9,
    "items, custom": 40,
    "items, blend": 41,
}
QUICK = "items, uniform", "items, proportional", "purejaxrl's DQN", "FastTD3", "Atari stacks"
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


def rows() -> dict[str, tuple[Program, Program | None]]:
    """Our steps by name, each with flashbax's if that has one."""
    team = programs.as_items(teams(ENVS), SAMPLERS["uniform"], error_of=team_errors)
    ours = {"items of 32 leaves, uniform": team} | programs.reference_programs()
    for name, sampler in ("recent", RECENT), ("custom", CUSTOM), ("blend", BLEND):
        ours[f"items, {name}"] = programs.as_items(items(ENVS), sampler, error_of=errors)
    theirs, reference = {}, Reference(CAPACITY)
    for name, device in (("uniform", None), ("proportional", "gpu")):
        init = reference.flashbax_buffer(device).init
        theirs[f"items, {name}"] = Program(
            reference.flashbax_step(device), lambda f=init: f(jax.device_put(items())), items(ENVS)
        )
    agents = {x.title: (x.ours(), x.flashbax("gpu")) for x in AGENTS.values()}
    return agents | {name: (program, theirs.get(name)) for name, program in ours.items()}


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


def faults_of(name: str, program: Program, one: Counts, many: Counts) -> list[str]:
    faults = []
    # A batch may be copied, and so may the rank sampler's log, which has a fixed size.
    like = jax.eval_shape(program.make)
    _, batch = jax.eval_shape(program.step, like, program.new, jax.random.key(0))
    copied = max(one.largest_copy, many.largest_copy // MEMBERS)
    if copied > max(2**15, 2 * sum(x.size for x in jax.tree.leaves(batch))):
        faults.append(f"{name}: copies {copied:,} elements")
    if one.launches > LAUNCHES.get(name, 0):
        faults.append(f"{name}: {one.launches} launches, where {LAUNCHES.get(name)} are allowed")
    if name == "items, proportional" and (one.loops or one.scratch_bytes >= 1e6):
        faults.append(f"{name}: has a loop, or 1 MB of scratch")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument(
        "--quick", action="store_true", help="only a few rows, and none of flashbax"
    )
    args = parser.parse_args()
    card = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    count = functools.partial(programs.count, device=card.devices[0], xla_gpu_autotune_level="0")

    print(f"JAX {jax.__version__}\n")
    print(f"| Step | Launches | flashbax's | In a vmap over {MEMBERS} | Loops | Scratch, kB |")
    print("|---" * 6 + "|")
    faults = []
    for name, (ours, theirs) in rows().items():
        if not all(word in name for word in args.words) or (args.quick and name not in QUICK):
            continue
        one, many = count(ours), count(ours, members=MEMBERS)
        peer = "" if theirs is None or args.quick else count(theirs).launches
        cells = (
            name,
            one.launches,
            peer,
            many.launches,
            one.loops,
            f"{one.scratch_bytes / 1e3:,.0f}",
        )
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        faults += faults_of(name, ours, one, many)
    for name in ("uniform", "proportional")[args.quick :]:
        loops = loops_of_a_memory(SAMPLERS[name], card.devices[0])
        print(f"A {name} ReplayMemory's programs have {loops} loops of unknown length.")
        faults += [f"a {name} memory has a loop of unknown length"] * bool(loops)
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
