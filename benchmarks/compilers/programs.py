"""The steps that are compiled for accelerators, and what is counted in the result.

A step adds 64, samples 256 and updates. Counts come from the program's text; nothing is run.
"""

import math
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxreplay
from benchmarks.common.data_shapes import errors, items

CAPACITY, ENVS, BATCH, MEMBERS = 2**20, 64, 256, 4
SAMPLERS = {
    "uniform": jaxreplay.Uniform(),
    "no replacement": jaxreplay.Uniform(replace=False),
    "proportional": jaxreplay.Proportional(),
    "rank": jaxreplay.RankBased(),
}


class Program(NamedTuple):
    step: Callable[..., Any]  # (state, new, key) -> (state, result)
    make: Callable[[], Any]
    new: Any
    add: Any = None  # (state, new) -> state, for filling it before a race


class Counts(NamedTuple):
    kernels: int  # A loop's body counts once.
    copies: int  # those outside any kernel, each of which is a launch too
    loops: int
    largest_copy: int  # in elements, outside the rank sampler's merge
    scratch_bytes: int
    seconds: float

    @property
    def launches(self) -> int:
        return self.kernels + self.copies


def compiled(program: Program, device: Any, members: int | None, **options: str) -> Any:
    step, lead = (jax.vmap(program.step), (members,)) if members else (program.step, ())
    sharding = jax.sharding.SingleDeviceSharding(device)
    args = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*lead, *x.shape), x.dtype, sharding=sharding),
        (jax.eval_shape(program.make), program.new, jax.random.key(0)),
    )
    return jax.jit(step, donate_argnums=0).lower(*args).compile(options)


def count(program: Program, device: Any, members: int | None = None, **options: str) -> Counts:
    start = time.perf_counter()
    result = compiled(program, device, members, **options)
    seconds, text = time.perf_counter() - start, result.as_text()
    steady = "".join(part for part in text.split("\n\n") if "rank_merge" not in part)
    copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", steady)
    fused = set(re.findall(r" fusion\(.*calls=(%[\w.-]+)", text))
    launched = "".join(x for x in text.split("\n\n") if x.strip().partition(" ")[0] not in fused)
    return Counts(
        kernels=len(re.findall(r" (?:fusion|custom-call|sort)\(", launched)),
        copies=launched.count(" copy("),
        loops=text.count(" while("),
        largest_copy=max((math.prod(map(int, shape.split(","))) for shape in copies), default=0),
        scratch_bytes=result.memory_analysis().temp_size_in_bytes,
        seconds=seconds,
    )


HEADER = (
    "| Step | Kernels | Copies | Loops | Largest copy | Scratch, kB |\n|---|---|---|---|---|---|"
)


def line(name: str, *counts: Counts) -> str:
    shown = ((*x[:4], round(x.scratch_bytes / 1e3)) for x in counts)
    cells = (" / ".join(f"{n:,}" for n in cell) for cell in zip(*shown, strict=True))
    return f"| {name} | {' | '.join(cells)} |"


def _step(error_of: Callable[[Any], jax.Array]) -> Callable[..., Any]:
    def step(buffer: jaxreplay.Buffer, new: Any, key: jax.Array) -> Any:
        buffer = buffer.add(new)
        batch = buffer.sample(key, BATCH, beta=0.4)
        error = error_of(batch.data)
        return buffer.update_priorities(batch.index, error), (batch.weight * error).sum()

    return step


def _sum_of_all(data: Any) -> jax.Array:
    def numbers(x: jax.Array) -> jax.Array:
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return (jax.random.key_data(x) if is_key else x).real.astype(jnp.float32)

    return sum(numbers(x).sum(range(1, numbers(x).ndim)) for x in jax.tree.leaves(data))


def _example(new: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), new)


def as_items(
    new: Any, sampler: Any, capacity: int = CAPACITY, error_of: Any = _sum_of_all
) -> Program:
    return Program(
        _step(error_of),
        lambda: jaxreplay.item_buffer(_example(new), capacity, sampler=sampler),
        new,
    )


def as_transitions(new: dict[str, Any], sampler: Any, capacity: int = CAPACITY) -> Program:
    """With 3-step returns and stacks of 4."""
    steps = jaxreplay.Step(
        new["obs"], new["action"], new["reward"], new["done"], new["done"], new["next_obs"]
    )
    options: Any = {"num_envs": ENVS, "autoreset": "same_step", "n_step": 3, "frame_stack": 4}

    def make() -> jaxreplay.Buffer:
        return jaxreplay.transition_buffer(_example(steps), capacity, sampler=sampler, **options)

    return Program(_step(_sum_of_all), make, steps)


def as_sequences(new: dict[str, Any], sampler: Any, capacity: int = CAPACITY) -> Program:
    """Windows of 16, every 4."""
    options: Any = {"num_envs": ENVS, "length": 16, "period": 4, "episode_end": "done"}

    def make() -> jaxreplay.Buffer:
        return jaxreplay.sequence_buffer(_example(new), capacity, sampler=sampler, **options)

    return Program(_step(_sum_of_all), make, new)


def reference_programs() -> dict[str, Program]:
    """Every storage with every sampler, for the reference item."""
    programs, new = {}, items(ENVS)
    for name, sampler in SAMPLERS.items():
        programs[f"items, {name}"] = as_items(new, sampler, error_of=errors)
        programs[f"transitions, {name}"] = as_transitions(new, sampler)
        programs[f"sequences, {name}"] = as_sequences(new, sampler)
    return programs
