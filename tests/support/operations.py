"""Traceable uses of the operations that read along examples and write them back."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jr
from tests.support.kinds import Sequences, Transitions


def reward_fn(achieved, desired):
    """Depends on both, so that it shows which observation and which goal it was given."""
    return (achieved % 4).astype(np.float32) - (achieved != desired).astype(np.float32) / 2


def terminal_fn(achieved, desired):
    return achieved == desired


def study(kind, buffer, key, batch_size=4, move=None):
    """Draws a batch, reads all that `kind` can tell of it, and writes some of it back.

    `move` first rearranges the rows of each of the batch's arrays.
    """
    storage, pool = kind.storage, {} if len(kind.pools) == 1 else {"pool": kind.pools[0]}
    returns = {}
    if isinstance(storage, Transitions):
        returns = {"n_step": jax.random.randint(key, (), 1, storage.n_step + 1)}
    batch = buffer.sample(key, batch_size, **returns)
    batch = batch if move is None else jax.tree.map(move, batch)
    index, odd = batch.index, kind.ids(batch.data) % 2 == 1
    seen = {"batch": batch, "age": buffer.age(index), "index": buffer.index_of(index.slot, **pool)}

    if isinstance(storage, Transitions):
        seen["left"] = buffer.steps_left(index)
        seen["ahead"] = buffer.ahead(index, seen["left"] // 2)
        seen["around"] = buffer.around(index, 2, before=1)
        if storage.goals and move is None:
            seen["hindsight"] = jr.hindsight(buffer, batch, key, reward_fn, terminal_fn=terminal_fn)
        values = {"action": batch.data.action // 2}
    else:
        values = {x: jnp.ones_like(batch.data[x]) for x in ("x", "score") if x in batch.data}
    if isinstance(storage, Sequences):
        seen["starts"] = buffer.episode_starts(index)
        seen["next"] = buffer.shift(index, 2)
    if "Sharded" not in repr(buffer) and getattr(storage, "evict", "oldest") == "oldest":
        seen["newest"] = buffer.get(buffer.index_at(jnp.arange(4), **pool))
    buffer = buffer.update_data(
        index, values, mask=odd, combine="sum" if isinstance(storage, Sequences) else "last"
    )
    return buffer.update_priorities(index, kind.ids(batch.data) % 5, mask=~odd), seen
