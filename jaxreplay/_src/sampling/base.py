"""The interface of a sampler: `Sampler` holds a user's options, and `Selector` the state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.codes import Offered
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.indexing import iota


class Selector(struct.PyTreeNode):
    """A sampler's state. It is told which slots open and close, and draws among the open ones.

    A slot's *ratio* is its probability times the number of open slots, so it is 1 under uniform
    draws. Its *baseline* is the ratio that it would have if each sampler drew uniformly among the
    examples that it can draw, in any shard. Its *bias*, which weights correct, is the ratio over
    the baseline.

    Arguments named `slots` are int32[n], and each is open or NOWHERE. Results for NOWHERE, and
    draws when there is nothing to draw, may be anything. `axis_name` names the shards, if any.
    """

    # What every selector defines

    def apply_changes(self, changes: Changes, offered: Offered | None) -> Self:
        """Close and open slots. The cost must not grow with the capacity."""
        raise NotImplementedError

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        """`noise.size` slots, and their ratios or a scalar for all.

        If `used` is given, only the first `used` draws count, and the caller shuffles them.
        """
        raise NotImplementedError

    def ratio(self, slots: Array, population: Population) -> Array:
        raise NotImplementedError

    def top(self, k: int, population: Population) -> Array:
        """The `k` slots of highest priority, in order."""
        raise NotImplementedError

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        """A selector with these settings and the exported `state`. It reads no array of `self`."""
        raise NotImplementedError

    # What a selector may override

    def export(self, population: Population) -> dict[str, Array]:
        """The logical content, by slot, from which `restore` can rebuild the rest."""
        return {}

    def support(self, population: Population) -> Array:
        """int32[]: how many of the open slots have a positive probability."""
        return population.size

    def can_draw(self, slots: Array, population: Population) -> Array | bool:
        """Which of `slots` have a positive probability."""
        return True

    def supply(self, population: Population, batch_size: int) -> Array:
        """int32[]: how many rows of a batch `draw` can fill."""
        return (self.support(population) > 0).astype(jnp.int32) * batch_size

    def baseline(self, slots: Array, population: Population, axis_name: str | None) -> Array:
        """The baselines of `slots` that can be drawn, or a scalar for all."""
        support = self.support(population)
        if axis_name is None and support is population.size:  # This spares a kernel.
            return jnp.ones((), jnp.float32)
        return population.size.astype(jnp.float32) / jnp.maximum(
            mean_of_shards(support, axis_name), 2.0**-20
        )

    def all_ratios(self, population: Population) -> Array:
        """float32[slots]: each slot's ratio, or 0 if it is closed."""
        slots = iota(population.num_slots)
        return jnp.where(population.is_open(slots), self.ratio(slots, population), 0)

    def least_ratio(self, population: Population) -> Array:
        """The least ratio that a draw can have."""
        raise NotImplementedError

    def least_bias(self, population: Population, axis_name: str | None) -> Array:
        """The least bias that a draw can have."""
        return self.least_ratio(population) / self.baseline(iota(1), population, axis_name)

    @property
    def options(self) -> Mapping[str, Callable[[Any], Any]]:
        """The options that can change later, each with the function that checks a new value."""
        return {}

    @property
    def option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.options}

    def with_options(self, options: Mapping[str, Any], population: Population) -> Self:
        """Take the checked values of those `options` that this selector has."""
        return self.replace(**{name: options[name] for name in self.options if name in options})

    def clear(self, where: Array) -> Self:
        """Close every slot if the scalar `where` is true."""
        return self

    # Priorities. These defaults ignore them, and `Prioritized` keeps them.

    def admit(
        self, priority: Array | None, wanted: Array, size: Array, axis_name: str | None
    ) -> tuple[Self, Offered | None]:
        """Check the priorities of a write's `wanted` inputs, and work out the default.

        `size` is the number of open slots before the write. Shards share the default.
        """
        return self, None

    def update(self, slots: Array, priorities: Array) -> Self:
        """Set the priorities that are finite. Count the others as rejected."""
        return self

    def assign(self, slots: Array, priorities: Array, states: PyTree) -> Self:
        """Treat distinct `slots` as if they had just opened with these priorities or states."""
        return self.update(slots, priorities)

    def priorities(self, slots: Array) -> Array:
        return jnp.ones(slots.shape, jnp.float32)

    def first_priorities(self, priorities: Array, states: PyTree) -> Array:
        """What `priorities` would report of new examples with these priorities or states."""
        return priorities

    def states(self, slots: Array) -> PyTree:
        """The user's own state of each example, if the selector keeps such."""
        return None

    @property
    def rejected(self) -> Array | int:
        """How many priorities were ignored because they were not finite."""
        return 0


def mean_of_shards(count: Array, axis_name: str | None) -> Array:
    count = count.astype(jnp.float32)
    return count if axis_name is None else lax.pmean(count, axis_name)


class Sampler:
    """The options of a sampler: the base of `Uniform`, `Proportional` and the others.

    It is for annotations, not for subclassing. For a rule of your own, see `Custom`.

    Example:
        >>> isinstance(jaxreplay.Uniform(), jaxreplay.Sampler)
        True
    """

    def _config(self) -> SamplerConfig:
        """The static options, checked.

        No check is in `__post_init__`, which transformations call with placeholders.
        """
        return SamplerConfig(type(self).__name__)

    @classmethod
    def _from_config(cls, config: SamplerConfig, values: Mapping[str, Any]) -> "Sampler":
        """The inverse of `_config`. The options that may be traced come from `values`, if there."""
        names = (field.name for field in dataclasses.fields(cls))  # type: ignore[arg-type]
        traced = {name: values[name] for name in names if name in values}
        return cls(**dict(config.options), **traced)

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        """Check the options that may be traced, and make the state for an empty buffer.

        `delayed_rows` is the number of rows if slots open some time after a write, and otherwise 0.
        """
        raise NotImplementedError


def _ours() -> dict[str, type[Sampler]]:
    return {x.__name__: x for x in Sampler.__subclasses__() if x.__module__.startswith("jaxreplay")}


def sampler_of(config: SamplerConfig, values: Mapping[str, Any]) -> Sampler:
    return _ours()[config.name]._from_config(config, values)


def config_of_sampler(sampler: Any) -> SamplerConfig:
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be jaxreplay.Uniform(), Proportional(), RankBased() or another of our "
            f"samplers, with the parentheses, got {sampler!r}."
        )
    if type(sampler) not in _ours().values():
        raise TypeError(
            f"subclasses of samplers are not supported, and {type(sampler).__name__} is one. Write "
            f"your rule as a jaxreplay.Custom, or a function that returns one of our samplers."
        )
    return sampler._config()
