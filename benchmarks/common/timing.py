"""Times contenders in turns, so that a noisy machine disturbs them alike."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

ROUNDS = 7
TURN_SECONDS = 0.1
Step = Callable[[Any, Any, jax.Array], tuple[Any, Any]]  # (state, inputs, key) -> (state, result)


@dataclasses.dataclass
class Contender:
    """`run` takes `steps` steps and waits for them."""

    run: Callable[[], object]
    steps: int
    compile_seconds: float | None = None
    state_bytes: int | None = None
    scratch_bytes: int | None = None


def nbytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def scanned(step: Step, state: Any, inputs: Any, steps: int = 200, compiles: int = 1) -> Contender:
    """`step` in one `lax.scan`, with the state donated. `inputs` has a leading axis to cycle over.

    The last result is carried out of the loop, so that nothing can be optimized away.
    """
    cycle, key = len(jax.tree.leaves(inputs)[0]), jax.random.key(0)
    first = jax.tree.map(lambda x: x[0], inputs)

    def loop(state: Any, inputs: Any, key: jax.Array, result: Any) -> Any:
        def body(carry: Any, xs: Any) -> tuple[Any, None]:
            i, key = xs
            return step(carry[0], jax.tree.map(lambda x: x[i], inputs), key), None

        key, own = jax.random.split(key)
        xs = np.arange(steps, dtype=np.int32) % cycle, jax.random.split(own, steps)
        state, result = lax.scan(body, (state, result), xs)[0]
        return state, key, result

    result = jax.tree.map(jax.numpy.zeros_like, jax.eval_shape(step, state, first, key)[1])
    inputs = jax.device_put(inputs)
    times = []
    for _ in range(compiles):
        jax.clear_caches()  # compile time includes tracing
        start = time.perf_counter()
        compiled = jax.jit(loop, donate_argnums=(0, 3)).lower(state, inputs, key, result).compile()
        times.append(time.perf_counter() - start)
    seconds, size = statistics.median(times), nbytes(state)

    def run() -> None:
        nonlocal state, key, result
        state, key, result = jax.block_until_ready(compiled(state, inputs, key, result))

    return Contender(run, steps, seconds, size, compiled.memory_analysis().temp_size_in_bytes)


def looped(step: Callable[[int], Any], steps: int = 50) -> Contender:
    """`step(i)` from a Python loop. It keeps its own state, and returns something to wait for."""

    def run() -> None:
        for i in range(steps):
            result = step(i)
        jax.block_until_ready(result)

    return Contender(run, steps)


def race(contenders: dict[str, Contender]) -> dict[str, dict[str, Any]]:
    """For each contender, the microseconds a step in every round, and its other figures."""
    repeats = {}
    for name, contender in contenders.items():
        contender.run()
        repeats[name] = math.ceil(TURN_SECONDS / _seconds(contender, 1))
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            seconds = _seconds(contender, repeats[name])
            rounds[name].append(seconds / repeats[name] / contender.steps * 1e6)
    return {
        name: {
            "microseconds": statistics.median(rounds[name]),
            "rounds": [round(x, 2) for x in rounds[name]],
            "compile_seconds": contender.compile_seconds,
            "state_bytes": contender.state_bytes,
            "scratch_bytes": contender.scratch_bytes,
        }
        for name, contender in contenders.items()
    }


def _seconds(contender: Contender, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        contender.run()
    return time.perf_counter() - start
