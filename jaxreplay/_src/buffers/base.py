"""The operations that every buffer has. Each checks its arguments, and calls the router."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreplay._src.buffers import checks, refusals
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.describe import describe_router
from jaxreplay._src.buffers.routing import Change, Router, WithStatic
from jaxreplay._src.buffers.serialization import fingerprint, register
from jaxreplay._src.buffers.settings import settings_of
from jaxreplay._src.buffers.stats import priority_stats
from jaxreplay._src.buffers.weights import Normalize
from jaxreplay._src.config import Config
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import cast, owned
from jaxreplay._src.inputs.spec import label
from jaxreplay._src.records import Batch, Index, PyTree, no_attribute
from jaxreplay._src.storage.layout import ReadOptions
from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.dtypes import is_key
from jaxreplay._src.xla.indexing import take
from jaxreplay._src.xla.sums import saturating_sum

_INT = np.dtype(np.int32)
_OUR_NAMES = {
    "can_sample": "`buffer.size >= n`, or import jaxreplay.flashbax",
    "can_add": "`buffer.size + n <= buffer.capacity`",
    "set_priorities": "update_priorities(batch.index, errors)",
    "experience": "contents()",
    "replace": "add, update_data, with_alpha or clear, since a buffer's fields are private",
    "is_full": (
        "`buffer.size == buffer.capacity` for items. Steps never reach that, since the newest "
        "cannot be drawn yet, so for them wait on `buffer.size >= n`"
    ),
}


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Buffer:
    """An immutable replay buffer: a pytree whose methods return new buffers.

    Make one with `item_buffer`, `transition_buffer`, `sequence_buffer`, `mixture` or `sharded`.
    Its fields and leaves are private.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 4, sampler=jaxreplay.Proportional())
        >>> buffer = buffer.add(jnp.array([7, 8, 9]), priority=jnp.array([1.0, 3.0, jnp.nan]))
        >>> int(buffer.size), int(buffer.added), buffer.capacity, int(buffer.rejected_priorities)
        (3, 3, 4, 1)
        >>> index = buffer.index_of(jnp.array([0, 1]))
        >>> buffer.get(index).data.tolist(), buffer.age(index).tolist()
        ([7, 8], [2, 1])
        >>> buffer = buffer.update_priorities(index, jnp.array([-5.0, 2.0])).with_alpha(1.0)
        >>> buffer.priorities(index).tolist(), float(buffer.stats()["max_priority"])
        ([5.0, 2.0], 5.0)
        >>> buffer.top(1).data.tolist(), buffer.pop(2)[1].data.tolist(), int(buffer.clear().size)
        ([7], [7, 8], 0)
    """

    _router: Router
    _fingerprint: str

    def __init__(self, router: Router, known_fingerprint: str | None = None) -> None:
        vars(self).update(_router=router, _fingerprint=known_fingerprint or fingerprint(router))

    def __init_subclass__(cls) -> None:
        register(cls)

    @property
    def size(self) -> Array:
        """How many examples can be drawn now."""
        return self._total(lambda core: core.size)

    @property
    def added(self) -> Array:
        """How many items or steps were passed to `add`, masked or not, up to 2**31 - 1.

        It depends on no data, so under `vmap` a `lax.cond` on `added >= n` stays a real branch.
        `clear` does not reset it.
        """
        return self._total(lambda core: core.added)

    @property
    def capacity(self) -> int:
        """How many items or steps fit."""
        return sum(core.config.capacity for core in self._router.cores) * self._router.shards

    @property
    def settings(self) -> Mapping[str, Any]:
        """The buffer's `kind`, and its constructor's arguments by their names. It is read-only.

        The kind is `"items"`, `"transitions"`, `"sequences"` or `"mixture"`. A mixture's `pools`
        have settings of their own, and a sharded buffer also has `shards` and `axis`. Gamma, alpha,
        counts, shares and params are those of now, or None while they are traced or abstract.

        Example:
            >>> buffer = jaxreplay.item_buffer(0, 4, sampler=jaxreplay.RankBased()).with_alpha(0.9)
            >>> buffer.settings["kind"], buffer.settings["capacity"], buffer.settings["sampler"]
            ('items', 4, RankBased(alpha=0.9, segments=None))
        """
        return settings_of(self._router)

    @property
    def rejected_priorities(self) -> Array:
        """How many NaN or infinite priorities were ignored. `clear` does not reset it."""
        return self._total(lambda core: core.rejected)

    @property
    def gamma(self) -> Array:
        """A transition buffer's discount factor. Reading it is an error if pools differ in it.

        Example:
            >>> step = jaxreplay.Step(0, 0, 0.0, False, False)
            >>> buffer = jaxreplay.transition_buffer(
            ...     step, 8, num_envs=1, autoreset="next_step", n_step=3, gamma=0.5)
            >>> float(buffer.gamma), buffer.n_step, buffer.keep_final_obs
            (0.5, 3, False)
        """
        self._require("gamma", stacked=True)
        axes = len(self._router.stacked_axes)
        views = (core.layout.view for core in self._router.cores)
        gamma, *others = (x.gamma.max(tuple(range(axes, x.gamma.ndim))) for x in views)
        for other in others:
            if isinstance(same := (other == gamma).all(), jax.core.Tracer):
                expect(same, _pools_differ("gamma"))
            elif not same:
                raise ValueError(_pools_differ("gamma"))
            gamma = jnp.where(same, gamma, jnp.nan)
        return jnp.copy(gamma)

    @property
    def n_step(self) -> int:
        """How many rewards a transition buffer sums. Reading it is an error if pools differ."""
        return self._setting("n_step")

    @property
    def keep_final_obs(self) -> bool:
        """Whether a transition buffer keeps the observation after a termination."""
        return self._setting("keep_final_obs")

    def add(
        self,
        items: PyTree,
        *,
        priority: Any = None,
        mask: Any = None,
        pool: str | None = None,
        envs: Any = None,
    ) -> Self:
        """Store items or steps. A full buffer evicts, by default its oldest.

        Args:
            items: Shaped like the constructor's template, after the batch axes. Items have none,
                `[n]` or `[time, env]`, and are read row by row. Steps have `[env]` or
                `[time, env]`.
            priority: A scalar or one for each row. Only `Custom` heeds the sign. Without it, or
                where it is NaN or infinite, an example gets the sampler's default.
            mask: A scalar or one for each row. Where false, the item is not stored, or the
                environment did not step.
            pool: Required by a mixture.
            envs: For steps of some environments only: their distinct numbers, which may be traced.
                The `env` axis then has that length, and the cost does not grow with `num_envs`.
                Wrong numbers that are traced are dropped, and fail under `checkify`.
        """
        return self._apply(self._check_add(items, priority, mask, pool, envs)[0])

    def sample(
        self,
        key: Array,
        batch_size: int,
        *,
        beta: ArrayLike = 1.0,
        normalize: Normalize = "batch",
        gamma: ArrayLike | None = None,
        n_step: ArrayLike | None = None,
    ) -> Batch:
        """Draw a batch. Prioritized batches are stratified, and any slice of one is unbiased.

        In a sharded buffer, a contiguous slice comes from one shard. To split such a batch into k
        unbiased parts, take the strides `x[i::k]`, where k divides each shard's rows.

        Args:
            key: A PRNG key, of either style.
            batch_size: A Python int, up to 2**20.
            beta: From 0 to 1, how far the weights correct for priorities and unequal shards. Under
                `Proportional` they are `(size * probability) ** -beta`. May be traced.
            normalize: Divide the weights by the largest in the `"batch"`, by the largest possible
                in the `"buffer"`, or by nothing (None).
            gamma: For transitions, replaces the buffer's gamma in this call. May be traced.
            n_step: Likewise, from 1 to the buffer's own.
        """
        self._require("sample" if gamma is None else "gamma")
        steps = None
        if n_step is not None:
            most = min(config.n_step for config in self._require("n_step"))
            steps = arguments.step_count(n_step, "n_step", most)
        return self._router.sample(
            arguments.random_key(key),
            _batch_size(batch_size),
            ReadOptions(None if gamma is None else arguments.real(gamma, "gamma", high=1), steps),
            arguments.real(beta, "beta"),
            arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
        )

    def update_priorities(self, index: Index, priorities: Any, *, mask: Any = None) -> Self:
        """Set the priorities of the examples that `index` names. Does nothing under `Uniform`.

        Examples that have left the buffer, and invalid rows, are ignored. If an example is named
        twice, the larger magnitude wins. A NaN or infinite priority leaves the old one in place,
        counts in `rejected_priorities`, and fails under `checkify`.

        Args:
            index: From a `Batch`, sliced or reshaped at will.
            priorities: Signed errors, in the shape of `index.slot`.
            mask: A scalar or one for each row. Rows where it is false are left alone.
        """
        checked = self._index(index)
        priorities = cast(priorities, np.dtype(np.float32), "priorities", may_overflow=True)
        if priorities.shape != np.shape(index.slot):
            raise ValueError(
                f"priorities: expected shape {np.shape(index.slot)}, one for each row of index, "
                f"got {priorities.shape}. Nothing is broadcast: squeeze or reduce any other axes, "
                f"and pass the errors before averaging over the batch."
            )
        if mask is not None:
            mask = arguments.per_row(mask, "mask", priorities.shape, bool)
        return self._apply(Change(Core.update_priorities, (priorities, mask), checked), index)

    def get(self, index: Index) -> Batch:
        """The examples that `index` names, with weight 1; invalid where they have left."""
        return self._router.read_at(Core.get, self._index(index))

    def priorities(self, index: Index) -> Array:
        """The examples' priorities before epsilon and alpha, and 0 where they have left.

        Under `Custom` they are the masses, and under a sampler that keeps none they are 1.
        """
        return self._router.read_at(Core.priorities, self._index(index))

    def age(self, index: Index) -> Array:
        """How many items, or rows of its environment, were stored after each example's first.

        It is -1 where the example has left. Under another eviction than the oldest's, it counts
        the later items whether or not they were kept.
        """
        return self._router.read_at(Core.age, self._index(index))

    def index_of(self, slots: Any, *, pool: str | None = None) -> Index:
        """The index of whatever `slots` hold now; invalid where nothing can be drawn.

        A mixture requires `pool`.
        """
        self._require("index_of")
        position, slots = self._router.config.position(pool), cast(slots, _INT, "slots")
        slots = jnp.asarray(slots)
        pools = None if pool is None else jnp.full_like(slots, position)
        index = Index(slots, jnp.zeros_like(slots, jnp.uint32), pools)
        return self._router.read_at(Core.index_of, self._index(index))

    def index_at(self, age: Any, *, env: Any = 0, pool: str | None = None) -> Index:
        """The inverse of `age`: the example that starts at that age in that environment.

        `age` and `env` broadcast together, and may be traced. The index is invalid where no
        drawable example starts there. A mixture requires `pool`.

        Example:
            >>> buffer = jaxreplay.item_buffer(0, 4).add(jnp.array([7, 8, 9]))
            >>> buffer.get(buffer.index_at(jnp.arange(2))).data.tolist()
            [9, 8]
        """
        position = self._router.config.position(pool)
        self._require("index_at", pool=position)
        age, env = cast(age, _INT, "age"), cast(env, _INT, "env")
        try:
            age, env = jnp.broadcast_arrays(age, env)
        except ValueError:
            raise ValueError(
                f"age has shape {age.shape} and env {env.shape}, which do not broadcast together. "
                f"For every age in every environment, pass age[:, None]."
            ) from None
        return self._router.read(Core.index_at, age, env, pool=position)

    def shift(self, index: Index, offset: Any) -> Index:
        """For windows, the one that starts `offset` steps later in the same environment.

        It may belong to another episode. It is invalid where no drawable window starts there.

        Args:
            index: From a `Batch`.
            offset: A scalar, or integers with the index's shape and any further axes. A negative
                one goes back.

        Example:
            >>> buffer = jaxreplay.sequence_buffer(0, 8, num_envs=1, length=2)
            >>> buffer = buffer.add(jnp.arange(4)[:, None])
            >>> buffer.get(buffer.shift(buffer.index_at(3), jnp.array([1, 2]))).data.tolist()
            [[1, 2], [2, 3]]
        """
        index = self._index(index, "shift")
        return self._router.read_at(Core.shift, index, _offset(offset, index))

    def around(self, index: Index, length: int, *, before: int = 0) -> Batch:
        """For transitions, the one-step `Transition`s around each example.

        The data has a further axis of `before + length` steps, with the example's own at position
        `before`. `in_episode` is true where a step belongs to the same episode and is held whole.
        Elsewhere the data is zeros. If `length <= n_step`, later steps are missing only where the
        episode ended. The other fields are as `get` gives them.

        Example:
            >>> steps = jaxreplay.Step(*[jnp.arange(4)] * 3, jnp.arange(4) == 2, None)
            >>> buffer = jaxreplay.transition_buffer(
            ...     jax.tree.map(lambda x: x[0], steps), 8, num_envs=1, autoreset="same_step")
            >>> buffer = buffer.add(jax.tree.map(lambda x: x[:, None], steps))
            >>> chunk = buffer.around(buffer.index_of(1), 3)
            >>> chunk.data.action.tolist(), chunk.in_episode.tolist()
            ([1, 2, 0], [True, True, False])
        """
        index, most = self._index(index, "around"), arguments.MAX_BATCH_SIZE
        length = arguments.integer(length, "length", high=most)
        before = arguments.integer(before, "before", 0, most)
        return self._router.read_at(WithStatic(Core.around, (before, length)), index)

    def sampler_state(self, index: Index) -> PyTree:
        """Under `Custom`, alone or in a `Blend`: the examples' states, and zeros where stale."""
        index, specs = self._index(index), {x.states for x in self._router.config.pools}
        if None in specs or len(specs) > 1:
            raise TypeError(
                "sampler_state needs a Custom sampler, and in a mixture one with the same state in "
                "every pool. For other samplers use priorities, and for one pool mixture.pools."
            )
        return self._router.read_at(Core.sampler_state, index)

    def steps_left(self, index: Index) -> Array:
        """For transitions, how many later observations of the same episode are stored.

        The one after a termination counts only with `keep_final_obs`. It is 0 where the example
        has left.
        """
        return self._router.read_at(Core.steps_left, self._index(index, "steps_left"))

    def ahead(self, index: Index, offset: Any) -> Batch:
        """For transitions, the `Step` that came `offset` steps later in the same episode.

        Rows are valid from offset 0 to `steps_left`. The observation is stacked as in a
        `Transition`, and where only it exists, the rest is zeros. The batch's index and
        probability are those of the later step's own transition, if that can be drawn.

        Args:
            index: From a `Batch`.
            offset: A scalar, or integers with the index's shape and any further axes.

        Example:
            >>> steps = jaxreplay.Step(jnp.arange(5), *jnp.zeros((4, 5), bool))
            >>> buffer = jaxreplay.transition_buffer(
            ...     jax.tree.map(lambda x: x[0], steps), 8, num_envs=1, autoreset="next_step")
            >>> buffer = buffer.add(jax.tree.map(lambda x: x[:, None], steps))
            >>> index = buffer.index_of(jnp.array([0, 3]))
            >>> buffer.steps_left(index).tolist(), buffer.ahead(index, 1).data.obs.tolist()
            ([4, 1], [1, 4])
        """
        index = self._index(index, "ahead")
        return self._router.read_at(Core.ahead, index, _offset(offset, index))

    def episode_starts(self, index: Index) -> Array:
        """For windows, `[batch, length]` flags that are true at each first step of an episode.

        A recurrent learner resets its state there. They also show the cuts of `end_episodes`.

        Example:
            >>> buffer = jaxreplay.sequence_buffer(
            ...     {"done": False}, 8, num_envs=1, length=2, episode_end="done")
            >>> step = {"done": jnp.array([False])}
            >>> buffer = buffer.add(step).end_episodes().add(step)
            >>> buffer.episode_starts(buffer.top(1).index).tolist()
            [[True, True]]
        """
        return self._router.read_at(Core.episode_starts, self._index(index, "episode_starts"))

    def contents(self) -> tuple[PyTree, Array]:
        """Everything held, oldest first, as the arguments of an `add`: the items and the mask.

        The axes are `[capacity]` for items, and `[time, env]` for steps. The mask is for `add`, so
        under `"next_step"` it includes dummy steps. To look at steps, use `jaxreplay.episodes`.
        To fill another buffer, use `jaxreplay.transfer`, since an `add` of these would lose the
        priorities, the ends that `end_episodes` made, and which steps lack their earlier frames.
        Sharded items come shard by shard.

        Example:
            >>> items, mask = jaxreplay.item_buffer(0, 3).add(jnp.array([7, 8])).contents()
            >>> items.tolist(), mask.tolist()
            ([7, 8, 0], [True, True, False])
        """
        (config,) = self._require("contents")
        return self._router.survey(Core.contents, axis=0 if config.storage == "items" else 1)

    def stats(self) -> dict[str, Array]:
        """Scalars to log. It takes a pass over the buffer.

        They are `size`, `added`, `rejected_priorities`, `mean_priority`, `max_priority`,
        `default_priority`, which a new example would get, `effective_size`, which is 1 over the sum
        of the squared probabilities, and `drawn_age`, the mean `age` of a drawn example.
        """
        self._require("stats")
        counts = {name: getattr(self, name) for name in ("size", "added", "rejected_priorities")}
        return counts | priority_stats(self._router)

    def top(self, k: int) -> Batch:
        """The `k` examples of highest priority, in order, with weight 1; invalid beyond `size`.

        Among equal priorities, `RankBased` puts the newest first, and the others the lowest slot.
        Without priorities, the newest of the last environment come first.
        """
        self._require("top")
        index = self._router.read(WithStatic(Core.top, (k := self._count(k, "k"),)))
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
        if any(config.sampler.uses("Custom") for config in self._require("with_alpha")):
            raise TypeError("a Custom sampler has no alpha. Use with_sampler(params=...).")
        return self._apply(Change(Core.with_options, ({"alpha": arguments.real(alpha, "alpha")},)))

    def with_sampler(self, *, count: Any = None, shares: Any = None, params: PyTree = None) -> Self:
        """The same contents under other options of the sampler, which may be traced.

        Only what is named changes: in a `Blend` too, and in every pool that has it.

        Args:
            count: For `Recent`.
            shares: For `Blend`, a list with one for each member.
            params: For `Custom`, shaped as before. It takes a pass over the slots.

        Example:
            >>> buffer = jaxreplay.item_buffer(0, 4, sampler=jaxreplay.Recent(4)).add(jnp.arange(4))
            >>> buffer.with_sampler(count=2).peek(4).probability.tolist()
            [0.0, 0.0, 0.5, 0.5]
        """
        self._require("with_sampler")
        options, checkers = {}, [core.selector.options for core in self._router.cores]
        named = (
            ("count", count, "Recent"),
            ("shares", shares, "Blend"),
            ("params", params, "Custom"),
        )
        for name, value, sampler in (x for x in named if x[1] is not None):
            if not (checked := [own[name](value) for own in checkers if name in own]):
                raise TypeError(
                    f"this buffer's sampler has no {name}. That is for a {sampler} that was made "
                    f"with {name}."
                )
            options[name] = checked[0]
        return self._apply(Change(Core.with_options, (options,)))

    def clear(self, *, where: Any = True, pool: str | None = None) -> Self:
        """Empty the buffer, and reset the default priority, if `where`, which may be traced.

        In a mixture, that is the named `pool`, or all of them.
        """
        self._require("clear")
        where = arguments.per_row(where, "where", (), bool)
        position = None if pool is None else self._router.config.position(pool)
        return self._apply(Change(Core.clear, (where,), pool=position))

    def peek(self, n: int) -> Batch:
        """An item buffer's `n` oldest, in order, with weight 1; invalid beyond `size`."""
        self._require("peek")
        return self.get(self._router.read(WithStatic(Core.oldest, (self._count(n, "n"),))))

    def pop(self, n: int) -> tuple[Self, Batch]:
        """The buffer without its `n` oldest items, and those items as `peek` gives them."""
        batch = self.peek(n)
        return self._apply(Change(Core.drop_oldest, index=batch.index)), batch

    def end_episodes(
        self, *, where: Any = True, final_obs: PyTree = None, pool: str | None = None
    ) -> Self:
        """Truncate the open episodes, when you reset environments by hand or resume a run.

        Args:
            where: A scalar, or a flag for each environment.
            final_obs: For transitions, the `[env]` observations that followed the last steps
                added. Without them, each such step is only bootstrapped from, not drawn.
            pool: In a mixture, the pool. Without it, all pools that have episodes.
        """
        position = None if pool is None else self._router.config.position(pool)
        pools = enumerate(self._router.cores)
        chosen = [i for i, x in pools if position in (None, i) and x.config.tracks_episodes]
        for i in chosen or [position or 0]:  # If none has episodes, that is an error.
            (config,) = self._require("end_episodes", pool=i)
            where, final_obs = checks.ending(config, where, final_obs)
        args = final_obs, where
        return self._apply(Change(Core.end_episodes, args, axis=0, pool=position, data_axes=1))

    def update_data(
        self,
        index: Index,
        values: PyTree,
        *,
        mask: Any = None,
        combine: Literal["last", "sum"] = "last",
    ) -> Self:
        """Overwrite some leaves of stored examples, such as rewards or recurrent states.

        Examples that have left the buffer are ignored. Episode ends stay as they were added.

        Args:
            index: From a `Batch`.
            values: Some of the template's leaves, at the same paths, after the index's axes and,
                for windows, `length`. For transitions, a dict with some of `action`, `reward` and
                `extras`, of the first step alone: the reward is not the n-step sum.
            mask: For each row, or each step of a window. Where false, nothing is written.
            combine: `"last"` replaces what is stored, and where rows overlap the last one wins.
                `"sum"` adds to what is stored, in its dtype, and every row counts.

        Example:
            >>> buffer = jaxreplay.item_buffer({"x": 0, "y": 0}, 4).add({"x": 1, "y": 2})
            >>> buffer = buffer.update_data(buffer.peek(1).index, {"y": jnp.array([9])})
            >>> buffer.peek(1).data["y"].tolist()
            [9]
        """
        sums = arguments.choice(combine, "combine", ("last", "sum")) == "sum"
        index = self._index(index)
        for config in self._require("update_data"):  # Every pool must be able to take them.
            *checked, axes = checks.update(config, values, mask, np.shape(index.slot))
        for path, x in checked[0].items():
            if sums and (is_key(x.dtype) or x.dtype == np.bool_):
                raise TypeError(
                    f"combine='sum' needs numbers, but {label('values', path)} is {x.dtype}."
                )
        op = WithStatic(Core.update_data, (sums,))
        return self._apply(Change(op, tuple(checked), index, data_axes=len(axes)))

    def map_data(self, fn: Callable[..., PyTree], *args: Any, pool: str | None = None) -> Self:
        """Rewrite some leaves of every stored item or step, whether or not it can be drawn now.

        That is how to relabel rewards: an n-step return also reads steps that no index names.

        Args:
            fn: `(steps, *args) -> values`. It gets a chunk of items or steps along one leading
                axis, in no order and padded with zeros; for transitions, `Step`s with stacked
                observations. It returns some of their leaves, as `update_data` takes them. It must
                treat each row alone, so a mean over the chunk is refused.
            *args: Pytrees of arrays, such as a network's parameters.
            pool: In a mixture, the pool. Without it, all pools.

        Example:
            >>> buffer = jaxreplay.item_buffer({"x": 0, "y": 0}, 4).add({"x": [1, 2], "y": [0, 0]})
            >>> buffer = buffer.map_data(lambda items, scale: {"y": scale * items["x"]}, 10)
            >>> buffer.peek(2).data["y"].tolist()
            [10, 20]
        """
        self._require("map_data")
        if not callable(fn):
            raise TypeError(f"map_data takes a function, and then its arguments, got {fn!r}.")
        position = None if pool is None else self._router.config.position(pool)
        op, args = functools.partial(Core.map_data, fn=fn), jax.tree.map(owned, args)
        return self._apply(Change(op, (args,), pool=position, retraces=True))

    def __repr__(self) -> str:
        return describe_router(self._router)

    def __treescope_repr__(self, path: Any, subtree_renderer: Any) -> Any:
        """Treescope, which flax installs, would otherwise show the private fields."""
        from treescope import rendering_parts as parts

        lines = [parts.text(line) for line in repr(self).splitlines()]
        return parts.build_one_line_tree_node(parts.on_separate_lines(lines), path)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise no_attribute(self, name, _OUR_NAMES)

    def _check_add(
        self,
        items: PyTree,
        priority: Any,
        mask: Any,
        pool: str | None,
        envs: Any,
        on_host: bool = False,
    ) -> tuple[Change, tuple[int, ...]]:
        """An add and its batch axes. For `on_host`, see `checks.added`."""
        position = self._router.config.position(pool)
        (config,) = self._require("add" if envs is None else "envs", pool=position)
        lanes = config.lanes
        if envs is not None:
            lanes = (envs := arguments.env_numbers(envs, lanes)).size
        items, shape = checks.added(config, items, lanes, on_host)
        if priority is not None:
            priority = arguments.per_row(priority, "priority", shape, np.float32, on_host)
        if mask is not None:
            mask = arguments.per_row(mask, "mask", shape, bool, on_host)
        axis = len(shape) - 1 if envs is None else None
        return Change(Core.add, (items, priority, mask, envs), None, axis, position), shape

    def _apply(self, change: Change, drawn: Index | None = None) -> Self:
        return self._with(self._router.apply(change, drawn))

    def _setting(self, name: str) -> Any:
        value, *others = (getattr(x, name) for x in self._require(name, stacked=True))
        if any(other != value for other in others):
            raise ValueError(_pools_differ(name))
        return value

    def _count(self, value: Any, name: str) -> int:
        return arguments.integer(value, name, high=max(self.capacity, arguments.MAX_BATCH_SIZE))

    def _with(self, router: Router) -> Self:
        return type(self)(router, self._fingerprint)

    def _total(self, read: Callable[[Core], Any]) -> Array:
        """A count, summed over pools and shards, in an array that outlives a donated buffer."""
        return _sum([read(core) for core in self._router.cores], len(self._router.stacked_axes))

    def _require(
        self, operation: str, stacked: bool = False, pool: int | None = None
    ) -> list[Config]:
        """The configs of all cores or of one `pool`. Raises if they lack the `operation`."""
        if (axes := self._router.stacked_axes) and not stacked:
            raise ValueError(
                f"this is a stack of buffers with leading axes {axes}. Call its "
                f"operations under jax.vmap, as in jax.vmap(jaxreplay.add)(buffers, items)."
            )
        if operation in self._router.REFUSALS:
            raise TypeError(self._router.REFUSALS[operation])
        cores = self._router.cores if pool is None else [self._router.cores[pool]]
        for core in cores:
            refusals.require(core.config, operation)
        return [core.config for core in cores]

    def _index(self, index: Index, operation: str = "get") -> Index:
        self._require(operation)
        if not isinstance(index, Index):
            raise TypeError(
                f"index must be a batch's `index`, got {type(index).__name__}. Pass batch.index "
                f"itself, as the first argument after the buffer. To pick rows, use "
                f"batch.index[rows], and to name slots, buffer.index_of(slots)."
            )
        if (index.pool is not None) != bool(self._router.names):
            came = "a single buffer" if self._router.names else "a mixture"
            raise ValueError(f"index comes from {came}. Give it to the buffer that drew it.")
        return jax.tree.map(owned, index)


register(Buffer)


@functools.partial(jax.jit, static_argnums=1)
def _sum(counts: list[Array], stacked_axes: int) -> Array:
    if len(counts) == 1 and counts[0].ndim == stacked_axes:
        return jnp.copy(counts[0])
    stacked = jnp.stack(counts, -1)
    return saturating_sum(stacked, range(stacked_axes, stacked.ndim))


def _pools_differ(name: str) -> str:
    return f"the pools differ in {name}. Use mixture.pools[name].{name}."


def _offset(offset: Any, index: Index) -> Any:
    offset, shape = cast(offset, _INT, "offset"), np.shape(index.slot)
    if offset.ndim and offset.shape[: len(shape)] != shape:
        raise ValueError(
            f"offset has shape {offset.shape}, but must be a scalar or start with the index's "
            f"shape, {shape}. For the same offsets in every row, use jnp.broadcast_to."
        )
    return offset


def _batch_size(value: Any) -> int:
    return arguments.integer(value, "batch_size", high=arguments.MAX_BATCH_SIZE)
