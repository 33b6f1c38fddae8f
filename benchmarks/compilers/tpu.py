"""What the TPU compiler makes of our steps, for a v5e, without a TPU: make tpu

These are compiler reports, not timings. Needs the `tpu` extra. Words given as arguments pick the
rows whose names contain them.
"""

import os
import sys
from typing import Any

# libtpu would otherwise ask a cloud machine's metadata server what it is running on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
)

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from benchmarks.common.data_shapes import items
from benchmarks.compilers import programs
from benchmarks.compilers.programs import CAPACITY, ENVS, MEMBERS, SAMPLERS, Program

jax.default_backend = lambda: "tpu"  # so that tables are laid out as they are there

KERNELS = {"items, proportional": 120, "items, rank": 600}
RANK_SECONDS, SCRATCH = 10, 32e6
OBSERVATIONS = [
    ((67,), jnp.float32),
    ((376,), jnp.float32),
    ((10, 10, 4), jnp.float32),
    ((64, 64, 3), jnp.uint8),
    ((7, 7, 3), jnp.uint8),
    ((10, 10, 15), jnp.bool_),
    ((100,), jnp.bfloat16),
    ((35,), jnp.int32),
    ((9,), jnp.complex64),
    ((), jax.random.key(0).dtype),
]


def _observing(shape: tuple[int, ...], dtype: Any) -> dict[str, Any]:
    return items(ENVS) | {"obs": jax.ShapeDtypeStruct((ENVS, *shape), dtype), "next_obs": None}


def rows() -> dict[str, tuple[Program, bool]]:
    """Each program, and whether four of its buffers fit the chip."""
    found = {name: (program, True) for name, program in programs.reference_programs().items()}
    frames = _observing((84, 84), jnp.uint8)
    atari = programs.as_transitions(frames, SAMPLERS["proportional"], 1_000_000)
    found["Atari, 1,000,000 frames, proportional"] = atari, False
    for shape, dtype in OBSERVATIONS:
        new = _observing(shape, dtype)
        capacity = CAPACITY if new["obs"].size < ENVS * 4000 else 200_000
        for kind in programs.as_items, programs.as_transitions, programs.as_sequences:
            name = f"{kind.__name__[3:]} of {new['obs'].dtype}{list(shape)}"
            found[name] = kind(new, SAMPLERS["uniform"], capacity), True
    return found


def main() -> None:
    chip, faults = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0], []
    print(f"JAX {jax.__version__}. Each cell: one buffer / a vmap over {MEMBERS}.\n")
    print(programs.HEADER)
    for name, (program, stacks) in rows().items():
        if not all(word in name for word in sys.argv[1:]):
            continue
        counts = {
            n: programs.count(program, chip, n if n > 1 else None)
            for n in (1, MEMBERS)[: 1 + stacks]
        }
        print(programs.line(name, *counts.values()), flush=True)
        for members, x in counts.items():
            if x.scratch_bytes > SCRATCH * members:
                faults.append(
                    f"{name}: {x.scratch_bytes / members / 1e6:.0f} MB of scratch a buffer"
                )
        if counts[1].kernels > KERNELS.get(name, counts[1].kernels):
            faults.append(f"{name}: more than {KERNELS[name]} kernels")
        if name == "items, rank" and counts[1].seconds > RANK_SECONDS:
            faults.append(f"{name}: compiled in {counts[1].seconds:.0f} s, not {RANK_SECONDS}")
    sys.exit("\n".join(faults) or 0)


if __name__ == "__main__":
    main()
