"""The operations that every buffer has. Each checks its arguments, and calls the router."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.describe import describe
from jaxreplay._src.buffers.routing import Counted, Router
from jaxreplay._src.buffers.weights import Normalize
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import cast
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.storage.layout import Ask
from jaxreplay._src.xla.arrays import take


class Buffer(struct.PyTreeNode):
    """An immutable replay buffer: a pytree whose methods return new buffers.

    Make one with `item_buffer`, `transition_buffer`, `sequence_buffer`, `mixture` or `sharded`.
    Its fields and leaves are private.
    """

    _router: Router

    @property
    def size(self) -> Array:
        """How many examples can be drawn now."""
        return self._total(lambda core: core.size)

    @property
    def capacity(self) -> int:
        """How many items or steps fit."""
        return sum(core.signature.capacity for core in self._router.cores) * self._router.shards

    @property
    def rejected_priorities(self) -> Array:
        """How many NaN or infinite priorities were ignored. `clear` does not reset it."""
        return self._total(lambda core: core.selector.rejected)

    def add(self, items: PyTree, *, priority: Any = None, mask: Any = None) -> Self:
        """Store items or steps, evicting the oldest.

        Args:
            items: Shaped like the example, after the batch axes. Items have none, `[n]` or
                `[time, env]`, and are read row by row. Steps have `[env]` or `[time, env]`.
            priority: A scalar or one for each row; the sign is ignored. Without it, or where it
                is NaN or infinite, an example gets the sampler's default.
            mask: A scalar or one for each row. Where false, the item is not stored, or the
                environment did not step.
        """
        return self._add(items, priority, mask, 0)

    def sample(
        self,
        key: Array,
        batch_size: int,
        *,
        beta: Any = 1.0,
        normalize: Normalize = "batch",
        gamma: Any = None,
    ) -> Batch:
        """Draw a batch. Prioritized batches are stratified, and any slice of one is unbiased.

        Args:
            key: A PRNG key, of either style.
            batch_size: A Python int, up to 2**20.
            beta: The weights are `(size * probability) ** -beta`. May be traced.
            normalize: Divide the weights by the largest in the `"batch"`, by the largest possible
                in the `"buffer"`, or by nothing (None).
            gamma: For transitions, replaces the buffer's gamma in this call. May be traced.
        """
        self._require("sample" if gamma is None else "gamma")
        return self._router.sample(
            arguments.random_key(key),
            _batch_size(batch_size),
            Ask(None if gamma is None else arguments.real(gamma, "gamma", high=1)),
            arguments.real(beta, "beta"),
            arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
        )

    def update_priorities(self, index: Index, priorities: Any) -> Self:
        """Set the priorities of the examples that `index` names. Does nothing under `Uniform`.

        Examples that have left the buffer, and invalid rows, are ignored. If an example is named
        twice, the larger magnitude wins. A NaN or infinite priority leaves the old one in place,
        counts in `rejected_priorities`, and fails under `checkify`.

        Args:
            index: From a `Batch`, sliced or reshaped at will.
            priorities: Signed errors, in the shape of `index.slot`.
        """
        self._check_index(index)
        priorities = cast(priorities, np.dtype(np.float32), "priorities", may_overflow=True)
        if priorities.shape != np.shape(index.slot):
            raise ValueError(
                f"priorities: expected shape {np.shape(index.slot)}, one for each row of index, "
                f"got {priorities.shape}. Nothing is broadcast: squeeze or reduce any other axes, "
                f"and pass the errors before averaging over the batch."
            )
        return self._with(
            self._router.update_at(Core.update_priorities, index, priorities, drawn=index)
        )

    def get(self, index: Index) -> Batch:
        """The examples that `index` names, with weight 1; invalid where they have left."""
        self._check_index(index)
        return self._router.read_at(Core.get, index)

    def priorities(self, index: Index) -> Array:
        """Magnitudes before epsilon and alpha: 0 where the example has left, 1 under `Uniform`."""
        self._check_index(index)
        return self._router.read_at(Core.priorities, index)

    def age(self, index: Index) -> Array:
        """How many items, or rows of its environment, were stored after each example's first.

        It is -1 where the example has left.
        """
        self._check_index(index)
        return self._router.read_at(Core.age, index)

    def index_of(self, slots: Any, *, pool: str | None = None) -> Index:
        """The index of whatever `slots` hold now; invalid where nothing can be drawn.

        A mixture requires `pool`. In a sharded buffer, each slot must stand in its shard's part of
        the last axis.
        """
        self._require("index_of")
        position, slots = self._router.position(pool), cast(slots, np.dtype(np.int32), "slots")
        slots = jnp.asarray(slots)
        pools = None if pool is None else jnp.full_like(slots, position)
        index = Index(slots, jnp.zeros_like(slots, jnp.uint32), pools)
        self._check_index(index)
        return self._router.read_at(Core.index_of, index)

    def top(self, k: int) -> Batch:
        """The `k` examples of highest priority, in order, with weight 1; invalid beyond `size`."""
        self._require("top")
        index = self._router.read(Counted(Core.top, k := arguments.integer(k, "k")))
        if index.slot.size > k:  # the best of each pool
            best = lax.top_k(jnp.where(index.slot >= 0, self.priorities(index), -1), k)[1]
            index = jax.tree.map(lambda x: take(x, best), index)
        return self.get(index)

    def epoch(self, key: Array, batch_size: int) -> Index:
        """Every example once, in random order, cut into minibatches for `get`.

        Returns:
            An index of shape `[minibatches, batch_size]` with room for a full buffer. The rows
            beyond `size` come last, and are invalid.

        Example:
            >>> buffer = jaxreplay.item_buffer(0, 4).add(jnp.array([1, 2, 3]))
            >>> minibatches = buffer.epoch(jax.random.key(0), 2)
            >>> step = lambda total, index: (total + buffer.get(index).data.sum(), None)
            >>> int(jax.lax.scan(step, 0, minibatches)[0])
            6
        """
        self._require("epoch")
        return self._router.epoch(arguments.random_key(key), _batch_size(batch_size))

    def with_alpha(self, alpha: Any) -> Self:
        """The same contents under another exponent. `Proportional` takes a pass over its slots."""
        self._require("with_alpha")
        return self._with(self._router.write(Core.with_alpha, arguments.real(alpha, "alpha")))

    def clear(self, *, where: Any = True) -> Self:
        """Empty the buffer, and reset the default priority, if `where`, which may be traced."""
        return self._clear(where, None)

    def peek(self, n: int) -> Batch:
        """An item buffer's `n` oldest, in order, with weight 1; invalid beyond `size`."""
        self._require("peek")
        return self.get(self._router.read(Counted(Core.oldest, arguments.integer(n, "n"))))

    def pop(self, n: int) -> tuple[Self, Batch]:
        """The buffer without its `n` oldest items, and those items as `peek` gives them."""
        batch = self.peek(n)
        return self._with(self._router.write_at(Core.drop_oldest, batch.index)), batch

    def end_episodes(self, *, where: Any = True, final_obs: PyTree = None) -> Self:
        """Truncate the open episodes, when you reset environments by hand or resume a run.

        Args:
            where: A scalar, or a flag for each environment.
            final_obs: For transitions, the `[env]` observations that followed the last steps
                added. Without them, each such step is only bootstrapped from, not drawn.
        """
        (signature,) = self._require("end_episodes")
        ending = signature.ending(where, final_obs, self._router.shards)
        return self._with(self._router.write(Core.end_episodes, *ending, axis=0))

    def update_steps(self, index: Index, steps: PyTree) -> Self:
        """Overwrite sampled steps of a sequence buffer, such as refreshed recurrent states.

        Windows that have left the buffer are ignored. Where windows overlap, the last row wins.
        Episode ends stay as they were added.

        Args:
            index: From a `Batch`.
            steps: `[batch, length, ...]` values for some of the example's leaves, at the same
                paths. Leave the others out, or set them to None.
        """
        self._check_index(index)
        for signature in self._require("update_steps"):
            values = signature.values(steps, np.shape(index.slot), "steps")
        return self._with(self._router.write_at(Core.update_data, index, values))

    def __repr__(self) -> str:
        return describe(self._router)

    def _with(self, router: Router) -> Self:
        return self.replace(_router=router)

    def _total(self, read: Callable[[Core], Any]) -> Array:
        """A count, summed over pools and shards, in an array that outlives a donated buffer."""
        axes = len(self._router.stacked_axes)
        counts = (jnp.zeros_like(core.size) + read(core) for core in self._router.cores)
        return functools.reduce(jnp.add, (x.sum(range(axes, x.ndim), jnp.int32) for x in counts))

    def _add(self, items: PyTree, priority: Any, mask: Any, pool: int) -> Self:
        items, shape = self._require("add")[pool].items(items, self._router.shards)
        if priority is not None:
            priority = arguments.per_row(priority, "priority", shape, np.float32)
        if mask is not None:
            mask = arguments.per_row(mask, "mask", shape, bool)
        self._router.check_split(shape, "what you add")
        return self._with(
            self._router.write(Core.add, items, priority, mask, axis=len(shape) - 1, pool=pool)
        )

    def _clear(self, where: Any, pool: int | None) -> Self:
        self._require("clear")
        where = arguments.per_row(where, "where", (), bool)
        return self._with(self._router.write(Core.clear, where, pool=pool))

    def _require(self, operation: str) -> list[Any]:
        """The cores' signatures, or an error if this buffer cannot do the `operation`."""
        if axes := self._router.stacked_axes:
            raise ValueError(
                f"this is a stack of buffers with leading axes {axes}. Call its "
                f"operations under jax.vmap, as in jax.vmap(jaxreplay.add)(buffers, items)."
            )
        if operation in self._router.REFUSALS:
            raise TypeError(self._router.REFUSALS[operation])
        for core in self._router.cores:
            core.signature.require(operation)
        return [core.signature for core in self._router.cores]

    def _check_index(self, index: Index) -> None:
        self._require("get")
        if not isinstance(index, Index):
            raise TypeError(
                f"index must be a batch's `index`, got {type(index).__name__}. Pass batch.index "
                f"itself, as the first argument after the buffer. To pick rows, use "
                f"jax.tree.map(lambda x: x[rows], batch.index)."
            )
        if (index.pool is not None) != bool(self._router.names):
            came = "a single buffer" if self._router.names else "a mixture"
            raise ValueError(f"index comes from {came}. Give it to the buffer that drew it.")
        self._router.check_split(np.shape(index.slot), "index")


