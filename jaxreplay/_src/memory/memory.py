"""The one mutable object. It checks each call, and hands the work to its owner."""

import functools
import os
import struct
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src import state as engine
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.checkpoints.locations import PathLike
from jaxreplay._src.checkpoints.reader import Checkpoint
from jaxreplay._src.checkpoints.resharding import rebuilt_here
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import fetched, owned
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.memory import draws, mapping, saves, stores
from jaxreplay._src.memory.adds import Add, Form
from jaxreplay._src.memory.captures import Watched, watch
from jaxreplay._src.memory.draws import Draw, Values
from jaxreplay._src.memory.folder import Folder
from jaxreplay._src.memory.pending import Update
from jaxreplay._src.memory.programs import WORTH_SPLITTING, copied
from jaxreplay._src.memory.stores import StoreName
from jaxreplay._src.records import Index, PyTree, no_attribute
from jaxreplay._src.state import Change, Normalize

# A draw that is larger may not fit the device, so it runs apart from the call that donates.
_SMALL_DRAW = 2**24  # bytes
_SMALL_LEARNER = 2**19  # bytes of state and batch; such a learner is quickest on one thread
_OUR_NAMES = {
    "can_sample": "`memory.added >= n`",
    "set_priorities": "update_priorities(batch.index, errors)",
    "buffer": "snapshot()",
    "extend": "add, which takes batches too",
    "reset": "clear()",
    "pools": "ReplayMemory(jaxreplay.mixture, pools, shares)",
}


