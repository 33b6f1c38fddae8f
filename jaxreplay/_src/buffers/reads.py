"""Remembers what was read from a core while tracing, so that its next write can wait for it.

`sample` returns no buffer, so a later `add` has no argument that could tell XLA to finish the read
first, and XLA would copy the table. The record is an attribute of the Python object and no part of
the pytree. So it is lost in a `jax.tree.map`, and it keeps a read alive that nothing else uses.
"""

from typing import Any, NamedTuple

import jax

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.records import Batch, Index
from jaxreplay._src.xla.compat import trace_of, varying_axes
from jaxreplay._src.xla.ordering import after


class Read(NamedTuple):
    result: Any
    axis: int  # the one that shards split
    before_updates: bool = True  # False once an update of priorities has waited for it


def _record(core: Core) -> list[Read]:
    return vars(core).setdefault("_reads", [])


def note(core: Core, read: Read) -> None:
    source = jax.tree.leaves(core)[0]
    trace = trace_of(source)
    if trace is None or any(trace_of(x) is not trace for x in jax.tree.leaves(read.result)):
        return  # an inner trace's values must not outlive it
    # Inside shard_map, waiting for a value that varies more would change the core's type.
    if varying_axes(read.result) <= varying_axes(source):
        _record(core).append(read)


def before_write(core: Core) -> list[Read]:
    return _record(core)


def before_update(core: Core, index: Index) -> list[Read]:
    """The reads that an update of priorities must wait for.

    It leaves the table alone, so it need not wait for any data. Nor for the batch that `index`
    came from, since `sealed` has already made the index wait for that batch's reads.
    """
    return [
        x._replace(result=x.result.replace(data=None)) if isinstance(x.result, Batch) else x
        for x in _record(core)
        if x.before_updates and getattr(x.result, "index", None) is not index
    ]


def carry_over(old: Core, updated: Core) -> None:
    """After an update of priorities, the next write to the table must still wait for the reads.

    It must also wait for the update's own reads of the layout. The count of rejections depends on
    those, so it stands in for them.
    """
    if updated is not old:
        _record(updated).extend(x._replace(before_updates=False) for x in _record(old))
        note(updated, Read(updated.rejected, 0, before_updates=False))


def sealed(batch: Batch) -> Batch:
    """`batch`, with an index that depends on its probabilities and weights.

    An update takes the index, so it then waits for those reads of the priorities. The new
    priorities come from the data alone, and would not make it wait.
    """
    slot = after(batch.index.slot, (batch.probability, batch.weight))
    return batch.replace(index=batch.index.replace(slot=slot))
