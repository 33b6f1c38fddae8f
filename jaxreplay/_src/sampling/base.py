"""The interface of a sampler: `Sampler` holds a user's options, and `Selector` the state."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.arrays import iota

if TYPE_CHECKING:
    from jaxreplay._src.sampling.prioritized import Offered, Prioritized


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

    @property
    def settings(self) -> dict[str, Any]:
        """For a checkpoint: the sampler's name under "sampler", and its static options, as JSON."""
        raise NotImplementedError

    def apply_changes(self, changes: Changes, offered: "Offered | None") -> Self:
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

    def with_options(self, options: Mapping[str, Any], population: Population) -> Self:
        """Take the checked values of those `options` that this selector has."""
        return self.replace(**{name: options[name] for name in self.options if name in options})

    def clear(self, where: Array) -> Self:
        """Close every slot if the scalar `where` is true."""
        return self

    @property
    def prioritized(self) -> "Prioritized | None":
        """The part of this selector that keeps priorities."""
        return None

    def with_prioritized(self, part: "Prioritized") -> "Selector":
        return part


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

    def _selector(self, population: Population, delayed_rows: int) -> Selector:
        """Check the options, and make the state for an empty buffer.

        `delayed_rows` is the number of rows if slots open some time after a write, and otherwise 0.
        The checks are not in `__post_init__`, which transformations call with placeholders.
        """
        raise NotImplementedError

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> "Sampler":
        """A sampler whose selector has these `settings`. It removes the entries that it uses."""
        names = (x.name for x in dataclasses.fields(cls))  # type: ignore[arg-type]
        return cls(**{name: settings.pop(name) for name in names if name in settings})


def _ours() -> dict[str, type[Sampler]]:
    return {x.__name__: x for x in Sampler.__subclasses__() if x.__module__.startswith("jaxreplay")}


def sampler_from_settings(settings: dict[str, Any]) -> Sampler:
    """The sampler that a checkpoint describes. Its entries are removed from `settings`."""
    return _ours()[settings.pop("sampler")]._from_settings(settings)


def check_sampler(sampler: Any) -> None:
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
