"""The reference step, in each library: add, sample with weights, read every leaf, update.

As in an agent, the new priorities come from the sampled data, and the weights only reach the loss.
"""

import dataclasses
from typing import Any

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreplay
from benchmarks.common import peers
from benchmarks.common.data_shapes import errors, items
from benchmarks.common.peers import ALPHA, BETA
from benchmarks.common.timing import Contender, Step, looped, scanned

PROPORTIONAL, UNIFORM, RANK = (
    jaxreplay.Proportional(ALPHA),
    jaxreplay.Uniform(),
    jaxreplay.RankBased(),
)
_FILL = 2**14


def fill(add: Any, state: Any, capacity: int, items: Any = items) -> Any:
    chunk, add = jax.device_put(items(min(_FILL, capacity))), jax.jit(add, donate_argnums=0)
    for _ in range(0, capacity, _FILL):
        state = add(state, chunk)
    return state


def full_buffer(
    capacity: int, sampler: Any, items: Any = items, errors: Any = errors
) -> jaxreplay.Buffer:
    empty = jaxreplay.item_buffer(items(), capacity, sampler=sampler)
    return fill(lambda b, x: b.add(x, priority=errors(x)), empty, capacity, items)


@dataclasses.dataclass(frozen=True)
class Reference:
    capacity: int
    add: int = 64
    batch: int = 256
    members: int | None = None  # buffers under one vmap
    steps: int = 200
    items: Any = items
    errors: Any = errors

    def _scanned(self, step: Step, state: Any, steps: int | None = None) -> Contender:
        steps, members = steps or self.steps, self.members
        if members is None:
            return scanned(step, state, self.items(16, self.add), steps)
        return scanned(
            lambda state, new, key: jax.vmap(step)(state, new, jax.random.split(key, members)),
            jax.tree.map(lambda x: jnp.repeat(x[None], members, 0), state),
            self.items(16, members, self.add),
            steps,
        )

    def our_step(self, buffer: jaxreplay.Buffer, new: Any, key: Array) -> tuple[Any, Array]:
        buffer = buffer.add(new)
        batch = buffer.sample(key, self.batch, beta=BETA)
        error = self.errors(batch.data)
        return buffer.update_priorities(batch.index, error), (batch.weight * error).sum()

    def ours(self, sampler: Any, steps: int | None = None) -> Contender:
        full = full_buffer(self.capacity, sampler, self.items, self.errors)
        return self._scanned(self.our_step, full, steps)

    def flashbax_buffer(self, device: str | None) -> Any:
        """Prioritized with this `device` setting, or uniform."""
        options = {
            "max_length": self.capacity,
            "min_length": 1,
            "sample_batch_size": self.batch,
            "add_batches": True,
        }
        if device is None:
            return flashbax.make_item_buffer(**options)
        return peers.prioritized_flashbax(flashbax.make_prioritised_item_buffer, device, **options)

    def flashbax_step(self, device: str | None, ordered: bool = False) -> Step:
        """`ordered` makes the update wait for the weights, which spares XLA copies of the tree."""
        buffer = self.flashbax_buffer(device)

        def step(state: Any, new: Any, key: Array) -> tuple[Any, Array]:
            state = buffer.add(state, new)
            batch = buffer.sample(state, key)
            error = self.errors(batch.experience)
            if device is None:
                return state, error.sum()
            weights = peers.flashbax_weights(batch.probabilities)
            priorities = peers.flashbax_priorities(error)
            if ordered:
                priorities = jnp.where(weights >= 0, priorities, 0)
            state = buffer.set_priorities(state, batch.indices, priorities)
            return state, (weights * error).sum()

        return step

    def flashbax_state(self, device: str | None) -> Any:
        buffer = self.flashbax_buffer(device and "gpu")  # the states are alike; this fills faster
        return fill(
            buffer.add, buffer.init(jax.device_put(self.items())), self.capacity, self.items
        )

    def flashbax(self, device: str | None, ordered: bool = False) -> Contender:
        return self._scanned(self.flashbax_step(device, ordered), self.flashbax_state(device))

    def floor(self) -> Contender:
        """A bare ring write and a uniform gather."""

        def step(state: Any, new: Any, key: Array) -> tuple[Any, Array]:
            data, head = state
            rows = (head + jnp.arange(self.add)) % self.capacity
            data = jax.tree.map(lambda column, x: column.at[rows].set(x), data, new)
            drawn = jax.random.randint(key, (self.batch,), 0, self.capacity)
            error = errors(jax.tree.map(lambda column: column[drawn], data))
            return (data, (head + self.add) % self.capacity), error.sum()

        return self._scanned(step, (jax.device_put(items(self.capacity)), jnp.int32(0)))

    def sorting(self) -> Contender:
        """Nothing but the sort that ranks would otherwise take at each step."""

        def step(priorities: Array, _: Any, key: Array) -> tuple[Array, Array]:
            order = jnp.argsort(priorities)[: self.batch]
            return priorities.at[order].set(jax.random.uniform(key, order.shape)), order

        return self._scanned(step, jax.random.uniform(jax.random.key(0), (self.capacity,)), 1)

    def cpprb(self) -> Contender:
        import cpprb

        fields = {name: {"shape": x.shape or 1, "dtype": x.dtype} for name, x in items().items()}
        buffer, new = (
            cpprb.PrioritizedReplayBuffer(self.capacity, fields, alpha=ALPHA),
            items(self.add),
        )
        chunk = items(min(_FILL, self.capacity))
        for _ in range(0, self.capacity, _FILL):
            buffer.add(**chunk, priorities=np.abs(errors(chunk)))

        def step(_: int) -> None:
            buffer.add(**new)
            batch = buffer.sample(self.batch, beta=BETA)
            buffer.update_priorities(batch["indexes"], np.abs(errors(batch)))

        return looped(step, min(self.steps, 50))

    def _from_python(self, state: Any, add: Any, sample: Any, update: Any) -> Contender:
        """Three jitted calls a step, with NumPy items and errors. `sample` gives a triple."""
        add, update = (jax.jit(f, donate_argnums=0) for f in (add, update))
        sample, new, keys = (
            jax.jit(sample),
            items(self.add),
            list(jax.random.split(jax.random.key(0), 50)),
        )

        def step(i: int) -> Any:
            nonlocal state
            state = add(state, new)
            data, index, _ = sample(state, keys[i])
            state = update(state, index, errors({k: np.asarray(x) for k, x in data.items()}))
            return state

        return looped(step, len(keys))

    def ours_from_python(self) -> Contender:
        def sample(buffer: jaxreplay.Buffer, key: Array) -> Any:
            batch = buffer.sample(key, self.batch, beta=BETA)
            return batch.data, batch.index, batch.weight

        state = full_buffer(self.capacity, PROPORTIONAL)
        return self._from_python(state, jaxreplay.add, sample, jaxreplay.update_priorities)

    def flashbax_from_python(self, device: str) -> Contender:
        buffer = self.flashbax_buffer(device)

        def sample(state: Any, key: Array) -> Any:
            batch = buffer.sample(state, key)
            return batch.experience, batch.indices, peers.flashbax_weights(batch.probabilities)

        def update(state: Any, index: Array, error: Array) -> Any:
            return buffer.set_priorities(state, index, peers.flashbax_priorities(error))

        return self._from_python(self.flashbax_state(device), buffer.add, sample, update)
