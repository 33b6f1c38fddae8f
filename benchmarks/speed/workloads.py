"""What is raced, and the targets that the results are held to."""

import functools
import importlib.util
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

import jaxreplay
from benchmarks.common.peers import FLASHBAX_DEVICES, HAS_CPPRB
from benchmarks.common.timing import Contender, scanned
from benchmarks.speed import actors, agent, cliffs, gate, goals, layer, loops, samplers
from benchmarks.speed.agents import AGENTS
from benchmarks.speed.reference import (
    PROPORTIONAL,
    RANK,
    UNIFORM,
    Reference,
    errors,
    full_buffer,
    items,
)

Field = dict[str, Contender]


class Target(NamedTuple):
    """`ours` should be `times` as fast as `peer`: the fastest contender whose name starts so."""

    ours: str
    peer: str
    times: float | None = 1  # None: reported without a target
    figure: str = "microseconds"


class Workload(NamedTuple):
    title: str
    field: Callable[[], Field]
    targets: list[Target]


def _flashbax(make: Callable[[str], Contender], name: str = "flashbax") -> Field:
    return {f"{name} ({device})": make(device) for device in FLASHBAX_DEVICES}


def _cpprb(make: Callable[[], Contender]) -> Field:
    return {"cpprb": make()} if HAS_CPPRB else {}


def _proportional(step: Reference) -> Field:
    return {"ours": step.ours(PROPORTIONAL), **_flashbax(step.flashbax), **_cpprb(step.cpprb)}


def _reference() -> Field:
    step = Reference(2**20)
    by_hand = _flashbax(functools.partial(step.flashbax, ordered=True), "hand-ordered flashbax")
    return {**_proportional(step), **by_hand, "floor": step.floor()}


def _huge() -> Field:
    small, huge = Reference(2**20), Reference(2**24)
    return {"ours": huge.ours(PROPORTIONAL), "ours at 2^20": small.ours(PROPORTIONAL)}


def _uniform() -> Field:
    step = Reference(2**20)
    return {"ours": step.ours(UNIFORM), "flashbax": step.flashbax(None), "floor": step.floor()}


def _rank() -> Field:
    step = Reference(2**20)
    return {
        "ours": step.ours(RANK, steps=510),  # a whole number of merges
        "our proportional": step.ours(PROPORTIONAL),
        **_flashbax(step.flashbax),
        "floor": step.floor(),
        "sorting": step.sorting(),
    }


def rank_step_times() -> list[float]:
    """Microseconds for each of 510 separately dispatched rank-based steps."""
    step = jax.jit(Reference(2**20).our_step, donate_argnums=0)
    buffer, new, times = full_buffer(2**20, RANK), jax.device_put(items(64)), []
    for key in list(jax.random.split(jax.random.key(0), 511)):
        start = time.perf_counter()
        buffer, _ = jax.block_until_ready(step(buffer, new, key))
        times.append((time.perf_counter() - start) * 1e6)
    return times[1:]


def _vmapped() -> Field:
    step = Reference(2**17, members=32, steps=20)
    return {"ours": step.ours(PROPORTIONAL), **_flashbax(step.flashbax)}


def _python() -> Field:
    step = Reference(2**20)
    theirs = _flashbax(step.flashbax_from_python)
    return {"ours": step.ours_from_python(), **theirs, **_cpprb(step.cpprb)}


def _dqn() -> Field:
    return {"ours": agent.dqn("proportional"), "uniform": agent.dqn("uniform")}


def _with_gymnax(field: Callable[[], Field]) -> Callable[[], Field]:
    return field if importlib.util.find_spec("gymnax") else dict


def _masked_add(buffer: jaxreplay.Buffer, new: Any, key: Array) -> Any:
    return buffer.add(new, mask=new["reward"] > 0), ()


def _pop(buffer: jaxreplay.Buffer, new: Any, key: Array) -> Any:
    buffer, oldest = buffer.add(new).pop(64)
    return buffer, errors(oldest.data)


def _distinct(buffer: jaxreplay.Buffer, new: Any, key: Array) -> Any:
    return buffer, errors(buffer.sample(key, 256).data)


def _no_clear(buffer: jaxreplay.Buffer, new: Any, key: Array) -> Any:
    return buffer.clear(where=new["reward"][0] > 100).add(new), ()


_SCALING = {
    "masked add": (_masked_add, PROPORTIONAL),
    "add and pop": (_pop, PROPORTIONAL),
    "sample without replacement": (_distinct, jaxreplay.Uniform(replace=False)),
    "clear(where=False) and add": (_no_clear, PROPORTIONAL),
}


def _scaling() -> Field:
    return {
        f"{name} at 2^{power}": scanned(step, full_buffer(2**power, sampler), items(16, 64))
        for name, (step, sampler) in _SCALING.items()
        for power in (14, 20)
    }


