"""Turns a state of flashbax's own into ours. It is read by its fields' names, not its type."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.functions import add
from jaxreplay._src.flashbax.plans import Plan
from jaxreplay._src.flashbax.records import Bundle
from jaxreplay._src.flashbax.rings import get_tree_shape_prefix, step_of
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree

_add = jax.jit(add, donate_argnums=0)


def from_state(state: Any, buffer: Bundle) -> Any:
    """A state for `buffer`, with the data, cursors and priorities of one of flashbax's.

    As in flashbax, the result has the sizes of `state`, whatever sizes `buffer` was made with.
    Call it outside `jit`.

    Args:
        state: From flashbax's `add` or a Vault's `read`, or a dict of the same fields. It may be a
            stack, as `vmap` and `pmap` return. A state of this module gives its data alone.
        buffer: The bundle that will use the result. It sets the windows and the exponent.

    Example:
        >>> import jaxreplay.flashbax as fbx
        >>> buffer = fbx.make_flat_buffer(100, 1, 1)
        >>> read = {"experience": np.array([[3, 4]]), "current_index": 0, "is_full": True}
        >>> buffer.sample(fbx.from_state(read, buffer), jax.random.key(0)).experience.second.item()
        4
    """
    plan = getattr(buffer, "_plan", None)
    if plan is None:
        raise TypeError(
            f"buffer, after the state, must come from a constructor of jaxreplay.flashbax, got a "
            f"{type(buffer).__module__}.{type(buffer).__name__}."
        )
    cursors = ["read_index", "write_index"] if plan.yields == "queue" else ["current_index"]
    fields = {name: _get(state, name) for name in ("experience", "is_full", *cursors)}
    if missing := [name for name, value in fields.items() if value is None]:
        raise TypeError(
            f"state has no {', '.join(missing)}: got a {type(state).__name__}. A queue takes a "
            f"queue's state, and a buffer a buffer's."
        )
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(fields)):
        raise TypeError(
            "from_state needs a state with real contents. Call it outside jit and vmap."
        )
    fields["running_index"] = _get(state, "running_index")
    tree = _get(state, "sum_tree_state") if plan.prioritised else None
    if tree is not None:
        fields["tree"] = _get(tree, "nodes"), _get(tree, "max_recorded_priority")
    return _converted(fields, plan, _get(tree, "capacity"))


def _get(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else getattr(record, name, None)


def _converted(fields: Mapping[str, Any], plan: Plan, tree_slots: int | None) -> Any:
    if np.ndim(fields["is_full"]):
        members = range(len(fields["is_full"]))
        each = (jax.tree.map(lambda x, i=i: x[i], fields) for i in members)
        states = [_converted(member, plan, tree_slots) for member in each]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *states)

    data = fields["experience"]
    envs, time = get_tree_shape_prefix(data, 2)
    start, held = _extent(fields, time)
    plan = plan.resized(envs, time)
    if plan.window is not None and (length := plan.window[0]) > time:
        raise ValueError(
            f"state has {time} steps for each environment, too few for windows of {length}."
        )
    state = plan.init(step_of(data))
    # As if the earlier steps had come and gone, so that these keep their positions.
    buffer = engine.with_cursors(state.buffer, start * plan.time // time, 0)
    chunks = engine.Chunks(held, envs * Spec.of(step_of(data)).nbytes, "Converting")
    for first in chunks:
        at = (start + np.arange(first, min(first + chunks.size, held))) % time
        buffer = _add(buffer, _steps(data, at))
    if "tree" in fields:
        buffer = _with_priorities(buffer, plan, start, tree_slots, *fields["tree"])
    return state.replace(buffer=buffer)


def _extent(fields: Mapping[str, Any], time: int) -> tuple[int, int]:
    """How many steps came before the oldest one held, and how many are held."""
    head, full = int(fields.get("write_index", fields.get("current_index"))), fields["is_full"]
    if not 0 <= head < time:
        raise ValueError(
            f"state's index is {head}, outside its time axis of {time}. A state that is filled to "
            f"the end has index 0 and is_full=True."
        )
    tail = head if full else int(fields.get("read_index", 0))
    laps = max(int(fields["running_index"] or 0) // time - 1, 0)
    return laps * time + tail, time if full else (head - tail) % time


def _steps(data: PyTree, at: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: jnp.swapaxes(x[:, at], 0, 1), data)


def _with_priorities(
    buffer: Buffer, plan: Any, start: int, tree_slots: int | None, nodes: Any, largest: Any
) -> Buffer:
    """Copy the leaves of flashbax's sum tree, which hold priorities after the exponent."""
    period = plan.window[1] if plan.window else 1
    env, at = np.divmod(np.arange(0, plan.envs * plan.time, period), plan.time)
    if tree_slots not in (None, at.size):
        raise ValueError(
            f"state has priorities for {tree_slots:,} examples, but with period {period} there are "
            f"{at.size:,}. Make the buffer with the period that the state was filled under."
        )
    lane = buffer.capacity // plan.envs
    index = buffer.index_of((env * lane + (start + (at - start) % plan.time) % lane) // period)
    leaves, alpha = np.asarray(nodes)[len(nodes) // 2 :][: at.size], float(plan.sampler.alpha)
    # The largest is set first, so that later examples get it as their default.
    for masses in np.full(at.size, largest), leaves:
        priorities = np.abs(masses, dtype=np.float64) ** (1 / alpha if alpha else 1)
        buffer = buffer.update_priorities(index, priorities)
    return buffer
