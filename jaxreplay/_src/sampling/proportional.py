"""Proportional prioritization."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.inputs import arguments
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.sampling.prioritized import Prioritized, Ranking
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.sum_tree import Tree
from jaxreplay._src.xla.arrays import put, take
from jaxreplay._src.xla.fusion import once_if, together
from jaxreplay._src.xla.ordering import after, touch

# With 2**30 slots, the total is finite and the smallest probability is a normal float32.
MASS_FLOOR, MASS_CEILING = 1e-14, 1e14


@struct.dataclass
class Proportional(Sampler):
    """Draws example i with probability proportional to `(abs(priority_i) + epsilon) ** alpha`.

    That mass is kept between 1e-14 and 1e14. From Schaul et al. 2016, "Prioritized Experience
    Replay".

    Attributes:
        alpha: 0 is uniform, 1 is fully proportional. May be traced.
        epsilon: Keeps an example with no error drawable.
        new_priority: What an example added without a priority gets: the largest `"seen"` since
            the last `clear`, starting from 1, or the largest now `"stored"`, which forgets a
            spike once it is updated or evicted.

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

    def _selector(self, num_slots: int, population: Population, delayed: int) -> Selector:
        arguments.real(self.alpha, "alpha")
        if isinstance(self.epsilon, jax.core.Tracer):
            raise TypeError("epsilon must be a Python number, but it is traced.")
        arguments.real(self.epsilon, "epsilon")
        arguments.choice(self.new_priority, "new_priority", ("seen", "stored"))
        alpha, zeros = jnp.array(self.alpha, jnp.float32), jnp.zeros(num_slots, jnp.float32)
        priority = Tree.of(zeros, lax.max if self.new_priority == "stored" else None)
        mass = Tree.of(jnp.zeros_like(zeros), lax.add)
        return Prioritized.over(Masses(priority, mass, alpha, float(self.epsilon)), delayed)


class Masses(Ranking):
    """Both trees hold 0 for a closed slot."""

    priority: Tree
    mass: Tree
    alpha: Array  # float32[]
    epsilon: float = struct.field(pytree_node=False)

    @property
    def sampler(self) -> Sampler:
        stored = self.priority.combine is not None
        return Proportional(self.alpha, self.epsilon, "stored" if stored else "seen")

    def _mass(self, priorities: Array) -> Array:
        mass = (priorities + self.epsilon) ** self.alpha
        return jnp.where(mass > MASS_FLOOR, jnp.minimum(mass, MASS_CEILING), MASS_FLOOR)

    def _after_last_write(self, value: Array) -> Array:
        """`value`, unchanged, but dependent on each tree's top level.

        XLA then finishes the previous update first, and can write in place.
        """
        trees = (tree for tree in (self.priority, self.mass) if len(tree.levels) > 1)
        return after(value, [tree.levels[-1] for tree in trees])

    def _with_leaves(self, priority: Array, mass: Array, changed: Array) -> Self:
        return self.replace(
            priority=self.priority.with_leaves(priority, changed),
            mass=self.mass.with_leaves(mass, changed),
        )

    def follow(self, changes: Changes, priorities: Array | None) -> Self:
        priority, mass, changed = self.priority.leaves, self.mass.leaves, []
        if changes.closed is not None and not changes.reused:
            closed = self._after_last_write(changes.closed)
            priority, mass = (put(x, closed, 0) for x in (priority, mass))
            changed.append(closed)
        if changes.opened is not None and priorities is not None:
            opened = self._after_last_write(changes.opened)
            priority = put(priority, opened, priorities)
            mass = put(mass, opened, self._mass(priorities))
            changed.append(opened)
        return self._with_leaves(priority, mass, jnp.concatenate(changed)) if changed else self

    def update(self, slots: Array, priorities: Array) -> Self:
        slots, priorities = together(self._after_last_write(slots), priorities)
        # Duplicates settle on their maximum and then all write the same mass, in any order.
        zeroed = put(self.priority.leaves, slots, 0)
        priority = put(zeroed, slots, priorities, lax.scatter_max)
        slots, priorities = together(slots, take(priority, slots))
        new = self.replace(mass=touch(self.mass, slots))
        return new._with_leaves(
            priority, put(new.mass.leaves, slots, self._mass(priorities)), slots
        )

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        slots, probability = self.mass.draw(noise, used)
        return slots, probability * population.size.astype(jnp.float32)

    def _ratio(self, mass: Array, population: Population) -> Array:
        return mass / self.mass.root * population.size.astype(jnp.float32)

    def ratio(self, slots: Array, population: Population) -> Array:
        return self._ratio(take(self.mass.leaves, slots), population)

    def ratios(self, is_open: Array, population: Population) -> Array:
        return self._ratio(self.mass.leaves, population)

    def least_ratio(self, population: Population) -> Array:
        mass = self.mass.leaves
        return self._ratio(jnp.where(mass > 0, mass, MASS_CEILING).min(), population)

    def priorities(self, slots: Array) -> Array:
        return take(self.priority.leaves, slots)

    def top(self, k: int, population: Population) -> Array:
        priority = jnp.where(self.mass.leaves > 0, self.priority.leaves, -1)
        slots = lax.top_k(priority, min(k, priority.size))[1]
        return jnp.pad(slots, (0, k - slots.size))

    def largest_stored(self) -> Array | None:
        return None if self.priority.combine is None else self.priority.root

    def _rebuilt(self, priority: Tree, is_open: Array) -> Self:
        mass = jnp.where(is_open, self._mass(priority.leaves[: is_open.size]), 0)
        return self.replace(priority=priority, mass=Tree.of(mass, lax.add))

    def with_alpha(self, alpha: Array) -> Self:
        return self.replace(alpha=alpha)._rebuilt(self.priority, self.mass.leaves > 0)

    def clear(self, where: Array) -> Self:
        # Times 0, in place: XLA would share fresh zeros by copying.
        trees = self.priority, self.mass
        priority, mass = once_if(where, lambda t: jax.tree.map(lambda x: x * 0, t), trees)
        return self.replace(priority=priority, mass=mass)

    def export(self, is_open: Array) -> dict[str, Array]:
        return {"alpha": self.alpha, "priority": self.priority.leaves[: is_open.size]}

    def restore(self, state: dict[str, Array], is_open: Array) -> Self:
        priority = Tree.of(state["priority"], self.priority.combine)
        return self.replace(alpha=state["alpha"])._rebuilt(priority, is_open)