_BOTH = [Target("ours", "flashbax"), Target("ours", "cpprb")]
WORKLOADS = {
    **{
        name: Workload(
            shape.title,
            shape.field,
            [Target("ours", "flashbax"), Target("ours", "flashbax", 0.7, "compile_seconds")],
        )
        for name, shape in AGENTS.items()
    },
    "reference": Workload(
        "Proportional",
        _reference,
        [
            Target("ours", "flashbax", 6),
            Target("ours", "hand-ordered flashbax", None),
            Target("ours", "cpprb", 5),
            Target("ours", "floor", None),
            Target("ours", "flashbax", 0.6, "compile_seconds"),
        ],
    ),
    "uniform": Workload(
        "Uniform", _uniform, [Target("ours", "flashbax", 1.7), Target("ours", "floor", None)]
    ),
    "small": Workload(
        "Proportional, 2^14 slots",
        lambda: _proportional(Reference(2**14)),
        [Target("ours", "flashbax", 1.5), Target("ours", "cpprb", None)],
    ),
    "huge": Workload("Proportional, 2^24 slots", _huge, [Target("ours", "ours at 2^20", 1 / 2)]),
    "evictions": Workload(
        "Evictions",
        samplers.evictions,
        [
            Target("reservoir", "oldest", None),
            Target("lowest_priority", "oldest", 1 / 4),
            Target("lowest_priority", "2^14 lowest_priority", 1 / 2),
        ],
    ),
    "parts": Workload(
        "Recent, Custom and Blend",
        samplers.parts,
        [
            Target("recent", "uniform", 1 / 1.3),
            Target("custom", "proportional", 1 / 1.3),
            Target("blend", "its members"),
            *(Target(name, f"2^14 {name}", 1 / 3) for name in ("recent", "custom", "blend")),
        ],
    ),
    "rank": Workload(
        "Rank-based",
        _rank,
        [
            Target("ours", "our proportional", 1 / 5),
            Target("ours", "flashbax"),
            Target("ours", "floor", 1 / 10),
            Target("ours", "sorting", 200),
        ],
    ),
    "vmap": Workload(
        "Proportional, vmap over 32 buffers of 2^17", _vmapped, [Target("ours", "flashbax", 5)]
    ),
    "python": Workload("Three jitted calls from Python", _python, _BOTH),
    "loop": Workload(
        "ReplayMemory, proportional loop",
        loops.prioritized,
        [Target("train", "cpprb", 1.5), Target("sample", "cpprb", 1.5)],
    ),
    "loop_uniform": Workload(
        "ReplayMemory, uniform loop",
        loops.uniform,
        [
            Target(ours, *peer)
            for ours in ("train", "sample")
            for peer in (("cpprb", 1), ("a NumPy ring", 1 / 1.15))
        ],
    ),
    "loop_add": Workload(
        "ReplayMemory, one add",
        loops.adds,
        [Target(f"ours {name}", f"cpprb {name}") for name in ("uniform", "prioritized")],
    ),
    "loop_cartpole": Workload(
        "ReplayMemory, CartPole", loops.cartpole, [Target("ours", "a NumPy ring", 0.8)]
    ),
    "loop_atari": Workload(
        'ReplayMemory, Atari frames, store="host"', loops.atari, [Target("ours", "cpprb")]
    ),
    **{
        f"actors_{name}": Workload(
            f"Two actors, {name}",
            functools.partial(actors.feeding, obs),
            [Target(engine, "cpprb") for engine in ("threads", "ray")],
        )
        for name, obs in (("small", actors.SMALL), ("frames", actors.FRAME))
    },
    "envs": Workload(
        "ReplayMemory, 64 frames for one environment",
        actors.one_of_many,
        [Target("one of 64", "the only one", 1 / 2)],
    ),
    "publish": Workload(
        "A learner of 10 MB",
        actors.publishing,
        [Target(f"publishing {x}", f"silent {x}", 1 / 1.2) for x in ("threads", "ray")],
    ),
    "vault": Workload(
        "jaxreplay.flashbax, a state read from a Vault",
        layer.from_a_vault,
        [Target("ours", "flashbax")],
    ),
    **{
        f"layer-{name}": Workload(
            f"jaxreplay.flashbax, {case.title}",
            functools.partial(layer.field, case),
            [Target("ours", "flashbax", case.times)],
        )
        for name, case in layer.CASES.items()
    },
    "goals": Workload(
        "1,024 future goals",
        goals.field,
        [Target("ours", "numpy"), Target("ours from Python", "numpy")],
    ),
    "dqn": Workload("DQN example", _with_gymnax(_dqn), [Target("ours", "uniform", 0.85)]),
    "gate": Workload(
        "DQN on 16 seeds, learning every tenth step",
        _with_gymnax(gate.field),
        [Target("ours", "flashbax")],
    ),
    "sweep": Workload(
        "jaxreplay.flashbax, made inside a vmap over 2 seeds",
        cliffs.sweep,
        [Target("ours", "flashbax")],
    ),
    "one_row": Workload(
        "One row at a time",
        cliffs.one_row,
        [Target(f"{x} at 10^6", f"{x} at 10^3", 1 / 3) for x in ("items", "transitions")],
    ),
    "scaling": Workload(
        "Scaling",
        _scaling,
        [Target(f"{name} at 2^20", f"{name} at 2^14", 1 / 3) for name in _SCALING],
    ),
}
