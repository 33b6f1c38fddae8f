"""A priority rule of the user's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.config.samplers import Rule
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.base import Sampler, Selector
from jaxreplay._src.sampling.codes import decode, encode
from jaxreplay._src.sampling.prioritized import Prioritized
from jaxreplay._src.sampling.proportional import MASS_CEILING, MASS_FLOOR, ByMass, leaf_writes
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.sum_tree import Tree
from jaxreplay._src.structures.summaries import put_each, take_each
from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, take
from jaxreplay._src.xla.selects import zero_unless
from jaxreplay._src.xla.sums import count, saturating_add


@struct.dataclass
class Custom(Sampler):
    """Draws in proportion to a mass that you define, by three pure functions of one example.

    Each example has a state, which is any pytree of arrays of fixed shapes. **An example of mass 0
    is never drawn.** Other masses are kept between 1e-14 and 1e14. A negative or non-finite mass
    counts in `rejected_priorities`, and leaves the old state and mass, or 0 for a new example.
    The weights correct towards uniform draws among the examples of positive mass.

    Attributes:
        init: `(priority) -> state`, for an example that becomes drawable. The priority keeps its
            sign. If `add` was given none, it is the largest magnitude seen, starting from 1.
        update: `(state, priority, count) -> state`, once for each example that an
            `update_priorities` names. `count` is how many rows named it, and `priority` is the
            largest of theirs in magnitude, and the positive one in a tie.
        mass: `(state, params) -> float`. It is what `priorities`, `top` and `"lowest_priority"` go
            by, while `size` also counts the examples of mass 0.
        params: Any pytree of arrays, which may be traced. `with_sampler` changes it.

    Example:
        >>> twice = jaxreplay.Custom(
        ...     init=lambda priority: 0,
        ...     update=lambda uses, priority, count: uses + count,
        ...     mass=lambda uses, params: jnp.where(uses < 2, 1.0, 0.0))
        >>> buffer = jaxreplay.item_buffer(0, 4, sampler=twice).add(jnp.array([7, 8]))
        >>> buffer = buffer.update_priorities(buffer.index_of([0, 0]), jnp.ones(2))
        >>> buffer.sample(jax.random.key(0), 3).data.tolist()
        [8, 8, 8]
        >>> buffer.sampler_state(buffer.index_of([0, 1])).tolist()
        [2, 0]
    """

    init: Callable[[Array], PyTree] = struct.field(pytree_node=False)
    update: Callable[[PyTree, Array, Array], PyTree] = struct.field(pytree_node=False)
    mass: Callable[[PyTree, PyTree], Any] = struct.field(pytree_node=False)
    params: PyTree = None

    def _config(self) -> SamplerConfig:
        for name in "init", "update", "mass":
            if not callable(function := getattr(self, name)):
                raise TypeError(f"Custom's {name} must be a function, got {function!r}.")
        params = None if self.params is None else Spec.of(self.params, "params")
        state = self._state_spec(params and params.abstract())
        options = ("state", repr(state)), ("params", repr(params))
        rule = Rule(self.init, self.update, self.mass, state, params)
        return SamplerConfig("Custom", options, rule=rule)

    @classmethod
    def _from_config(cls, config: SamplerConfig, values: Mapping[str, Any]) -> Sampler:
        rule = config.rule
        assert rule is not None
        if "params" in values or rule.params is None:
            return cls(rule.init, rule.update, rule.mass, values.get("params"))
        return cls(rule.init, rule.update, rule.mass, rule.params.zeros())

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        rule = config.rule
        assert rule is not None
        params = rule.params and _checked_params(rule.params, self.params)
        masses = Tree.of(jnp.zeros(population.num_slots, jnp.float32), lax.add)
        states, positive = rule.state.zeros(population.num_slots), jnp.zeros((), jnp.int32)
        shared = Prioritized._initial(delayed_rows)
        return CustomSelector(*shared, states, masses, positive, params, rule)

    def _state_spec(self, params: PyTree) -> Spec:
        """Trace the three functions once, so that a fault in them shows before anything is held."""
        priority, uses = (jax.ShapeDtypeStruct((), x) for x in (jnp.float32, jnp.int32))
        spec = Spec.of(jax.eval_shape(self.init, priority), "what Custom's init returns")
        updated = jax.eval_shape(self.update, spec.abstract(), priority, uses)
        if (came := Spec.of(updated, "what Custom's update returns")) != spec:
            raise TypeError(
                f"Custom's update must return the structure, shapes and dtypes that init does, "
                f"{spec}, got {came}. A Python 0 is an integer, and 0.0 a float."
            )
        mass = jax.eval_shape(self.mass, spec.abstract(), params)
        if getattr(mass, "shape", None) != () or jnp.issubdtype(mass.dtype, jnp.complexfloating):
            raise TypeError(
                f"Custom's mass is for one example, and must return a real scalar, got {mass}."
            )
        return spec


def _checked_params(spec: Spec, params: PyTree) -> PyTree:
    params, axes = spec.conform(params, "params")
    if axes:
        raise ValueError(f"params has the extra leading axes {axes}. To sweep, use vmap.")
    return jax.tree.map(lambda x: jnp.array(lax.stop_gradient(x), x.dtype), params)


class CustomSelector(ByMass):
    by_slot: PyTree  # [slots, ...]: the examples' states
    masses: Tree
    num_positive: Array  # int32[]: how many masses are positive
    params: PyTree
    rule: Rule = struct.field(pytree_node=False)

    KEEPS_SIGN = True

    @property
    def _masses(self) -> Tree:
        return self.masses

    def states(self, slots: Array) -> PyTree:
        return take_each(self.by_slot, slots)

    def priorities(self, slots: Array) -> Array:
        return take(self.masses.leaves, slots)

    def support(self, population: Population) -> Array:
        return self.num_positive

    def can_draw(self, slots: Array, population: Population) -> Array:
        return self.priorities(slots) > 0

    def _mass_of(self, states: PyTree) -> tuple[Array, Array]:
        """The masses, and which are sound. The others are 0."""
        mass = lax.stop_gradient(jax.vmap(self.rule.mass, (0, None))(states, self.params))
        mass = mass if mass.dtype == jnp.float64 else mass.astype(jnp.float32)
        is_sound = jnp.isfinite(mass) & (mass >= 0)
        mass = jnp.where(is_sound & (mass > 0), jnp.clip(mass, MASS_FLOOR, MASS_CEILING), 0)
        return mass.astype(jnp.float32), is_sound

    def _judged(self, states: PyTree, counts: Array) -> tuple[Self, Array, Array]:
        """`_mass_of`, with the faults among those that `counts` marks counted as rejected."""
        mass, is_sound = self._mass_of(states)
        expect(is_sound | ~counts, "Custom's mass gave a negative, NaN or infinite value")
        num_rejected = saturating_add(self.num_rejected, count(counts & ~is_sound))
        return self.replace(num_rejected=num_rejected), mass, is_sound

    def _first_states(self, priorities: Array, states: PyTree) -> PyTree:
        return jax.vmap(self.rule.init)(priorities) if states is None else states

    def first_priorities(self, priorities: Array, states: PyTree) -> Array:
        return self._mass_of(self._first_states(priorities, states))[0]

    def assign(self, slots: Array, priorities: Array, states: PyTree) -> Self:
        return self._open(Changes(slots, slots), self._first_states(priorities, states))

    def _close_and_open(self, changes: Changes, priorities: Array | None) -> Self:
        if changes.opened is None or priorities is None:
            return self._set_masses(changes, jnp.zeros(0, jnp.float32))
        return self._open(changes, self._first_states(priorities, None))

    def _open(self, changes: Changes, states: PyTree) -> Self:
        slots = changes.opened
        assert slots is not None
        new, mass, _ = self._judged(states, slots != NOWHERE)
        new = new.replace(
            by_slot=put_each(self.by_slot, slots, states),
            num_positive=self.num_positive + count((slots != NOWHERE) & (mass > 0)),
        )
        return new._set_masses(changes, mass)

    def _set_masses(self, changes: Changes, masses: Array) -> Self:
        """Take away the masses of the closed slots, and give the opened ones these."""
        writes = leaf_writes(changes, masses)
        if changes.closed is None:
            return self.replace(masses=self.masses.set(writes))
        tree, old = self.masses.exchange(changes.closed, writes)
        return self.replace(masses=tree, num_positive=self.num_positive - count(old > 0))

    def _update(self, slots: Array, priorities: Array) -> Self:
        def revised(slots: Array, old: Array, largest: Array, uses: Array) -> tuple[Array, Self]:
            states = jax.vmap(self.rule.update)(self.states(slots), decode(largest), uses)
            new, mass, is_sound = self._judged(states, slots != NOWHERE)
            by_slot = put_each(self.by_slot, only(is_sound, slots), states)
            mass, named = jnp.where(is_sound, mass, old), slots != NOWHERE
            num_positive = self.num_positive + count(named & (mass > 0)) - count(named & (old > 0))
            return mass, new.replace(by_slot=by_slot, num_positive=num_positive)

        masses, new = self.masses.revise(slots, encode(priorities), revised)
        return new.replace(masses=masses)

    @property
    def options(self) -> dict[str, Any]:
        spec = self.rule.params
        return {} if spec is None else {"params": functools.partial(_checked_params, spec)}

    def with_options(self, options: Any, population: Population) -> Self:
        if "params" not in options or self.rule.params is None:
            return self
        is_open = population.is_open(iota(population.num_slots))
        new, mass, is_sound = self.replace(params=options["params"])._judged(self.by_slot, is_open)
        mass = jnp.where(is_open & is_sound, mass, self.masses.leaves[: is_open.size])
        return new._with_masses(mass)

    def _with_masses(self, masses: Array) -> Self:
        return self.replace(masses=Tree.of(masses, lax.add), num_positive=count(masses > 0))

    def clear(self, where: Array) -> Self:
        num_positive = jnp.where(where, 0, self.num_positive)
        return (
            super().clear(where).replace(masses=self.masses.clear(where), num_positive=num_positive)
        )

    def export(self, population: Population) -> dict[str, Array]:
        states = zero_unless(population.is_open(iota(population.num_slots)), self.by_slot)
        state = super().export(population) | {
            "priority": self.masses.leaves[: population.num_slots]
        }
        for name, tree in ("state", states), ("params", self.params):
            state |= {f"{name}-{i}": x for i, x in enumerate(jax.tree.leaves(tree)) if x.size}
        return state

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        def tree(name: str, spec: Spec, axes: tuple[int, ...]) -> PyTree:
            return spec.unflatten(
                jnp.zeros(axes + x.shape, x.dtype) if 0 in x.shape else state[f"{name}-{i}"]
                for i, x in enumerate(spec.leaves)
            )

        return (
            super()
            .restore(state, population)
            ._with_masses(state["priority"])
            .replace(
                by_slot=tree("state", self.rule.state, (population.num_slots,)),
                params=self.rule.params and tree("params", self.rule.params, ()),
            )
        )
