"""A prioritized step on four shards: python -m benchmarks.speed.shards

It is no workload of `benchmarks.speed`, since CPU devices must be simulated before JAX starts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay
from benchmarks.common.timing import Contender, looped, race

SHARDS, ENVS, CAPACITY, BATCH, STEPS = 4, 64, 2**18, 256, 100


def field() -> dict[str, Contender]:
    mesh = jax.make_mesh((SHARDS,), ("data",), (AxisType.Auto,), devices=jax.devices()[:SHARDS])
    example = jaxreplay.Step(np.zeros(16, np.float32), 0, 0.0, False, False)
    steps = jax.tree.map(lambda x: jnp.stack([x] * ENVS), example)
    steps = jax.device_put(steps, NamedSharding(mesh, PartitionSpec("data")))
    keys = jax.random.split(jax.random.key(0), STEPS)
    options = {"num_envs": ENVS, "autoreset": "next_step", "sampler": jaxreplay.Proportional()}

    def draw(buffer: Any, steps: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
        buffer = buffer.add(steps)
        batch = buffer.sample(key, BATCH)
        return buffer, batch.index, batch.data.next_obs.sum(1) + batch.weight

    def contender(run: Any) -> Contender:
        buffer = jaxreplay.sharded(
            jaxreplay.transition_buffer, example, CAPACITY, mesh=mesh, **options
        )

        def call(_: int) -> Any:
            nonlocal buffer
            buffer = run(buffer)
            return buffer

        return Contender(looped(call, 1).run, STEPS)

    def scanned(move: Any) -> Contender:
        def step(steps: Any, buffer: Any, key: jax.Array) -> tuple[Any, None]:
            buffer, *update = draw(buffer, steps, key)
            return buffer.update_priorities(*jax.tree.map(move, update)), None

        @functools.partial(jax.jit, donate_argnums=0)
        def run(buffer: Any, steps: Any) -> Any:
            return jax.lax.scan(functools.partial(step, steps), buffer, keys)[0]

        return contender(lambda buffer: run(buffer, steps))

    first, second = (jax.jit(f, donate_argnums=0) for f in (draw, jaxreplay.update_priorities))
    each_key = list(keys)

    def in_two_calls(buffer: Any) -> Any:
        for key in each_key:
            buffer = jax.block_until_ready(second(*first(buffer, steps, key)))
        return buffer

    return {
        "as drawn": scanned(lambda x: x),
        "in minibatches": scanned(lambda x: x.reshape(4, -1)),
        "as drawn, in two jitted calls": contender(in_two_calls),
    }


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", SHARDS)
    for name, result in race(field()).items():
        spread = f"{min(result['rounds']):,.0f} - {max(result['rounds']):,.0f}"
        print(f"{name:32}{result['microseconds']:>8,.0f} us a step ({spread})")
