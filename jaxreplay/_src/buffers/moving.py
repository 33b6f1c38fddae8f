"""The operations that read a core's rows, and append such rows to another core.

`add` would work out episode ends from flags. Rows that move already know theirs, and their
priorities. Arrays have the axes `[time, lane]`, and a core of items is one lane. `envs` says which
lanes of each shard those are, or is None for all. A priority of NaN stands for none.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.records import PyTree
from jaxreplay._src.storage.lanes import Lanes, NewRows
from jaxreplay._src.structures.ring import Kept
from jaxreplay._src.xla.dtypes import key_bits
from jaxreplay._src.xla.indexing import iota, only, take
from jaxreplay._src.xla.sums import saturating_add


def read(core: Core, rows: Array) -> list[Array]:
    return list(map(key_bits, jax.tree.leaves(core.table.read(rows))))


def read_steps(
    core: Core, rows: Array, leaves: tuple[int, ...]
) -> tuple[list[Array], dict[str, Array]]:
    assert isinstance(core.layout, Lanes)
    found, episodes, marks = read(core, rows), core.layout.episodes, {}
    if episodes.marks is not None:
        marks["kind"] = episodes.marks.kind(rows).astype(jnp.uint8)
    if episodes.depth is not None:
        marks["depth"] = take(episodes.depth, rows)
    return [found[i] for i in leaves], marks


def append(
    core: Core,
    data: PyTree,
    is_real: Array,
    kind: Array,
    ends: Array,
    priority: Array | None,
    states: PyTree,
    added: Array,
    envs: Array | None,
) -> Core:
    """Store the rows that are real, and count int32[1, 1] more as `added`.

    Only items take `states`, which are `Custom`'s. Steps get theirs from `assign`.
    """
    core, offered = core.admit(
        priority, is_real if priority is None else is_real & _given(priority)
    )
    core = core.replace(added=saturating_add(core.added, added.reshape(())))
    if isinstance(lanes := core.layout, Lanes):
        rows = NewRows(data, Kept.of(is_real, is_real.shape), ends, kind)
        placed = (
            lanes.append(rows) if envs is None else lanes.within(envs, lambda x: x.append(rows))
        )
        return core.adopt(placed, offered)
    states = _flat(states)
    placed = core.layout.place(data, is_real.shape, is_real, core.first_priorities(offered, states))
    core = core.adopt(placed, offered)
    return core if states is None else _assigned(core, placed.rows, jnp.zeros(()), states)


def assign(core: Core, age: Array, priority: Array, states: PyTree, envs: Array | None) -> Core:
    """Give the examples that start at `age` these priorities or states."""
    env = jnp.broadcast_to((iota(age.shape[1]) if envs is None else envs)[None], age.shape)
    slots = core.index_at(jnp.where(_given(priority), age, -1), env).slot.ravel()
    return _assigned(core, only(slots >= 0, slots), jnp.nan_to_num(priority).ravel(), _flat(states))


def amend(core: Core, arrays: dict[str, Array]) -> Core:
    """Replace some arrays of the logical state. Each has a first axis of one shard."""
    state = core.export() | {name: x[0] for name, x in arrays.items()}
    return core.restore(state).replace(table=core.table)


def _given(priority: Array) -> Array:
    return ~jnp.isnan(priority)


def _assigned(core: Core, slots: Array, priorities: Array, states: PyTree) -> Core:
    return core.replace(selector=core.selector.assign(slots, priorities, states))


def _flat(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)
