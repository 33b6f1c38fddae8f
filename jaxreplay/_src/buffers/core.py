"""What each operation means, for one table, one layout and one selector."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.buffers import checks
from jaxreplay._src.config import Config
from jaxreplay._src.inputs.row_functions import require_rowwise
from jaxreplay._src.inputs.spec import named_leaves, path_name
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.sampling.base import Selector
from jaxreplay._src.sampling.codes import Offered
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.storage.layout import Placement, ReadOptions
from jaxreplay._src.storage.table import Table
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.indexing import NOWHERE, iota, last_of_each, only
from jaxreplay._src.xla.selects import align, zero_unless
from jaxreplay._src.xla.sums import ceil_div, count, saturating_add, saturating_sum

_MAPPED_BYTES, _MAPPED_ROWS = 2**24, 2**12  # the most in one chunk of `map_data`


class Drawn(struct.PyTreeNode):
    """A batch before its data is read and its weights are known."""

    index: Index
    valid: Array
    probability: Array
    bias: Array  # what the weights correct, as `Selector` defines it; maybe a scalar for all rows


def _unflattened(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), tree)


class Core(struct.PyTreeNode):
    """Arguments are already checked, and an index is this core's own. It may have any shape."""

    table: Table
    layout: Any  # a Layout, of the class that the config implies
    selector: Selector
    added: Array  # int32[]. It must depend on no data, to stay unbatched under vmap.
    config: Config = struct.field(pytree_node=False)

    @property
    def axis_name(self) -> Any:
        return self.config.axis_name

    def as_shard(self, shards: int, axis_name: Any) -> Self:
        """This core, as one of so many along that axis of a mesh."""
        config = dataclasses.replace(self.config, shards=shards, axis_name=axis_name)
        return self.replace(config=config)

    # Writing

    def add(
        self,
        items: PyTree,
        priority: Array | None,
        mask: Array | None,
        envs: Array | None = None,
        is_real: Array | None = None,
    ) -> Self:
        """If `is_real` is given, the other rows are padding, and do not count in `added`."""
        shape = self.config.example.batch_axes(items)
        if 0 in shape:
            return self
        added = math.prod(shape) if is_real is None else count(is_real)
        wanted = jnp.broadcast_to(True if mask is None else mask, shape)
        if envs is not None:
            envs, added = self._own_envs(envs, added)
            wanted &= jnp.broadcast_to(envs != NOWHERE, shape)
        new, offered = self.admit(priority, wanted)
        if envs is None:
            placed = self.layout.place(items, shape, mask, self.first_priorities(offered))
        else:
            placed = self.layout.place_in(envs, items, shape, wanted)
        return new.replace(added=saturating_add(self.added, added)).adopt(placed, offered)

    def _own_envs(self, envs: Array, added: Array | int) -> tuple[Array, Array | int]:
        """Every shard gets such an add whole. It takes its own lanes, and the first counts it."""
        lanes = self.config.num_envs
        if self.axis_name is not None:
            shard = lax.axis_index(self.axis_name)
            envs, added = envs - shard * lanes, jnp.where(shard == 0, jnp.int32(added), 0)
        envs = only((envs >= 0) & (envs < lanes), envs)
        return envs if envs.size == 1 else last_of_each(envs), added

    def end_episodes(self, final_obs: PyTree, where: Array) -> Self:
        if not self.config.tracks_episodes:  # such as one pool of a mixture
            return self
        new, offered = self.admit(None, jnp.ones(1, bool))
        return new.adopt(self.layout.end_episodes(where, final_obs), offered)

    def admit(self, priority: Array | None, wanted: Array) -> tuple[Self, Offered | None]:
        """Begin a write: check the priorities of its `wanted` inputs, and work out the default."""
        selector, offered = self.selector.admit(priority, wanted, self.size, self.axis_name)
        return self.replace(selector=selector), offered

    def first_priorities(self, offered: Offered | None, states: PyTree = None) -> Array | None:
        return offered and self.selector.first_priorities(offered.priorities, states)

    def adopt(self, placed: Placement, offered: Offered | None) -> Self:
        """Finish a write: store the rows, and tell the selector which slots closed and opened."""
        table = self.table if placed.rows is None else self.table.write(placed.rows, placed.data)
        selector = self.selector.apply_changes(placed.changes, offered)
        return self.replace(table=table, layout=placed.layout, selector=selector)

    def update_priorities(self, index: Index, priorities: Array, mask: Array | None) -> Self:
        if priorities.size == 0 or not self.config.has_priorities:
            return self
        if mask is not None:
            index = index.replace(slot=jnp.where(mask, index.slot, -1))
        slots = self._open_slots(index).ravel()
        selector = self.selector.update(slots, priorities.ravel())
        layout = self.layout.reprioritized(slots, selector.priorities)
        return self.replace(layout=layout, selector=selector)

    def update_data(
        self, index: Index, values: dict[str, Array], mask: Array | None, sums: bool
    ) -> Self:
        if index.slot.size == 0:
            return self
        rows = self.rows(index)
        rows = rows if mask is None else only(align(mask, rows), rows)
        return self.rewrite(values, rows.ravel(), "sum" if sums else "last")

    def rewrite(self, values: dict[str, Array], rows: Array, combine: str | None = None) -> Self:
        """Write `values`, by their paths, to flat `rows`. With `combine`, those may repeat."""
        data = self.table.spec.unflatten(values.get(x.path) for x in self.table.spec.leaves)
        distinct, sums = rows if combine is None else last_of_each(rows), combine == "sum"
        table = self.table.accumulate(rows, data) if sums else self.table.write(distinct, data)
        return self.replace(table=table, layout=self.layout.rewritten(distinct, table, values))

    def mapped(self, rows: Array, args: tuple[Any, ...], fn: Any) -> tuple[dict[str, Array], Array]:
        """What `fn` makes of the items or steps in flat `rows`, as the arguments of `rewrite`."""
        steps, is_step = self.layout.steps(self.table, rows)
        require_rowwise(fn, steps, args)
        # As in `steps.replace(reward=...)`, the function may hand back leaves that it left alone.
        same = dict(named_leaves(steps))
        values = jax.tree.map_with_path(
            lambda path, x: None if x is same.get(path_name(path)) else x, fn(steps, *args)
        )
        name, axes = "what map_data's function returns", "those of the chunk that it was given"
        return checks.new_values(self.config, values, rows.shape, name, axes), only(is_step, rows)

    def map_data(self, args: tuple[Any, ...], fn: Any) -> Self:
        chunks = ceil_div(self.config.capacity * self.config.example_bytes, _MAPPED_BYTES)
        chunks = min(
            max(chunks, ceil_div(self.config.capacity, _MAPPED_ROWS)), self.config.capacity
        )
        size = ceil_div(self.config.capacity, chunks)

        def one(core: Self, start: Array) -> tuple[Self, None]:
            rows = start + iota(size)
            return core.rewrite(*core.mapped(rows, args, fn)), None

        starts = self.layout.in_turn(iota(chunks) * size)
        return lax.scan(one, self, starts)[0]

    def with_options(self, options: dict[str, Any]) -> Self:
        selector, layout = self.selector.with_options(options, self.layout.population), self.layout
        if "params" in options:  # They change the priorities.
            slots = iota(layout.num_slots)
            layout = layout.reprioritized(only(layout.is_open(slots), slots), selector.priorities)
        return self.replace(selector=selector, layout=layout)

    def clear(self, where: Array) -> Self:
        where = self.layout.in_turn(where.astype(jnp.int32)) != 0
        return self.replace(layout=self.layout.clear(where), selector=self.selector.clear(where))

    def drop_oldest(self, oldest: Index) -> Self:
        slots = self._open_slots(oldest)
        selector = self.selector.apply_changes(Changes(closed=slots, vacated=slots), None)
        return self.replace(layout=self.layout.drop_oldest(oldest.slot.size), selector=selector)

    def after(self, reads: PyTree) -> Self:
        """The same core, whose next write XLA schedules after `reads`."""
        return self.replace(layout=self.layout.after(reads))

    # Naming examples

    def _is_open(self, slots: Array) -> Array:
        return (slots >= 0) & (slots < self.layout.num_slots) & self.layout.is_open(slots)

    def _open_slots(self, index: Index) -> Array:
        """The slots of the examples that are still drawable, and NOWHERE for the others."""
        slots = jnp.asarray(index.slot, jnp.int32)
        return only(self._is_open(slots) & (self.layout.lap(slots) == index.lap), slots)

    def _name(self, slots: Array, valid: Array) -> Index:
        return Index(jnp.where(valid, slots, -1), jnp.where(valid, self.layout.lap(slots), 0))

    def rows(self, index: Index) -> Array:
        """The rows that belong to each example, along a new last axis, or NOWHERE."""
        rows = self.layout.rows(self._open_slots(index).ravel())
        return rows.reshape(*index.slot.shape, math.prod(rows.shape[1:]))

    def index_of(self, index: Index) -> Index:
        return self._name(index.slot, self._is_open(index.slot))

    def index_at(self, age: Array, env: Array) -> Index:
        slots = self.layout.slot_at(env, age)
        return self._name(slots, self._is_open(slots))

    def shift(self, index: Index, offset: Array) -> Index:
        offset = jnp.broadcast_to(offset, offset.shape or index.slot.shape)
        slots, far = align(self._open_slots(index), offset), self.layout.ring.length
        age = self.layout.age(slots) - jnp.clip(offset, -far, far)
        env = jnp.broadcast_to(self.layout.locate(slots)[0], age.shape)
        return self.index_at(jnp.where(slots == NOWHERE, -1, age), env)

    def everything(self) -> Index:
        slots = iota(self.layout.num_slots)
        return self._name(slots, self.layout.is_open(slots))

    def top(self, k: int) -> Index:
        return self._name(self.selector.top(k, self.layout.population), iota(k) < self.size)

    def oldest(self, n: int) -> Index:
        slots = self.layout.oldest(n)
        return self._name(slots, slots != NOWHERE)

    # Reading

    @property
    def size(self) -> Array:
        return self.layout.size

    def age(self, index: Index) -> Array:
        slots = self._open_slots(index)
        return jnp.where(slots != NOWHERE, self.layout.age(slots), -1)

    def priorities(self, index: Index) -> Array:
        slots = self._open_slots(index).ravel()
        priorities = jnp.where(slots != NOWHERE, self.selector.priorities(slots), 0)
        return priorities.reshape(index.slot.shape)

    def sampler_state(self, index: Index) -> PyTree:
        slots = self._open_slots(index).ravel()
        states = zero_unless(slots != NOWHERE, self.selector.states(slots))
        return _unflattened(states, index.slot.shape)

    @property
    def rejected(self) -> Array:
        rejected: Any = self.selector.rejected
        return rejected if self.config.has_priorities else 0 * self.added

    def contents(self) -> tuple[PyTree, Array]:
        return self.layout.contents(self.table)

    def steps_left(self, index: Index) -> Array:
        slots = self._open_slots(index)
        return jnp.where(slots != NOWHERE, self.layout.steps_left(*self.layout.locate(slots)), 0)

    def unpadded_frames(self, index: Index) -> Array:
        return self.layout.view.unpadded_frames(self.layout, *self.layout.locate(index.slot))

    def ahead(self, index: Index, offset: Array) -> Batch:
        offset = jnp.broadcast_to(offset, offset.shape or index.slot.shape)
        lanes, left = self.layout, align(self.steps_left(index), offset)
        slots = align(self._open_slots(index), offset)
        valid = (slots != NOWHERE) & (offset >= 0) & (offset <= left)
        env, at = lanes.locate(jnp.where(valid, slots, 0))
        at = lanes.ring.wrap(at + jnp.where(valid, offset, 0))
        steps = lanes.view.step(lanes, self.table, env.ravel(), at.ravel(), valid.ravel())
        later = self.get(self._name(lanes.row(env, at), valid))
        steps = _unflattened(steps, valid.shape)
        return later.replace(data=steps, weight=valid.astype(jnp.float32), valid=valid)

    def around(self, index: Index, before: int, length: int) -> Batch:
        lanes, slots = self.layout, self._open_slots(index).ravel()
        valid, offsets = slots != NOWHERE, iota(before + length) - before
        env, at = lanes.locate(jnp.where(valid, slots, 0))
        steps = lanes.view.around(lanes, self.table, env, at, valid, offsets)
        data, in_episode = _unflattened(steps, (*index.slot.shape, offsets.size))
        return self.get(index).replace(data=data, in_episode=in_episode)

    def episode_starts(self, index: Index) -> Array:
        slots = self._open_slots(index).ravel()
        starts = self.layout.view.episode_starts(self.layout, *self.layout.locate(slots))
        return _unflattened((slots != NOWHERE)[:, None] & starts, index.slot.shape)

    def get(self, index: Index) -> Batch:
        slots = self._open_slots(index).ravel()
        valid = slots != NOWHERE
        ratio = self.selector.ratio(slots, self.layout.population)
        flat = self.batch(self._drawn(slots, valid, ratio, jnp.ones_like(ratio)), ReadOptions())
        return _unflattened(flat, index.slot.shape)

    def batch(self, draw: Drawn, options: ReadOptions) -> Batch:
        """The examples of a flat draw, with weight 1."""
        valid = draw.valid
        data, in_episode = self.layout.read(
            self.table, jnp.maximum(draw.index.slot, 0), valid, options
        )
        weight = valid.astype(jnp.float32)
        given = jax.tree.map(lambda x: jnp.broadcast_to(x, valid.shape), options)
        return Batch(data, draw.index, draw.probability, weight, valid, in_episode, *given)

    # Sampling

    def supply(self, batch_size: int) -> Array:
        return self.selector.supply(self.layout.population, batch_size)

    def draw(self, key: Array, batch_size: int, used: Array | None = None) -> Drawn:
        """Fill the first `used` places of a batch, or as many as can be."""
        population = self.layout.population
        slots, ratio = self.selector.draw(Noise.of(key, batch_size), population, used)
        bias = jnp.ones((), jnp.float32)
        if self._is_biased:
            bias = ratio / self.selector.baseline(slots, population, self.axis_name)
            bias *= self._filled_beside_other_shards(batch_size)
        if used is None:
            used, ratio = self.supply(batch_size), ratio * self._filled(population, batch_size)
        return self._drawn(slots, iota(batch_size) < used, ratio, bias)

    def least_bias(self, batch_size: int) -> Array:
        """The least bias that `draw` can give; infinite if it can give nothing."""
        least = jnp.ones((), jnp.float32)
        if self._is_biased:
            least = self.selector.least_bias(self.layout.population, self.axis_name)
            least *= self._filled_beside_other_shards(batch_size)
        return jnp.where(self.supply(1) > 0, least, jnp.inf)

    @property
    def _is_biased(self) -> bool:
        return self.config.has_priorities or self.axis_name is not None

    def _filled(self, population: Population, batch_size: int) -> Array:
        """The valid share of a batch. Probabilities count its invalid places too."""
        supply = self.selector.supply(population, batch_size)
        return jnp.where(supply == batch_size, 1, supply.astype(jnp.float32) / batch_size)

    def _filled_beside_other_shards(self, batch_size: int) -> Array | int:
        """Without replacement, a small shard fills less of its rows than one whole buffer would."""
        if self.axis_name is None:
            return 1
        own, shards = self.layout.population, lax.psum(1, self.axis_name)
        total = lax.psum(jnp.minimum(own.size, batch_size * shards), self.axis_name)
        whole = self._filled(own._replace(size=total), batch_size * shards)
        return self._filled(own, batch_size) / jnp.where(whole > 0, whole, 1)

    def _drawn(self, slots: Array, valid: Array, ratio: Array, bias: Array) -> Drawn:
        probability = ratio / jnp.maximum(self.size, 1).astype(jnp.float32)
        return Drawn(self._name(slots, valid), valid, jnp.where(valid, probability, 0), bias)

    @property
    def default_priority(self) -> Array:
        """What an example that is added without a priority gets."""
        _, offered = self.admit(None, jnp.ones(1, bool))
        return jnp.ones((), jnp.float32) if offered is None else offered.default

    # Checkpoints. The table's rows go separately, since they may be too large to copy.

    def export(self) -> dict[str, Array]:
        """The logical content, under the names that a checkpoint gives its arrays."""
        storage = self.layout.export() | {"added": self.added}
        parts = {"storage": storage, "sampler": self.selector.export(self.layout.population)}
        return {f"{part}-{name}": x for part, state in parts.items() for name, x in state.items()}

    def restore(self, state: dict[str, Array]) -> Self:
        """A core without a table, from the exported `state`. It reads no array of `self`."""
        storage, sampler = (
            {name.removeprefix(part): x for name, x in state.items() if name.startswith(part)}
            for part in ("storage-", "sampler-")
        )
        layout = self.layout.restore(storage)
        selector = self.selector.restore(sampler, layout.population)
        added = storage.get("added", saturating_sum(layout.ring.written.ravel(), [0]))
        return self.replace(table=None, layout=layout, selector=selector, added=added)
