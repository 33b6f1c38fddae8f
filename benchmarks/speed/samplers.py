"""The reference step under `Recent`, `Custom` and `Blend`, and under the other evictions."""

import jax
import jax.numpy as jnp

import jaxreplay
from benchmarks.common.peers import ALPHA, EPSILON
from benchmarks.common.timing import Contender, scanned
from benchmarks.speed.reference import PROPORTIONAL, UNIFORM, Reference, errors, fill, items

RECENT = jaxreplay.Recent(2**20)  # All take part, so that it misses the cache as often as Uniform.
CUSTOM = jaxreplay.Custom(
    init=lambda priority: priority,
    update=lambda state, priority, count: priority,
    mass=lambda priority, params: (jnp.abs(priority) + EPSILON) ** ALPHA,
)
BLEND = jaxreplay.Blend([(0.5, PROPORTIONAL), (0.25, UNIFORM), (0.25, RECENT)])


def parts() -> dict[str, Contender]:
    large, small = Reference(2**20), Reference(2**14)
    field = {"uniform": large.ours(UNIFORM), "proportional": large.ours(PROPORTIONAL)}
    for name, sampler in ("recent", RECENT), ("custom", CUSTOM), ("blend", BLEND):
        field |= {name: large.ours(sampler), f"2^14 {name}": small.ours(sampler)}
    members = [field[name] for name in ("proportional", "uniform", "recent")]
    return field | {"its members": Contender(lambda: [x.run() for x in members], large.steps)}


def evictions() -> dict[str, Contender]:
    def contender(evict: str, capacity: int = 2**20) -> Contender:
        key = jax.random.key(0) if evict == "reservoir" else None
        empty = jaxreplay.item_buffer(items(), capacity, sampler=PROPORTIONAL, evict=evict, key=key)
        full = fill(lambda buffer, x: buffer.add(x, priority=errors(x)), empty, capacity)
        step = Reference(capacity)
        return scanned(step.our_step, full, items(16, step.add))

    field = {evict: contender(evict) for evict in ("oldest", "reservoir", "lowest_priority")}
    return field | {"2^14 lowest_priority": contender("lowest_priority", 2**14)}
