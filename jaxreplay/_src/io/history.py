"""What a core holds, as bookkeeping on the host. The data stays where it is."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.io.members import Members
from jaxreplay._src.sampling.base import NOT_GIVEN
from jaxreplay._src.storage.lanes import Lanes
from jaxreplay._src.xla.arrays import NOWHERE, iota, take


@dataclasses.dataclass
class Held:
    """One entry for each stored row: lane by lane, oldest first. A shard's items are one lane."""

    shard: np.ndarray
    row: np.ndarray  # in that shard's table
    lane: np.ndarray  # counted through all shards
    age: np.ndarray  # how many newer rows its lane has
    priority: np.ndarray  # of the drawable example that starts there, or NOT_GIVEN
    pending: np.ndarray  # the priority that it was added with, or NOT_GIVEN
    kind: np.ndarray  # 0 unless it is a transition's
    depth: np.ndarray  # 0 if it begins an episode, or if depths are not kept
    ends: np.ndarray  # it is the last of its episode; at first, whether its flags say so

    def __getitem__(self, which: Any) -> Self:
        return type(self)(**{name: x[which] for name, x in vars(self).items()})

    def __len__(self) -> int:
        return len(self.row)


@dataclasses.dataclass
class History:
    """Of one vmapped member."""

    held: Held
    state: dict[str, np.ndarray]  # the exported cursors and counts, by lane or by shard


def histories(members: Members, core: Core, flags: tuple[int, ...]) -> list[History]:
    """Each vmapped member's. `flags` are the positions of leaves that mark an episode's end."""
    rows, state = jax.tree.map(members.by_shard, jax.device_get(_survey(members, flags, core)))
    found = []
    for member, history in enumerate(rows["row"]):  # [shard, env, time]
        shard, env, nth = where = np.nonzero(history != NOWHERE)
        own = {name: x[member].reshape(-1, *x.shape[3:]) for name, x in state.items()}
        lane = shard * history.shape[1] + env
        by_row = {name: x[member][where] for name, x in rows.items()}
        found.append(
            History(Held(shard, lane=lane, age=own["held"][lane] - 1 - nth, **by_row), own)
        )
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _survey(members: Members, flags: tuple[int, ...], core: Core) -> Any:
    def survey(core: Core) -> Any:
        exported, layout = core.export(), core.layout
        state = exported["storage"] | exported["sampler"]
        rows = layout.history().reshape(layout.ring.length, -1).T
        stride = layout.view.reach.stride if isinstance(layout, Lanes) else 1

        def by_row(name: str, default: Any) -> jax.Array:
            return take(state[name], rows) if name in state else jnp.full(rows.shape, default)

        priority = jnp.full(rows.shape, NOT_GIVEN, jnp.float32)
        if "priority" in exported["sampler"]:
            is_open = layout.is_open(iota(layout.num_slots))
            by_slot = jnp.where(is_open, exported["sampler"]["priority"], NOT_GIVEN)
            priority = jnp.where(rows % stride == 0, take(by_slot, rows // stride), priority)
        leaves, ends = jax.tree.leaves(core.table.read(rows)), jnp.zeros(rows.shape, bool)
        for i in flags:
            ends |= leaves[i].astype(bool)

        counts = {"tail": layout.ring.tail, "written": layout.ring.written}
        names = "held", "elapsed", "resetting", "added", "seen"
        counts |= {name: state[name] for name in names if name in state}
        counts = {name: x.ravel() for name, x in counts.items()}
        return {
            "row": rows,
            "priority": priority,
            "pending": by_row("pending", np.float32(NOT_GIVEN)),
            "kind": by_row("kind", np.uint8(0)),
            "depth": by_row("depth", np.uint8(0)),
            "ends": ends,
        }, counts | ({"offers": state["offers"][None]} if "offers" in state else {})

    return members.each(survey, core)
