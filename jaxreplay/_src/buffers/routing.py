"""Takes an operation on a core to the cores of a buffer, whatever the operation is."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.buffers import reads
from jaxreplay._src.buffers.copies import count_copy
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.shuffling import shuffled
from jaxreplay._src.buffers.weights import Normalize, reference_bias, weigh
from jaxreplay._src.config import BufferConfig
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.xla.compat import trace_of, vary, varying_axes, without_explicit_axes
from jaxreplay._src.xla.selects import select

Op = Callable[..., Any]  # a hashable function of a core and pytrees of arrays


@dataclasses.dataclass(frozen=True)
class WithStatic:
    """An operation with its last arguments fixed. Equal ones share their compiled code."""

    op: Op
    static: tuple[Hashable, ...]

    def __call__(self, *args: Any) -> Any:
        return self.op(*args, *self.static)


class Change(struct.PyTreeNode):
    """A write whose arguments have been checked: `op(core, index, *args)`, or without an index."""

    op: Op = struct.field(pytree_node=False)
    args: tuple[PyTree, ...] = ()
    index: Index | None = None
    axis: int | None = struct.field(pytree_node=False, default=None)  # that shards split
    pool: int | None = struct.field(pytree_node=False, default=None)  # None: every pool
    # If `args[0]` is data for the table, how many batch axes it has.
    data_axes: int | None = struct.field(pytree_node=False, default=None)
    # Whether `op` calls a user's function. It is then traced anew, since what that has captured may
    # have changed.
    retraces: bool = struct.field(pytree_node=False, default=False)


class Router(struct.PyTreeNode):
    """Holds a buffer's cores. The defaults serve a single one; pools and shards override them.

    An operation's first argument after the core is `index`, if one is given. Each core sees the
    rows of other cores' examples as invalid. `axis` is the batch axis that shards split, in the
    arguments that have it and in the result. If it is None, every shard gets all rows.
    """

    cores: tuple[Core, ...]

    REFUSALS: ClassVar[Mapping[str, str]] = {}  # by operation

    def apply(self, change: Change, drawn: Index | None = None) -> Self:
        """Make a change. For new priorities, `drawn` is the very index that the user passed."""
        if change.index is not None:
            change = change.replace(axis=self.split_axis(change.index))
        if drawn is not None:  # New priorities leave the table alone.
            new = self._write(change, functools.partial(reads.before_update, index=drawn))
            for old, updated in zip(self.cores, new.cores, strict=True):
                reads.carry_over(old, updated)
            return new
        new = self._write(change, reads.before_write)
        if change.index is not None and trace_of(new.cores[0].added):
            # Finding the index's rows reads the layout, so a later write must wait for that.
            Router.read_at(new, Core.rows, change.index)
        return new

    def read(self, op: Op, *args: PyTree, pool: int | None = None) -> Any:
        """`op(core, *args)` of one `pool`, or of every core, joined along the first axis."""
        return self._noted(self.survey(op, *args, pool=pool), 0)

    def survey(self, op: Op, *args: PyTree, axis: int = 0, pool: int | None = None) -> Any:
        """`read`, for a pass over all slots. The next write does not wait for it.

        Waiting would keep the whole pass in the program, even if little of its result is used.
        """
        return self._read(op, None, args, axis, pool)

    def read_at(self, op: Op, index: Index, *rows: PyTree) -> Any:
        """`op(core, index, *rows)`, where `rows` are scalars or start with the index's axes."""
        axis = self.split_axis(index)
        result = self._read(op, index, rows, axis, None)
        slots = self.shards * sum(core.layout.num_slots for core in self.cores)
        is_survey = np.size(index.slot) >= slots
        return result if is_survey else self._noted(result, axis or 0)

    def sample(
        self, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
    ) -> Batch:
        return self._noted(_sample(self, key, n, options, beta, normalize), 0)

    def epoch(self, key: Array, batch_size: int) -> Index:
        return _epoch(self, key, batch_size)

    def _noted(self, result: Any, axis: int) -> Any:
        for core in self.cores:
            reads.note(core, reads.Read(result, axis))
        return result

    def _write(self, change: Change, earlier: Callable[[Core], list[reads.Read]]) -> Self:
        cores = list(self.cores)
        for i, core in enumerate(cores):
            if change.pool in (None, i):
                for read in earlier(core):
                    waits = self._changes(Core.after, i, core, None, (read.result,), read.axis)
                    core = core.replace(**waits)
                op, index, args, axis = change.op, change.index, change.args, change.axis
                compiled = _compiled_changes() if change.retraces else _changes
                changes = compiled(self.replace(cores=()), op, i, core, index, args, axis)
                if changes:
                    cores[i] = core.replace(**changes)
                    count_copy(core, cores[i], changes)
        return self.replace(cores=tuple(cores))

    def _changes(
        self, op: Op, i: int, core: Core, index: Index | None, args: Any, axis: int | None
    ) -> dict[str, Any]:
        """The fields that `op` changes. Returning the others would make an eager call copy them."""

        def change(core: Core, index: Index | None, *args: PyTree) -> dict[str, Any]:
            new = op(core, *self._own(i, core, index), *args)
            assert _array_types(new) == _array_types(core), "an operation changed an array's type"
            names = [
                x.name for x in dataclasses.fields(core) if x.metadata.get("pytree_node", True)
            ]
            changed = [x for x in names if getattr(new, x) is not getattr(core, x)]
            # With the table, copy every field, so that donating the result cannot delete any of
            # the old buffer's arrays.
            return {x: getattr(new, x) for x in (names if "table" in changed else changed)}

        return self.run(change, core, index, *args, axis=axis, joined=False)

    @functools.partial(jax.jit, static_argnums=(1, 4, 5))
    def _read(
        self, op: Op, index: Index | None, args: Any, axis: int | None, pool: int | None
    ) -> Any:
        def read(i: int, core: Core, index: Index | None, *args: PyTree) -> Any:
            return self.to_whole(i, core, op(core, *self._own(i, core, index), *args))

        joined = axis is not None
        result, *others = (
            self.run(functools.partial(read, i), core, index, *args, axis=axis, joined=joined)
            for i, core in enumerate(self.cores)
            if pool in (None, i)
        )
        if index is None and others:
            return jax.tree.map(lambda *xs: jnp.concatenate(xs, axis), result, *others)
        for i, other in enumerate(others, 1):
            result = select(jnp.asarray(index.pool) == i, other, result)  # type: ignore[union-attr]
        return result

    def _own(self, i: int, core: Core, index: Index | None) -> tuple[Index, ...]:
        return () if index is None else (self.to_core(i, core, index),)

    def to_whole(self, i: int, core: Core, result: Any) -> Any:
        """A core's result, with any index and probability as the whole buffer reports them."""
        if isinstance(result, Index):
            return self.from_core(i, core, result)
        if isinstance(result, Batch):
            index = self.from_core(i, core, result.index)
            probability = result.probability * self.share(i)
            return reads.sealed(result.replace(index=index, probability=probability))
        return result

    # What pools and shards override

    @property
    def shards(self) -> int:
        return 1

    @property
    def names(self) -> tuple[str, ...]:
        """The pools' names, of which a buffer that is no mixture has none."""
        return ()

    @property
    def config(self) -> BufferConfig:
        return BufferConfig(tuple(core.config for core in self.cores), self.names)

    def split_axis(self, index: Index) -> int | None:
        """An axis along which each shard's part of `index` has only its own examples, if known."""
        return 0

    @property
    def stacked_axes(self) -> tuple[int, ...]:
        """The leading axes that a vmap has given the leaves."""
        return self.cores[0].added.shape

    def run(self, function: Op, core: Core, *args: PyTree, axis: int | None, joined: bool) -> Any:
        """`function(core, *args)`. Shards' results are `joined` along `axis`, or else stacked."""
        return _on_one_device(function, core, *args)

    def run_all(self, function: Op, *args: PyTree) -> Any:
        """`function(self, *args)`, for work that spans the cores."""
        return _on_one_device(function, self, *args)

    def to_core(self, i: int, core: Core, index: Index) -> Index:
        """The buffer's `index` as the core's own, with other cores' rows invalid."""
        return index

    def from_core(self, i: int, core: Core, index: Index) -> Index:
        return index

    def share(self, i: int) -> Array | float:
        """The part of a batch that one core fills."""
        return 1.0

    def draw(
        self, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
    ) -> Batch:
        (core,) = self.cores
        drawn = core.draw(key, n)
        reference = reference_bias(drawn, normalize, lambda: core.least_bias(n))
        return reads.sealed(weigh(core.batch(drawn, options), drawn.bias, beta, reference))

    def shuffle(self, key: Array, batch_size: int) -> Index:
        return shuffled(self.survey(Core.everything), key, batch_size)


