"""The one mutable object. It checks each call, and hands the work to its owner."""

import functools
import os
import struct
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.buffers.rows import Change, Normalize
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import fetched, owned
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.memory import draws
from jaxreplay._src.memory.adds import Add, Form
from jaxreplay._src.memory.draws import Draw, Values
from jaxreplay._src.memory.owner import Owner
from jaxreplay._src.memory.pending import Update
from jaxreplay._src.memory.programs import WORTH_SPLITTING
from jaxreplay._src.memory.stores import open_store
from jaxreplay._src.records import Index, PyTree, no_attribute
from jaxreplay._src.xla.compat import one_thread_options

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
    numbers, and `len(memory)` is `size`. Threads may share it.

    Whatever a learner, a transform, an environment or a signal does, the memory keeps every add
    that had returned, and can be sampled and saved.

    Args:
        make: A constructor, such as `transition_buffer`, or any function that returns a buffer.
        *args: For `make`.
        store: Where the leaves of 64 bytes or more lie: on the `"device"`, in the `"host"`'s
            memory, or in memory-mapped files in the folder that a `pathlib.Path` names. The batches
            are the same.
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
        store: Literal["device", "host"] | os.PathLike[str] = "device",
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        if not callable(make):
            raise TypeError(
                f"ReplayMemory takes a constructor and its arguments, as in ReplayMemory(jaxreplay."
                f"item_buffer, example, capacity), got {type(make).__name__}. To start from a "
                f"buffer that you have, pass `lambda: buffer`."
            )
        self._keys, self._store = draws.Keys(seed), open_store(store)
        try:
            self._owner = self._store.build(functools.partial(make, *args, **kwargs))
        except BaseException:
            self._store.close()  # A notebook keeps the traceback, and with it the folder, alive.
            raise
        pools = rows.settings(self._owner.like)
        self._longest_n_step = min(x.n_step or arguments.MAX_CAPACITY for x in pools)
        self._example_bytes = sum(x.example_bytes for x in pools)
        self._has_priorities = any(x.has_priorities for x in pools)
        self._readers = functools.lru_cache(256)(functools.partial(_reader, self._owner.like))
        self._proven: dict[Any, Any] = {}  # the last few compiled learners that ran to their end
        # Most calls are like an earlier one, and need not pass the buffer's slower checks again.
        self._known_steps: dict[Any, tuple[Form, Shape]] = {}  # by pool and the length of `envs`
        self._lanes = [x.lanes for x in pools]
        self._known_update: Any = None

    @property
    def added(self) -> int:
        """As a buffer's. It is counted on the host, so it is the cheapest gate for learning."""
        return self._owner.added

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

        The input is checked and copied now, and goes to the device with a later call.
        """
        with self._owner.turn():
            numbers = b"" if envs is None else self._env_numbers(envs, pool)
            known = (
                priority is None and mask is None and self._known_steps.get((pool, len(numbers)))
            )
            if known and (step := known[0].step(items, known[1], numbers)):
                return self._enqueue(step)
            change, axes = rows.check_add(self._owner.like, items, priority, mask, pool, envs)
            if 0 in axes:
                return None
            width = None if envs is None else axes[-1]
            form = self._owner.programs.form(change.pool, priority is not None, width)
            if (add := form.add(change, axes)).time == 1 and priority is None:
                self._known_steps[pool, len(numbers)] = form, form.axes_of(items)
            return self._enqueue(add)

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
        as `functools.partial(jaxreplay.hindsight, reward_fn=reached)`.
        """
        options, values = draws.request(
            self._longest_n_step, batch_size, beta, normalize, gamma, n_step, transform
        )
        with self._owner.turn():
            return self._draw(draws.draw_for(*options, None), values)[0]

    def update_priorities(self, index: Index, priorities: Any, *, mask: Any = None) -> None:
        """As `Buffer.update_priorities`. It does not wait for priorities that are on the device.

        If their computation fails, they are ignored, and the next call that reads raises its error.
        """
        with self._owner.turn():
            arrays = self._checked_update(index, priorities, mask)
            if self._has_priorities:
                # The user may go on to donate these.
                on_device = [x if isinstance(x, Array) else None for x in arrays]
                try:
                    copies = _copied(on_device)
                except ValueError:  # They lie on different devices.
                    copies = list(map(_copied, on_device))
                own = (x if y is None else y for x, y in zip(arrays, copies, strict=True))
                self._enqueue(Update(tuple(own), reports_failure=True))

    def train(
        self,
        step: draws.Learner,
        state: PyTree,
        batch_size: int,
        *,
        updates: int = 1,
        **sample_options: Any,
    ) -> tuple[PyTree, PyTree]:
        """Sample, learn and update the priorities, `updates` times.

        `step` runs in a compiled call of its own, which never holds the buffer. If it raises, runs
        out of memory or is interrupted, the memory keeps its contents. `state` is never donated.

        Args:
            step: A pure `(state, batch) -> (state, priorities or None, aux)`. Define it once,
                outside the loop, as you would for `jax.jit`.
            state: Any pytree of arrays.
            batch_size: As for `sample`.
            updates: Each new value is another compilation.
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
        step, updates = draws.by_value(step, "step"), arguments.integer(updates, "updates")
        options, values = draws.request(self._longest_n_step, batch_size, **sample_options)
        # Without priorities no batch depends on an earlier update, so all can be drawn at once.
        at_once = updates > 1 and not self._has_priorities and not self._owner.columns
        at_once = at_once and updates * options[0] * self._example_bytes <= _SMALL_DRAW
        draw = draws.draw_for(*options, updates if at_once else None)
        state, learn = _on_device(state), self._proven.get((step, draw))
        if is_new := learn is None:
            size = self._bytes(draw) + sum(
                x.size * x.dtype.itemsize for x in jax.tree.leaves(state)
            )
            learn = draws.learning(step, at_once, is_small=size < _SMALL_LEARNER)
        logged = []
        with self._owner.turn():
            for _ in range(1 if at_once else updates):
                batch, index = self._draw(draw, values)
                state, (priorities, aux) = learn(state, batch)
                logged.append(aux)
                if priorities is not None:
                    arrays = self._checked_update(index or batch.index, priorities, None)
                    if self._has_priorities:
                        self._enqueue(Update(arrays, reports_failure=False))
        # A CPU reports a lack of memory only when a result is used. So wait for a new learner.
        if is_new:
            jax.block_until_ready((state, priorities, aux))
            self._proven = dict([*self._proven.items(), ((step, draw), learn)][-16:])
        return state, _joined(*logged) if len(logged) > 1 else logged[0]

    def epoch(self, batch_size: int) -> Index:
        """As `Buffer.epoch`. Read minibatch `i` with `memory.get(index[i])`."""

        def epoch(buffer: Buffer) -> Index:
            index = buffer.epoch(draws.key_of(self._keys.next_words), batch_size)
            self._keys.drawn += 1
            return index

        return self._owner.read(epoch)

    def snapshot(self) -> Buffer:
        """A pure copy on the device, which later calls do not disturb."""
        with self._owner.turn():
            return self._owner.run(lambda: self._store.snapshot(self._owner))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ordinary checkpoint, which `jaxreplay.load` and any `store` can open.

        A signal handler may call it at any moment.
        """

        def save() -> None:
            self._store.save(self._owner, path, {"keys_drawn": self._keys.drawn})

        with self._owner.turn(even_in_a_trace=True):  # which is where a handler may find itself
            self._owner.run(save, reports_failures=False)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents by a checkpoint's. If that fails, they stay as they were.

        Under the same `seed`, the batches go on as they would have in the memory that saved it.
        """

        def load() -> None:
            notes = self._store.load(self._owner, path)
            self._keys.drawn = notes.get("keys_drawn", self._keys.drawn)
            self._owner.refills = [n + 1 for n in self._owner.refills]

        with self._owner.turn():
            self._owner.run(load, reports_failures=False)

    @property
    def pools(self) -> dict[str, Buffer]:
        """A mixture's pools, as snapshots."""
        self._mixture("pools")
        return self.snapshot().pools  # type: ignore[attr-defined]

    def with_pool(self, name: str, buffer: Buffer) -> None:
        """Replace a mixture's pool by a copy of a pure `buffer`."""
        self._mixture("with_pool").with_pool(name, buffer)
        with self._owner.turn():
            self._owner.run(lambda: self._store.replace_pool(self._owner, name, buffer))
            self._owner.refills[rows.position(self._owner.like, name)] += 1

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
        return f"ReplayMemory({self._owner.like!r}, store={self._store!r}, size={self.size})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ReplayMemory cannot be copied or pickled. Use its snapshot or save.")

    def _operations(self) -> list[str]:
        return [x for x in dir(type(self._owner.like)) if x[0] != "_"]

    def _env_numbers(self, envs: Any, pool: str | None) -> bytes:
        """The checked `envs` as bytes, which are never empty."""
        lanes = self._lanes[rows.position(self._owner.like, pool)]
        if type(envs) is list and len(envs) == 1 and type(envs[0]) is int and 0 <= envs[0] < lanes:
            return struct.pack("=i", envs[0])  # the usual case, several times as quick
        return arguments.env_numbers(fetched(envs), lanes).tobytes() or b"-"

    def _enqueue(self, call: Add | Update) -> None:
        self._owner.pending.append(call)
        if self._owner.pending.fullness >= 1:
            self._owner.run(lambda: None, reports_failures=False)

    def _forward(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the buffer, and keep the new buffer if it gives one."""
        owner = self._owner

        def call(buffer: Buffer) -> Any:
            result = getattr(rows.checker(buffer), name)(*args, **kwargs)
            change, result = result if name == "pop" else (result, None)
            if isinstance(change, Change):
                owner.finished(result)
                owner.write(change)
            elif isinstance(change, Buffer):
                owner.hold(jax.block_until_ready(change), owner.columns)
            else:
                return change
            return result

        return self._owner.read(call)

    def _checked_update(self, index: Index, priorities: Any, mask: Any) -> tuple[Any, ...]:
        """The arrays of an `Update`. Those on the host are copies."""
        if type(index) is Index and mask is None:
            arrays = index.slot, index.lap, index.pool, priorities, None
            kind = [(x.shape, x.dtype) if isinstance(x, Array) else type(x) for x in arrays]
            if kind == self._known_update:
                return arrays
        change = rows.checker(self._owner.like).update_priorities(index, priorities, mask=mask)
        if mask is None and all(isinstance(x, Array) for x in (index.slot, index.lap, priorities)):
            self._known_update = kind if isinstance(index.pool, Array | None) else None
        return change.index.slot, change.index.lap, change.index.pool, *change.args

    def _bytes(self, draw: Draw) -> int:
        return (draw.count or 1) * draw.batch_size * self._example_bytes

    def _draw(self, draw: Draw, values: Values) -> tuple[Any, Index | None]:
        owner, header = self._owner, draws.header(self._keys, values)
        size = self._bytes(draw)
        if draw.transform is None and not owner.columns and size <= _SMALL_DRAW:
            result = owner.draw(draw, header, size)
        else:
            reader, words = self._readers(draw, size), np.frombuffer(header, np.uint32)
            result = owner.run(lambda: owner.finished(reader(owner.leaves, words)))
        self._keys.drawn += draw.count or 1
        return result

    def _mixture(self, name: str) -> Mixture:
        if not isinstance(self._owner.like, Mixture):
            raise no_attribute(self, name, {name: _OUR_NAMES["pools"]})
        return self._owner.like


def owner_of(memory: ReplayMemory) -> Owner:
    """For the other layers, which move rows in and out and follow the memory's state."""
    return memory._owner


def _reader(like: Buffer, draw: Draw, size: int) -> Callable[..., Any]:
    """`draw` as a function of a buffer's leaves and a header, which donates nothing.

    It is compiled at once, outside the shield, so that a transform can be interrupted.
    """
    leaves, structure = jax.tree.flatten(like)
    read = jax.jit(lambda leaves, header: draw(jax.tree.unflatten(structure, leaves), header))
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        lowered = read.lower(leaves, np.zeros(draw.WORDS, np.uint32))
    # What a transform computes may be worth several threads, however small the batch.
    is_small = draw.transform is None and size < WORTH_SPLITTING
    return lowered.compile(one_thread_options() if is_small else None)


def _on_device(state: PyTree) -> PyTree:
    """`state`, with copies of any NumPy arrays, which JAX might read after `train` returns."""

    def one(x: Any) -> Any:
        return x if isinstance(x, Array) else jax.device_put(owned(x))

    return (
        state
        if all(isinstance(x, Array) for x in jax.tree.leaves(state))
        else jax.tree.map(one, state)
    )


_copied = jax.jit(lambda tree: jax.tree.map(jnp.copy, tree))
_joined = jax.jit(lambda *trees: jax.tree.map(lambda *xs: jnp.concatenate(xs), *trees))
