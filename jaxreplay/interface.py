"""The operations that every buffer has. They check their arguments, and leave the rest to it."""

import functools
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay import arguments
from jaxreplay.casts import cast
from jaxreplay.ordering import note_read, reads_of
from jaxreplay.records import Batch, Index, PyTree
from jaxreplay.weights import Normalize, least_in, weigh

# Compiles a function of one single buffer's parts into a function of a stack of them.
Lift = Callable[[Callable[..., Any]], Callable[..., Any]]


class Buffer(struct.PyTreeNode):
    """An immutable replay buffer: a pytree whose methods return new buffers.

    Make one with `item_buffer`, `transition_buffer`, `sequence_buffer`, `mixture` or `sharded`.
    Its fields and leaves are private.
    """

    @property
    def size(self) -> Array:
        """How many examples can be drawn now."""
        raise NotImplementedError

    @property
    def capacity(self) -> int:
        """How many items or steps fit."""
        raise NotImplementedError

    @property
    def rejected_priorities(self) -> Array:
        """How many NaN or infinite priorities were ignored. `clear` does not reset it."""
        raise NotImplementedError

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
        return self._ready()._add(items, priority, mask)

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
        self._check_single()
        if gamma is not None and not self._takes_gamma:
            raise TypeError("gamma is for a transition_buffer; this buffer computes no returns.")
        batch = self._sample(
            arguments.random_key(key),
            _batch_size(batch_size),
            arguments.real(beta, "beta"),
            arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
            None if gamma is None else arguments.real(gamma, "gamma", high=1),
        )
        return self._noted(batch)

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
        # This write leaves the data alone, and `index` already follows its own batch's reads.
        reads = reads_of(self)
        others = [
            read.replace(data=None) if isinstance(read, Batch) else read
            for read in reads
            if getattr(read, "index", None) is not index
        ]
        updated = (self._after(others) if others else self)._update(index, priorities)
        for read in reads if updated is not self else ():
            note_read(updated, read)
        return updated

    def get(self, index: Index) -> Batch:
        """The examples that `index` names, with weight 1; invalid where they have left."""
        self._check_index(index)
        return self._noted(self._get(index))

    def priorities(self, index: Index) -> Array:
        """Magnitudes before epsilon and alpha: 0 where the example has left, 1 under `Uniform`."""
        self._check_index(index)
        return self._noted(self._priorities(index))

    def top(self, k: int) -> Batch:
        """The `k` examples of highest priority, in order, with weight 1; invalid beyond `size`."""
        self._check_single()
        return self.get(self._top(arguments.integer(k, "k")))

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
        self._check_single()
        key, batch_size = arguments.random_key(key), _batch_size(batch_size)
        return self._noted(self._epoch(key, batch_size))

    def with_alpha(self, alpha: Any) -> Self:
        """The same contents under another exponent. `Proportional` takes a pass over its slots."""
        return self._ready()._with_alpha(arguments.real(alpha, "alpha"))

    def clear(self, *, where: Any = True) -> Self:
        """Empty the buffer, and reset the default priority, if `where`, which may be traced."""
        return self._ready()._clear(arguments.per_row(where, "where", (), bool))

    def peek(self, n: int) -> Batch:
        """An item buffer's `n` oldest, in order, with weight 1; invalid beyond `size`."""
        self._check_single()
        return self.get(self._oldest(arguments.integer(n, "n")))

    def pop(self, n: int) -> tuple[Self, Batch]:
        """The buffer without its `n` oldest items, and those items as `peek` gives them."""
        batch = self.peek(n)
        return self._ready()._drop(batch.index), batch

    def end_episodes(self, *, where: Any = True, final_obs: PyTree = None) -> Self:
        """Truncate the open episodes, when you reset environments by hand or resume a run.

        Args:
            where: A scalar, or a flag for each environment.
            final_obs: For transitions, the `[env]` observations that followed the last steps
                added. Without them, each such step is only bootstrapped from, not drawn.
        """
        return self._ready()._end_episodes(where, final_obs)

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
        return self._ready()._update_steps(index, steps)

    def _ready(self) -> Self:
        """The buffer to write to: the same, but ordered after whatever was read from it."""
        self._check_single()
        reads = reads_of(self)
        return self._after(reads) if reads else self

    def _noted(self, result: Any) -> Any:
        note_read(self, result)
        return result

    def _check_single(self) -> None:
        if self._stacked_axes:
            raise ValueError(
                f"this is a stack of buffers with leading axes {self._stacked_axes}. Call its "
                f"operations under jax.vmap, as in jax.vmap(jaxreplay.add)(buffers, items)."
            )

    def _check_index(self, index: Index) -> None:
        self._check_single()
        if not isinstance(index, Index):
            raise TypeError(
                f"index must be a batch's `index`, got {type(index).__name__}. Pass batch.index "
                f"itself, as the first argument after the buffer. To pick rows, use "
                f"jax.tree.map(lambda x: x[rows], batch.index)."
            )
        if (index.pool is not None) != self._has_pools:
            came = "a single buffer" if self._has_pools else "a mixture"
            raise ValueError(f"index comes from {came}. Give it to the buffer that drew it.")

    @functools.partial(jax.jit, static_argnums=(2, 4))
    def _sample(
        self, key: Array, batch_size: int, beta: Array, normalize: Normalize, gamma: Array | None
    ) -> Batch:
        drawn = self._draw(key, batch_size, gamma)
        return weigh(drawn, beta, self._reference(drawn, normalize))

    def _reference(self, drawn: Batch, normalize: Normalize) -> Array:
        """The ratio that gets weight 1."""
        if normalize is None:
            return jnp.ones((), jnp.float32)
        if normalize == "batch":
            return least_in(drawn)
        return jnp.minimum(least_in(drawn), self._least_ratio(drawn.valid.size))

    # What each kind of buffer provides. Arguments are checked unless typed Any or PyTree.

    @property
    def _stacked_axes(self) -> tuple[int, ...]:
        """The leading axes that a vmap has given the leaves."""
        raise NotImplementedError

    @property
    def _takes_gamma(self) -> bool:
        raise NotImplementedError

    @property
    def _has_pools(self) -> bool:
        return False

    def _after(self, reads: PyTree) -> Self:
        raise NotImplementedError

    def _add(self, items: PyTree, priority: Any, mask: Any) -> Self:
        raise NotImplementedError

    def _draw(self, key: Array, batch_size: int, gamma: Array | None) -> Batch:
        """A batch whose `weight` still holds the ratios, `size * probability`."""
        raise NotImplementedError

    def _least_ratio(self, batch_size: int) -> Array:
        """The least ratio that `_draw` can give; infinite if the buffer is empty."""
        raise NotImplementedError

    def _update(self, index: Index, priorities: Any) -> Self:
        raise NotImplementedError

    def _get(self, index: Index) -> Batch:
        raise NotImplementedError

    def _priorities(self, index: Index) -> Array:
        raise NotImplementedError

    def _top(self, k: int) -> Index:
        raise NotImplementedError

    def _epoch(self, key: Array, batch_size: int) -> Index:
        raise NotImplementedError

    def _with_alpha(self, alpha: Array) -> Self:
        raise NotImplementedError

    def _clear(self, where: Array) -> Self:
        raise NotImplementedError

    def _oldest(self, n: int) -> Index:
        raise NotImplementedError

    def _drop(self, oldest: Index) -> Self:
        raise NotImplementedError

    def _end_episodes(self, where: Any, final_obs: PyTree) -> Self:
        raise NotImplementedError

    def _update_steps(self, index: Index, steps: PyTree) -> Self:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """What a checkpoint must agree on, as a flat dict of JSON values."""
        raise NotImplementedError

    def _placement(self) -> jax.sharding.Sharding | None:
        """Where loaded arrays go, if that is known."""
        raise NotImplementedError

    def _export(self, lift: Lift) -> dict[str, Any]:
        """The logical content, as nested dicts of arrays. Stored data is shared, not copied."""
        raise NotImplementedError

    def _restore(self, state: dict[str, Any], lift: Lift) -> Self:
        """A buffer with these settings and the exported `state`. Reads no array of `self`."""
        raise NotImplementedError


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
