"""The interfaces of a sampler: the options that users pass, and the state that they make."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise

NOT_GIVEN = -1.0


class Offered(NamedTuple):
    """The priorities of one write."""

    given: Array  # float32[inputs]: magnitudes, or NOT_GIVEN
    default: Array  # float32[]

    @property
    def priorities(self) -> Array:
        return jnp.where(self.given == NOT_GIVEN, self.default, self.given)


class Selector(struct.PyTreeNode):
    """A sampler's state. It hears which slots open and close, and draws among the open ones.

    Slots that it is given are open or NOWHERE; results for NOWHERE, and draws from an empty
    population, may be anything. A slot's *ratio* is its probability times the population's size.
    The defaults are those of a sampler that treats all examples alike.
    """

    @property
    def sampler(self) -> "Sampler":
        """The options that would make this selector."""
        raise NotImplementedError

    def admit(self, priority: Any, wanted: Array, size: Array, axis: Any) -> tuple[Self, Any]:
        """Check the priorities of a write's `wanted` inputs. The result goes on to `follow`.

        `size` is the population's before the write. The default is shared along the mesh `axis`.
        """
        return self, None

    def follow(self, changes: Changes, offered: Any) -> Self:
        """Close and open slots."""
        raise NotImplementedError

    def update(self, slots: Array, priorities: Array, lost: Array) -> Self:
        """Set priorities, and count `lost` more as rejected."""
        return self

    def with_alpha(self, alpha: Array) -> Self:
        return self

    def clear(self, where: Array) -> Self:
        return self

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        """`noise.size` slots, and their ratios or one for all. Only the first `used` count."""
        raise NotImplementedError

    def supply(self, population: Population, batch_size: int) -> Array:
        """How much of a batch `draw` can fill."""
        return (population.size > 0).astype(jnp.int32) * batch_size

    def ratio(self, slots: Array, population: Population) -> Array:
        return jnp.ones(slots.shape, jnp.float32)

    def ratios(self, is_open: Array, population: Population) -> Array:
        """Those of all open slots, in any order, among zeros."""
        return is_open.astype(jnp.float32)

    def least_ratio(self, population: Population) -> Array:
        return jnp.ones((), jnp.float32)

    def priorities(self, slots: Array) -> Array:
        return jnp.ones(slots.shape, jnp.float32)

    def top(self, k: int, population: Population) -> Array:
        """The `k` slots of highest priority, in order."""
        raise NotImplementedError

    @property
    def rejected(self) -> Array | int:
        return 0

    def export(self, is_open: Array) -> dict[str, Array]:
        """The logical content, by slot, from which `restore` can rebuild the rest."""
        return {}

    def restore(self, state: dict[str, Array], is_open: Array, population: Population) -> Self:
        """A selector with these settings and the exported `state`. Reads no array of `self`."""
        raise NotImplementedError


class Sampler:
    """The options of a sampler: the base of `Uniform`, `Proportional` and `RankBased`.

    It is for annotations, not for subclassing.

    Example:
        >>> isinstance(jaxreplay.Uniform(), jaxreplay.Sampler)
        True
    """

    def _selector(self, num_slots: int, population: Population, delayed: int) -> Selector:
        """Check the options, and make the state for an empty buffer.

        `delayed` is the number of rows, if slots open some time after a write, and otherwise 0.
        The checks are not in `__post_init__`, which transformations call with anything.
        """
        raise NotImplementedError