B = TypeVar("B", bound=Buffer)


def _batch_size(value: Any) -> int:
    return arguments.integer(value, "batch_size", high=arguments.MAX_BATCH_SIZE)


def _check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"the first argument must be a buffer, got {type(buffer).__name__}.")


def add(
    buffer: B, items: PyTree, *, priority: Any = None, mask: Any = None, pool: str | None = None
) -> B:
    """`buffer.add`, for `jax.jit(jaxreplay.add, donate_argnums=0)` and `jax.vmap`."""
    _check_buffer(buffer)
    to_pool: dict[str, Any] = {} if pool is None else {"pool": pool}
    return buffer.add(items, priority=priority, mask=mask, **to_pool)


def sample(
    buffer: Buffer,
    key: Array,
    batch_size: int,
    *,
    beta: Any = 1.0,
    normalize: Normalize = "batch",
    gamma: Any = None,
) -> Batch:
    """`buffer.sample`, for `jax.jit(jaxreplay.sample, static_argnames="batch_size")`."""
    _check_buffer(buffer)
    return buffer.sample(key, batch_size, beta=beta, normalize=normalize, gamma=gamma)


def update_priorities(buffer: B, index: Index, priorities: Any) -> B:
    """`buffer.update_priorities`, for `jax.jit(..., donate_argnums=0)` and `jax.vmap`."""
    _check_buffer(buffer)
    return buffer.update_priorities(index, priorities)
