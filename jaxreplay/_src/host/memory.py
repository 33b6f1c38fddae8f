"""The one mutable object."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import jax
import numpy as np
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.buffers.weights import Normalize
from jaxreplay._src.host import checkpoints, draws
from jaxreplay._src.host.intake import Intake
from jaxreplay._src.host.live import Live
from jaxreplay._src.host.owner import Owner
from jaxreplay._src.host.stores import open_store
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import cast, owned
from jaxreplay._src.records import Index, PyTree, no_attribute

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
        self._keys, opened = draws.Keys(seed), open_store(store)
        try:
            self._owner = Owner(opened, *opened.build(functools.partial(make, *args, **kwargs)))
        except BaseException:
            opened.close()  # A notebook keeps the traceback, and with it the folder, alive.
            raise
        self._intake, self._lock = Intake(self._owner), threading.RLock()
        self._loads = 0  # lets a recorder see that its episodes have gone
        signatures = (core.signature for core in self._owner.like._router.cores)
        self._n_step = min(getattr(x, "n_step", arguments.MAX_CAPACITY) for x in signatures)

    @property
    def added(self) -> int:
        """As a buffer's. It is counted on the host, so it is the cheapest gate for learning."""
        with self._lock:
            return self._owner.added

    @property
    def size(self) -> int:
        """How many examples can be drawn now. It waits for the device."""
        with self._lock:
            size = self._owner.ride((_sizing,), 0)
            return int(self._owner.read((Buffer.size.fget,)) if size is None else size)  # type: ignore[attr-defined]

    def __len__(self) -> int:
        return self.size

    def add(
        self, items: PyTree, *, priority: Any = None, mask: Any = None, pool: str | None = None
    ) -> None:
        """As `Buffer.add`. With one environment, a step may also come without that axis.

        The input is checked and copied now, and goes to the device with a later call.
        """
        with self._lock:
            self._intake.add(items, priority, mask, pool)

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
            self._n_step, batch_size, beta, normalize, gamma, n_step, transform
        )
        with self._lock:
            numbers = draws.numbers(self._keys, values)
            result = self._owner.ride((draws.sampling, options), numbers)
            result = result or self._owner.read((draws.draw, options), numbers)
            self._keys.drawn += 1
        return result[0]

    def update_priorities(self, index: Index, priorities: Any, *, mask: Any = None) -> None:
        """As `Buffer.update_priorities`. It does not wait for priorities that are on the device."""
        if mask is not None or not isinstance(index, Index):
            return self._forward("update_priorities", index, priorities, mask=mask)
        # The other checks need no values, so they are made once, while tracing.
        if not isinstance(priorities, Array):
            priorities = cast(priorities, np.dtype(np.float32), "priorities", may_overflow=True)
        names = map(owned, (index.slot, index.lap, index.pool))
        with self._lock:
            self._owner.write((_updated,), *names, priorities)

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

        With `store="device"` this is one compiled call, the waiting adds included. If it raises or
        is interrupted, the memory keeps its contents, and `state` is never donated.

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
        options, values = draws.request(self._n_step, batch_size, **sample_options)
        with self._lock:
            job = draws.training, step, updates, options
            if result := self._owner.ride(job, draws.numbers(self._keys, values), state):
                self._keys.drawn += updates
                return result
        results = []
        for _ in range(updates):
            with self._lock:
                batch, index = self._owner.read(
                    (draws.draw, options), draws.numbers(self._keys, values)
                )
                self._keys.drawn += 1
            state, priorities, aux = _learn(step, state, batch)
            if priorities is not None:
                # A failure of the learner must surface here, before it can spoil the buffer.
                self.update_priorities(index, jax.block_until_ready(priorities))
            results.append(aux)
        return state, _stacked(*results)

    def epoch(self, batch_size: int) -> Index:
        """As `Buffer.epoch`. Read minibatch `i` with `memory.get(index[i])`."""
        with self._lock:
            index = self._forward("epoch", draws.key_of(self._keys.words), batch_size)
            self._keys.drawn += 1
        return index

    def snapshot(self) -> Buffer:
        """A pure copy on the device, which later calls do not disturb."""
        with self._lock:
            return self._owner.store.move_out(self._flushed(), self._owner.columns)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an ordinary checkpoint, which `jaxreplay.load` and any `store` can open."""
        with self._lock:
            checkpoints.save(path, self._owner, {"keys_drawn": self._keys.drawn})

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the contents by a checkpoint's. If that fails, they stay as they were.

        Under the same `seed`, the batches go on as they would have in the memory that saved it.
        """
        with self._lock:
            notes = checkpoints.load(path, self._owner)
            self._keys.drawn = notes.get("keys_drawn", self._keys.drawn)
            self._loads += 1

    @property
    def pools(self) -> dict[str, Buffer]:
        """A mixture's pools, as snapshots."""
        self._mixture("pools")
        return self.snapshot().pools  # type: ignore[attr-defined]

    def with_pool(self, name: str, buffer: Buffer) -> None:
        """Replace a mixture's pool by a copy of a pure `buffer`."""
        self._mixture("with_pool").with_pool(name, buffer)
        position = self._owner.like._router.position(name)
        with self._lock:
            pool, columns = self._owner.store.move_in(buffer, position)
            self._owner.hold(self._flushed().with_pool(name, pool), columns)

    def __getattr__(self, name: str) -> Any:
        """The other operations are the buffer's own."""
        if name.startswith("_") or name not in self._operations():
            raise no_attribute(self, name, _OUR_NAMES)
        member = getattr(type(self._owner.like), name)
        if not isinstance(member, property):
            return functools.update_wrapper(functools.partial(self._forward, name), member)
        with self._lock:
            value = getattr(self._flushed(), name)
            return value.item() if isinstance(value, Array) else value

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._operations()})

    def __repr__(self) -> str:
        return f"ReplayMemory({self._owner.like!r}, store={self._owner.store!r}, size={self.size})"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a ReplayMemory cannot be copied or pickled. Use its snapshot or save.")

    def _operations(self) -> list[str]:
        return [x for x in dir(type(self._owner.like)) if x[0] != "_"]

    def _forward(self, name: str, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            live = self._flushed()._with(Live(self._owner))
            result = getattr(live, name)(*args, **kwargs)
        if isinstance(result, tuple) and isinstance(result[0], Buffer):
            return result[1]
        return None if isinstance(result, Buffer) else result

    def _flushed(self) -> Any:
        self._owner.flush()
        return self._owner.buffer

    def _mixture(self, name: str) -> Mixture:
        if not isinstance(self._owner.like, Mixture):
            raise no_attribute(self, name, {name: _OUR_NAMES["pools"]})
        return self._owner.like


def _sizing(buffer: Buffer, numbers: Array) -> tuple[Buffer, Array]:
    return buffer, buffer.size


def _updated(buffer: Buffer, slot: Array, lap: Array, pool: Any, priorities: Array) -> Buffer:
    return buffer.update_priorities(Index(slot, lap, pool), priorities)


_learn = jax.jit(draws.learn, static_argnums=0)
_stacked = jax.jit(draws.stacked)
