"""Draws in proportion to a mass, and the usual formula for that mass."""

import functools
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.sampling.prioritized import Prioritized
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.sum_tree import Tree, TreePair
from jaxreplay._src.xla.indexing import iota, take

# With 2**30 slots, the total is finite and the smallest probability is a normal float32.
MASS_FLOOR, MASS_CEILING = 1e-14, 1e14


@struct.dataclass
class Proportional(Sampler):
    """Draws example i with probability proportional to `(abs(priority_i) + epsilon) ** alpha`.

    That mass is kept between 1e-14 and 1e14, so that totals and weights stay finite, and priorities
    that are all 0 draw uniformly. From Schaul et al. 2016, "Prioritized Experience Replay".

    Attributes:
        alpha: 0 is uniform, 1 is fully proportional. May be traced.
        epsilon: Keeps an example with no error drawable.
        new_priority: What an example added without a priority gets: the largest `"seen"` since
            the last `clear`, starting from 1, or the largest now `"stored"`, which forgets a
            spike once it is updated or evicted. Those given in the same `add` count as seen.

    Example:
        >>> sampler = jaxreplay.Proportional(alpha=1.0, epsilon=0.0)
        >>> buffer = jaxreplay.item_buffer(0, 8, sampler=sampler)
        >>> buffer = buffer.add(jnp.array([10, 20]), priority=jnp.array([1.0, -3.0]))
        >>> buffer.top(2).probability.tolist()
        [0.75, 0.25]
    """

    alpha: float | Array = 0.6
    epsilon: float = struct.field(pytree_node=False, default=1e-6)
    new_priority: Literal["seen", "stored"] = struct.field(pytree_node=False, default="seen")

    def _config(self) -> SamplerConfig:
        if isinstance(self.epsilon, jax.core.Tracer):
            raise TypeError("epsilon must be a Python number, but it is traced.")
        arguments.real(self.epsilon, "epsilon")
        arguments.choice(self.new_priority, "new_priority", ("seen", "stored"))
        options = ("epsilon", float(self.epsilon)), ("new_priority", self.new_priority)
        return SamplerConfig("Proportional", options)

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        alpha, stored = arguments.real(self.alpha, "alpha"), self.new_priority == "stored"
        priorities, masses = (jnp.zeros(population.num_slots, jnp.float32) for _ in range(2))
        trees = TreePair(Tree.of(priorities, lax.max if stored else None), Tree.of(masses, lax.add))
        shared = Prioritized._initial(delayed_rows)
        return ProportionalSelector(*shared, trees, alpha, config.option("epsilon"))


def leaf_writes(changes: Changes, *values: Array) -> list[tuple[Array, ...]]:
    """The writes that give the opened slots their `values`, and the vacated ones zeros.

    Each write has its slots, and then an array for each of `values`. No slot is in both.
    """
    writes = [] if changes.opened is None else [(changes.opened, *values)]
    if (vacated := changes.vacated) is not None:
        writes.insert(0, (vacated, *[jnp.zeros(vacated.size, jnp.float32)] * len(values)))
    return writes


class ByMass(Prioritized):
    """Draws from a sum tree, in which a closed slot has the mass 0."""

    @property
    def _masses(self) -> Tree:
        raise NotImplementedError

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        slots, probability = self._masses.draw(noise, used)
        return slots, probability * population.size.astype(jnp.float32)

    def _ratio_of(self, mass: Array, population: Population) -> Array:
        total = jnp.maximum(self._masses.root, MASS_FLOOR)
        return mass / total * population.size.astype(jnp.float32)

    def ratio(self, slots: Array, population: Population) -> Array:
        return self._ratio_of(take(self._masses.leaves, slots), population)

    def least_ratio(self, population: Population) -> Array:
        masses = self._masses.leaves
        return self._ratio_of(jnp.where(masses > 0, masses, MASS_CEILING).min(), population)

    def top(self, k: int, population: Population) -> Array:
        slots = iota(population.num_slots)
        priorities = jnp.where(population.is_open(slots), self.priorities(slots), -1)
        best = lax.top_k(priorities, min(k, slots.size))[1]
        return jnp.pad(best, (0, k - best.size))


class ProportionalSelector(ByMass):
    trees: TreePair  # of the priorities, and of their masses
    alpha: Array  # float32[]
    epsilon: float = struct.field(pytree_node=False)

    @property
    def _masses(self) -> Tree:
        return self.trees.masses

    def _mass_of(self, priorities: Array) -> Array:
        mass = (priorities + self.epsilon) ** self.alpha
        return jnp.where(mass > MASS_FLOOR, jnp.minimum(mass, MASS_CEILING), MASS_FLOOR)

    def priorities(self, slots: Array) -> Array:
        return take(self.trees.values.leaves, slots)

    def _close_and_open(self, changes: Changes, priorities: Array | None) -> Self:
        values = jnp.zeros(0, jnp.float32) if priorities is None else priorities
        writes = leaf_writes(changes, values, self._mass_of(values))
        return self.replace(trees=self.trees.set(writes))

    def _update(self, slots: Array, priorities: Array) -> Self:
        return self.replace(trees=self.trees.set_to_largest(slots, priorities, self._mass_of))

    def _largest_stored(self) -> Array | None:
        return None if self.trees.values.combine is None else self.trees.values.root

    @property
    def options(self) -> dict[str, Any]:
        return {"alpha": functools.partial(arguments.real, name="alpha")}

    def with_options(self, options: Any, population: Population) -> Self:
        if "alpha" not in options:
            return self
        new = self.replace(alpha=options["alpha"])
        return new._with_priorities(self.trees.values, self._masses.leaves > 0)

    def _with_priorities(self, priorities: Tree, is_open: Array) -> Self:
        masses = jnp.where(is_open, self._mass_of(priorities.leaves[: is_open.size]), 0)
        return self.replace(trees=TreePair(priorities, Tree.of(masses, lax.add)))

    def clear(self, where: Array) -> Self:
        return super().clear(where).replace(trees=self.trees.clear(where))

    def export(self, population: Population) -> dict[str, Array]:
        priority = self.trees.values.leaves[: population.num_slots]
        return super().export(population) | {"alpha": self.alpha, "priority": priority}

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        new = super().restore(state, population).replace(alpha=state["alpha"])
        priorities = Tree.of(state["priority"], self.trees.values.combine)
        return new._with_priorities(priorities, population.is_open(iota(population.num_slots)))