class ReplayMemory:
    """A buffer for Python loops. It does the jit, the donation and the keys.

    It has every operation of its buffer, without keys or rebinding: what would return a new buffer
    changes the memory and returns None, and `pop` returns only the batch. Counts are Python
    numbers, and `len(memory)` is `size`. Threads may share it, and adds do not wait for another
    thread's learner, compilation or save.

    Whatever a learner, a transform, an environment or a signal does, the memory keeps every add
    that had returned, and can be sampled and saved. A signal waits for a compiled call of the
    memory's, a `load` or a `map_data` that has begun.

    Under any store, the results of `snapshot`, `pools` and `contents` must fit on the device, and
    so must a buffer that is given already filled. `save`, `load`, `transfer` and
    `from_dataset(into=)` stream.

    Args:
        make: A constructor, such as `transition_buffer`, or any function that returns a buffer.
        *args: For `make`.
        store: Where the leaves of 64 bytes or more lie: on the `"device"`, in the `"host"`'s
            memory, there but `"compressed"` without loss from 1 KB on, or in memory-mapped files
            in the folder that a `pathlib.Path` names. The batches are the same. A folder serves one
            memory at a time, and on Linux its disk space is reserved at the start.
        seed: Of the keys.
        **kwargs: For `make`.

    Example:
        >>> memory = jaxreplay.ReplayMemory(jaxreplay.item_buffer, {"x": 0.0}, 1000)
        >>> for t in range(10):
        ...     memory.add({"x": t})
        >>> len(memory), memory.sample(32).data["x"].shape
        (10, (32,))
    """

    def __init__(
        self,
        make: Callable[..., Buffer],
        *args: Any,
        store: StoreName | os.PathLike[str] = "device",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if not callable(make):
            raise TypeError(
                f"ReplayMemory takes a constructor and its arguments, as in ReplayMemory(jaxreplay."
                f"item_buffer, template, capacity), got {type(make).__name__}. To start from a "
                f"buffer that you have, pass `lambda: buffer`."
            )
        self._stream, self._drawn = draws.stream_of(seed), 0
        self._store = stores.open_store(store)
        try:
            self._owner = stores.build(self._store, functools.partial(make, *args, **kwargs))
        except BaseException:
            stores.close(self._store)
            raise
        pools = self._owner.config.pools
        self._longest_n_step = min(getattr(x, "n_step", arguments.MAX_CAPACITY) for x in pools)
        self._example_bytes = sum(x.example_bytes for x in pools)
        self._has_priorities = any(x.has_priorities for x in pools)
        self._functions: dict[Any, Watched] = {}  # the user's
        self._readers: dict[Any, Any] = {}  # compiled draws without a transform
        # Most calls are like an earlier one, and need not pass the buffer's slower checks again.
        self._known_steps: dict[Any, tuple[Form, Shape]] = {}  # by pool and the length of `envs`
        self._lanes = [x.lanes for x in pools]
        self._known_update: Any = None

    @classmethod
    def open(
        cls,
        path: PathLike,
        *,
        store: StoreName | os.PathLike[str] = "device",
        seed: int = 0,
        continue_episodes: bool = False,
    ) -> Self:
        """A memory with a checkpoint's settings and contents. See `load`.

        As under `jaxreplay.load` without `like`, named tuples and dataclasses come back as dicts.
        No code is saved, so for a `Custom` sampler, make the memory yourself and call `load`.
        The file has neither the `store` nor the `seed`, so pass those again.

        Example:
            >>> import tempfile
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     jaxreplay.save(folder, jaxreplay.item_buffer(0, 4).add(7))
            ...     memory = jaxreplay.ReplayMemory.open(folder, store="host")
            >>> memory.sample(2).data.tolist()
            [7, 7]
        """
        memory = cls(stores.blank, rebuilt_here(Checkpoint.open(path)), store=store, seed=seed)
        try:
            memory._load(path, continue_episodes, checks_gamma=False)
        except BaseException:
            stores.close(memory._store)
            raise
        return memory

    @property
    def added(self) -> int:
        """As a buffer's, without its limit. It never waits, so it is the best gate for learning."""
        return sum(self._owner.added_elsewhere) + sum(self._owner.pending.totals[:-1])

    @property
    def size(self) -> int:
        """How many examples can be drawn now. It waits for the device."""
        return self.__getattr__("size")

    def __len__(self) -> int:
        return self.size

    def add(
        self,
        items: PyTree,
        *,
        priority: Any = None,
        mask: Any = None,
        pool: str | None = None,
        envs: Any = None,
    ) -> None:
        """As `Buffer.add`. With one environment, a step may also come without that axis.

        The input is checked and copied now, and goes to the device with a later call. It waits only
        if 1 GiB is queued, or for another thread's `load`, `transfer` or `with_pool`. Adds are
        padded to a few sizes, each of which compiles once, and up to 64 steps also into each draw.

        Raises:
            ValueError: Under `autoreset="manual"`, an `obs` within an episode is not that
                environment's last `final_obs`, bit for bit. Nothing is stored. The first step after
                `load`, `transfer`, `clear` or `with_pool` is not checked.
            MemoryError: Under `store="compressed"`, the host is nearly full. Nothing is stored.
        """
        self._add(items, priority, mask, pool, envs, None)

    def end_episodes(
        self, *, where: Any = True, final_obs: PyTree = None, pool: str | None = None
    ) -> None:
        """As `Buffer.end_episodes`. Like `add`, it is queued, and one environment needs no axis."""
        owner = self._owner
        owner.refuse_misuse()
        where, final_obs = jax.tree.map(fetched, (where, final_obs))
        end = functools.partial(engine.checker(owner.like).end_episodes, where=where, pool=pool)
        try:
            change = end(final_obs=final_obs)
        except ValueError as error:
            try:
                change = end(final_obs=jax.tree.map(lambda x: np.asarray(x)[None], final_obs))
            except ValueError:
                raise error from None
        owner.end_episodes(change, np.asarray(where, bool))

    def sample(
        self,
        batch_size: int,
        *,
        beta: Any = 1.0,
        normalize: Normalize = "batch",
        gamma: Any = None,
        n_step: Any = None,
        transform: draws.Transform | None = None,
    ) -> Any:
        """As `Buffer.sample`. New values of `beta`, `gamma` and `n_step` compile nothing.

        `transform` is a pure `(buffer, batch, key) -> batch`, which is compiled with the draw, such
        as `functools.partial(jaxreplay.hindsight, reward_fn=reached)`. Pass it what changes as a
        partial's JAX arrays or NumPy arrays of floats, whose new values compile nothing. If a value
        that it has captured changes, that is an error at the next check, usually within seconds.

        A new batch size or function compiles again, and so does a new number or integer NumPy array
        in a partial.
        """
        options, values = draws.request(
            self._longest_n_step, batch_size, beta, normalize, gamma, n_step
        )
        with self._owner.turn():
            watched = None if transform is None else watch(self._functions, transform, "transform")
            batch, _ = self._draw(draws.draw_for(*options, None), values, watched)
            if watched:
                watched.count()
            return batch

    def update_priorities(self, index: Index, priorities: Any, *, mask: Any = None) -> None:
        """As `Buffer.update_priorities`. It does not wait for priorities that are on the device.

        If their computation fails, they are ignored, and the next call that reads raises its error.
        The next draw waits until they have been computed.
        """
        with self._owner.turn():
            arrays = self._checked_update(index, priorities, mask)
            if self._has_priorities:
                # The user may go on to donate these.
                on_device = [x if isinstance(x, Array) else None for x in arrays]
                try:
                    copies = copied(on_device)
                except ValueError:  # They lie on different devices.
                    copies = list(map(copied, on_device))
                own = (x if y is None else y for x, y in zip(arrays, copies, strict=True))
                self._owner.update(Update(tuple(own), reports_failure=True))

    def train(
        self,
        step: draws.Learner,
        state: PyTree,
        batch_size: int,
        *,
        updates: int = 1,
        transform: draws.Transform | None = None,
        **sample_options: Any,
    ) -> tuple[PyTree, PyTree]:
        """Sample, learn and update the priorities, `updates` times.

        `step` runs in a compiled call of its own, which never holds the buffer. If it raises, runs
        out of memory or is interrupted, the memory keeps its contents. `state` is never donated.

        Args:
            step: A pure `(state, batch) -> (state, priorities or None, aux)`. Define it once,
                outside the loop, and leave the `jax.jit` to `train`. What changes goes in `state`,
                or in a partial as for `sample`'s `transform`, and must not be captured.
            state: Any pytree of arrays.
            batch_size: As for `sample`.
            updates: Each new value is another compilation.
            transform: As for `sample`.
            **sample_options: As for `sample`.

        Returns:
            The last state, and the `aux` of all updates, stacked on a leading axis.

        Example:
            >>> memory = jaxreplay.ReplayMemory(
            ...     jaxreplay.item_buffer, 0.0, 100, sampler=jaxreplay.Proportional())
            >>> memory.add(8.0)
            >>> def step(mean, batch):
            ...     error = batch.data - mean
            ...     return mean + error.mean() / 2, error, mean
            >>> mean, earlier = memory.train(step, 0.0, 4, updates=3)
            >>> float(mean), earlier.tolist()
            (7.0, [0.0, 4.0, 6.0])
        """
        owner, updates = self._owner, arguments.integer(updates, "updates")
        options, values = draws.request(self._longest_n_step, batch_size, **sample_options)
        # Without priorities no batch depends on an earlier update, so all can be drawn at once.
        at_once = updates > 1 and not self._has_priorities and not owner.host
        at_once = at_once and updates * options[0] * self._example_bytes <= _SMALL_DRAW
        draw, state = draws.draw_for(*options, updates if at_once else None), _on_device(state)
        logged = []
        with self._owner.turn():
            learner = watch(self._functions, step, "step")
            watched = None if transform is None else watch(self._functions, transform, "transform")
            if is_new := (learn := learner.programs.get(draw)) is None:
                learner.check()
                size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
                size += self._bytes(draw) + sum(x.nbytes for x in learner.arrays)
                learn = draws.learning(learner, at_once, is_small=size < _SMALL_LEARNER)
            for _ in range(1 if at_once else updates):
                batch, index = self._draw(draw, values, watched)
                state, (priorities, aux) = learn(learner.arrays, state, batch)
                logged.append(aux)
                if priorities is not None:
                    arrays = self._checked_update(index or batch.index, priorities, None)
                    if self._has_priorities:
                        owner.update(Update(arrays, reports_failure=False))
            # A CPU reports a lack of memory only when a result is used. So wait for a new learner.
            if is_new:
                jax.block_until_ready((state, priorities, aux))
                learner.programs[draw] = learn
            learner.count()
            if watched:
                watched.count()
        return state, _joined(*logged) if len(logged) > 1 else logged[0]

    def map_data(self, fn: Callable[..., PyTree], *args: Any, pool: str | None = None) -> None:
        """As `Buffer.map_data`, a chunk at a time. New values of `args` compile nothing."""
        with self._owner.after_saves():
            watched = watch(self._functions, fn, "fn", rare=True)
            mapping.map_data(self._owner, watched, args, pool)
            watched.count()

    def epoch(self, batch_size: int) -> Index:
        """As `Buffer.epoch`. Read minibatch `i` with `memory.get(index[i])`."""

        def epoch(buffer: Buffer) -> Index:
            index = buffer.epoch(draws.key_of(self._next_key), batch_size)
            self._drawn += 1
            return index

        return self._owner.read(epoch)

    def snapshot(self) -> Buffer:
        """A pure copy on the device, which later calls do not disturb."""
        with self._owner.turn():
            return self._owner.run(lambda: stores.snapshot(self._owner))

    def save(self, path: PathLike, *, wait: bool = True) -> Future[None] | None:
        """Write an ordinary checkpoint, which `jaxreplay.load` and any `store` can open.

        It holds the memory as it was at this call, while adds, draws and training go on. A signal
        handler may call it at any moment. It copies the bookkeeping, and up to 1 GiB of rows that
        are overwritten before it has read them. Beyond that, draws wait for it.

        Args:
            path: As for `jaxreplay.save`.
            wait: If False, it returns a `concurrent.futures.Future` at once. `update_data`,
                `map_data`, `load`, `transfer`, `with_pool`, the next save and the interpreter's
                exit wait for it. If it fails and nobody asks the future, the next save raises the
                error: one that waits, after writing its own checkpoint. If several processes share
                the memory, it always waits.
        """
        wait = arguments.choice(wait, "wait", (True, False))
        return saves.save(self._owner, path, wait, lambda: {"keys_drawn": self._drawn})

    def load(self, path: PathLike, *, continue_episodes: bool = False) -> None:
        """Replace the contents by a checkpoint's. If that fails, they stay as they were.

        The checkpoint must have this memory's settings and gamma, but may have other shards. Under
        the same `seed`, the draws go on with the keys that the saved memory would have used. A
        memory that is not empty needs room for both contents meanwhile.

        Args:
            path: As for `jaxreplay.load`.
            continue_episodes: By default the running episodes are ended, since environments start
                afresh. Pass True if you restore your environments too, and add by hand.
        """
        self._load(path, continue_episodes, checks_gamma=True)

    @property
    def pools(self) -> dict[str, Buffer]:
        """A mixture's pools, as snapshots."""
        self._mixture("pools")
        return self.snapshot().pools  # type: ignore[attr-defined]

    def with_pool(self, name: str, buffer: Buffer) -> None:
        """Replace a mixture's pool by a copy of a pure `buffer`."""
        owner, _ = self._owner, self._mixture("with_pool").with_pool(name, buffer)
        pool = owner.config.position(name)

        def replace() -> None:
            stores.replace_pool(owner, self._store, name, buffer)
            self._take_over(pool, owner.counts()[pool])

        with self._owner.after_saves(stops_adds=True):
            owner.forget_episodes(pool)
            owner.run(replace)

    def __getattr__(self, name: str) -> Any:
        """The other operations are the buffer's own."""
        if name.startswith("_") or name not in self._operations():
            raise no_attribute(self, name, _OUR_NAMES)
        member = getattr(type(self._owner.like), name)
        if not isinstance(member, property):
            return functools.update_wrapper(functools.partial(self._forward, name), member)
        value = self._owner.read(lambda buffer: getattr(buffer, name))
        return jax.device_get(value).item() if isinstance(value, Array) else value

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._operations()})

    def __repr__(self) -> str:
        store = self._store.path if isinstance(self._store, Folder) else self._store
        return f"ReplayMemory(store={store!r}) of a {self._owner.read(repr)}"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ReplayMemory cannot be copied or pickled. Use its snapshot or save.")

    def _operations(self) -> list[str]:
        return [x for x in dir(type(self._owner.like)) if x[0] != "_"]

    def _env_numbers(self, envs: Any, pool: str | None) -> bytes:
        """The checked `envs` as bytes, which are never empty."""
        lanes = self._lanes[self._owner.config.position(pool)]
        if type(envs) is list and len(envs) == 1 and type(envs[0]) is int and 0 <= envs[0] < lanes:
            return struct.pack("=i", envs[0])  # the usual case, several times as quick
        return arguments.env_numbers(fetched(envs), lanes).tobytes() or b"-"

    def _add(
        self,
        items: PyTree,
        priority: Any,
        mask: Any,
        pool: str | None,
        envs: Any,
        recorder: object,
    ) -> None:
        self._owner.refuse_misuse()
        numbers = b"" if envs is None else self._env_numbers(envs, pool)
        known = priority is None and mask is None and self._known_steps.get((pool, len(numbers)))
        add: Add | None = known[0].step(items, known[1], numbers) if known else None
        if add is None:
            change, axes = engine.check_add(self._owner.like, items, priority, mask, pool, envs)
            if 0 in axes:
                return
            width = None if envs is None else axes[-1]
            form = self._owner.programs.form(change.pool, priority is not None, width)
            if (add := form.add(change, axes)).time == 1 and priority is None:
                self._known_steps[pool, len(numbers)] = form, form.axes_of(items)
        self._owner.add(add, recorder)

    def _load(self, path: PathLike, continue_episodes: bool, checks_gamma: bool) -> None:
        owner = self._owner
        ends = not arguments.choice(continue_episodes, "continue_episodes", (True, False))

        def load() -> None:
            notes = stores.load(owner, self._store, path, checks_gamma)
            self._drawn = notes.get("keys_drawn", self._drawn)
            for pool, added in enumerate(notes.get("added") or owner.counts()):
                self._take_over(pool, added)
            if ends and any(pool.tracks_episodes for pool in owner.config.pools):
                owner.write(engine.checker(owner.like).end_episodes())

        with self._owner.after_saves(stops_adds=True):
            owner.run(load, reports_failures=False)
            owner.forget_episodes(None)

    def _take_over(self, pool: int, added: int) -> None:
        """Note that a pool now holds another run's rows, which that run counted as `added`."""
        self._owner.added_elsewhere[pool] = added - self._owner.pending.applied[pool]
        self._owner.refills[pool] += 1
        self._owner.recorders[pool] = None

    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the buffer, and keep the new buffer if it gives one."""
        owner = self._owner

        def call() -> Any:
            result = getattr(engine.checker(owner.buffer), name)(*args, **kwargs)
            change, result = result if name == "pop" else (result, None)
            if isinstance(change, Change):
                owner.finished(result)
                owner.write(change)
            elif isinstance(change, Buffer):
                owner.hold(jax.block_until_ready(change), owner.host)
            else:
                return owner.finished(change)
            return result

        with self._owner.after_saves() if name == "update_data" else owner.turn():
            result = owner.run(call)
        if name == "clear" and kwargs.get("where", True):
            pool = kwargs.get("pool")
            owner.forget_episodes(None if pool is None else owner.config.position(pool))
        return result

    def _checked_update(self, index: Index, priorities: Any, mask: Any) -> tuple[Any, ...]:
        """The arrays of an `Update`. Those on the host are copies."""
        if type(index) is Index and mask is None:
            arrays = index.slot, index.lap, index.pool, priorities, None
            kind = [(x.shape, x.dtype) if isinstance(x, Array) else type(x) for x in arrays]
            if kind == self._known_update:
                return arrays
        change = engine.checker(self._owner.like).update_priorities(index, priorities, mask=mask)
        if mask is None and all(isinstance(x, Array) for x in (index.slot, index.lap, priorities)):
            self._known_update = kind if isinstance(index.pool, Array | None) else None
        return change.index.slot, change.index.lap, change.index.pool, *change.args

    def _bytes(self, draw: Draw) -> int:
        return (draw.count or 1) * draw.batch_size * self._example_bytes

    @property
    def _next_key(self) -> tuple[int, int]:
        return draws.key_words(self._stream, self._drawn)

    def _draw(
        self, draw: Draw, values: Values, transform: Watched | None
    ) -> tuple[Any, Index | None]:
        owner, header, size = self._owner, draws.header(self._next_key, values), self._bytes(draw)
        if transform is None and not owner.host and size <= _SMALL_DRAW:
            result = owner.draw(draw, header, size)
        else:
            readers = transform.programs if transform else self._readers
            arrays = list(map(owner.usable, transform.arrays)) if transform else []
            if draw not in readers:
                if transform:
                    transform.check()
                # What a transform computes may be worth several threads, however small the batch.
                is_small = transform is None and size < WORTH_SPLITTING
                readers[draw] = draws.reading(owner.like, draw, transform, arrays, is_small)
            inputs = np.frombuffer(header, np.uint32), arrays
            result = owner.run(lambda: owner.finished(readers[draw](owner.leaves, *inputs)))
        self._drawn += draw.count or 1
        return result

    def _mixture(self, name: str) -> Mixture:
        if not isinstance(self._owner.like, Mixture):
            raise no_attribute(self, name, {name: _OUR_NAMES["pools"]})
        return self._owner.like


def _on_device(state: PyTree) -> PyTree:
    """`state`, with copies of any NumPy arrays, which JAX might read after `train` returns."""

    def one(x: Any) -> Any:
        return x if isinstance(x, Array) else jax.device_put(owned(x))

    return (
        state
        if all(isinstance(x, Array) for x in jax.tree.leaves(state))
        else jax.tree.map(one, state)
    )


_joined = jax.jit(lambda *trees: jax.tree.map(lambda *xs: jnp.concatenate(xs), *trees))