def _on_one_device(function: Op, state: PyTree, *args: PyTree) -> Any:
    """Inside a user's `shard_map`, the state varies along every mesh axis that an argument does.

    Otherwise the branches and loops of an operation could return differing types.
    """
    return without_explicit_axes(function, vary(state, varying_axes((state, args))), *args)


def _array_types(core: Core) -> list[Any]:
    # A table on the host lists its writes, so its structure changes.
    return [(x.shape, x.dtype) for x in jax.tree.leaves(core.replace(table=None))]


def _compiled_changes() -> Callable[..., dict[str, Any]]:
    """`Router._changes` under a `jit` of its own, which shares no trace with another."""
    return jax.jit(functools.partial(Router._changes), static_argnums=(1, 2, 6))


_changes = _compiled_changes()  # so that eager calls compile once


@functools.partial(jax.jit, static_argnums=(2, 5))
def _sample(
    router: Router, key: Array, n: int, options: ReadOptions, beta: Array, normalize: Normalize
) -> Batch:
    return router.run_all(
        lambda router, key, options, beta: router.draw(key, n, options, beta, normalize),
        key,
        options,
        beta,
    )


@functools.partial(jax.jit, static_argnums=2)
def _epoch(router: Router, key: Array, batch_size: int) -> Index:
    return router.run_all(lambda router, key: router.shuffle(key, batch_size), key)
