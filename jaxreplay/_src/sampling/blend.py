"""Several samplers over one storage."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxreplay._src.config import SamplerConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.records import PyTree
from jaxreplay._src.sampling.base import (
    Sampler,
    Selector,
    config_of_sampler,
    mean_of_shards,
    sampler_of,
)
from jaxreplay._src.sampling.codes import Offered
from jaxreplay._src.sampling.prioritized import Prioritized
from jaxreplay._src.sampling.recent import Recent
from jaxreplay._src.sampling.uniform import Uniform
from jaxreplay._src.slots import Changes, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.structures.shares import allot, expected_rows, interleaving
from jaxreplay._src.xla.indexing import iota, take


@struct.dataclass
class Blend(Sampler):
    """Several samplers over one storage, each of which fills a share of every batch.

    An example's probability is the sum of its probabilities under the members, by their shares,
    whichever of them drew it. The weights correct for priorities, and leave each member its share.

    Attributes:
        members: Pairs of a share and a sampler. Shares are relative, and may be traced. If a member
            has nothing to draw, the others take its share. At most one member is a `Recent`, and
            at most one keeps priorities, which the updates of all rows reach.

    Example:
        >>> sampler = jaxreplay.Blend([(0.5, jaxreplay.Uniform()), (0.5, jaxreplay.Recent(1))])
        >>> buffer = jaxreplay.item_buffer(0, 4, sampler=sampler).add(jnp.arange(4))
        >>> buffer.peek(4).probability.tolist()
        [0.125, 0.125, 0.125, 0.625]
    """

    members: Sequence[tuple[Any, Sampler]]

    def _config(self) -> SamplerConfig:
        pairs = self.members if isinstance(self.members, Sequence) else ()
        if not pairs or not all(isinstance(x, Sequence) and len(x) == 2 for x in pairs):
            raise TypeError(
                f"Blend takes a list of (share, sampler) pairs, such as [(0.9, Proportional()), "
                f"(0.1, Uniform())], got {self.members!r}."
            )
        samplers = [sampler for _, sampler in pairs]
        members = tuple(map(config_of_sampler, samplers))
        for sampler in samplers:
            if isinstance(sampler, Blend):
                raise ValueError("a Blend cannot hold a Blend. List all the members in one.")
            if isinstance(sampler, Uniform) and sampler.replace is False:
                raise ValueError(
                    "a Blend cannot hold Uniform(replace=False), since another member could draw "
                    "the same example. Use Uniform()."
                )
        if sum(isinstance(x, Recent) for x in samplers) > 1:
            raise ValueError("a Blend takes at most one Recent. Use a mixture of two buffers.")
        if sum(x.has_priorities for x in members) > 1:
            raise ValueError(
                "a Blend takes at most one sampler that keeps priorities. Join two rules in a "
                "Custom, or use a mixture of two buffers."
            )
        return SamplerConfig("Blend", members=members)

    @classmethod
    def _from_config(cls, config: SamplerConfig, values: Mapping[str, Any]) -> Sampler:
        members, shares = [sampler_of(x, values) for x in config.members], values.get("shares", 1)
        shares = np.moveaxis(shares, -1, 0).tolist() if np.ndim(shares) else [shares] * len(members)
        return cls(list(zip(shares, members, strict=True)))

    def _selector(
        self, config: SamplerConfig, population: Population, delayed_rows: int
    ) -> Selector:
        shares, samplers = zip(*self.members, strict=True)
        pairs = zip(samplers, config.members, strict=True)
        members = tuple(x._selector(own, population, delayed_rows) for x, own in pairs)
        return BlendSelector(members, _checked_shares(len(members), shares))


def _checked_shares(members: int, shares: Any) -> Array:
    is_list = isinstance(shares, Sequence) or getattr(shares, "ndim", 0) == 1
    if not is_list or len(shares) != members:
        raise ValueError(
            f"shares must be a list of {members}, one for each member, got {shares!r}."
        )
    return arguments.shares(dict(enumerate(shares)))


class BlendSelector(Selector):
    members: tuple[Selector, ...]
    shares: Array  # float32[members]

    def _each(self, change: Callable[[Selector], Selector]) -> Self:
        return self.replace(members=tuple(map(change, self.members)))

    def apply_changes(self, changes: Changes, offered: Offered | None) -> Self:
        return self._each(lambda member: member.apply_changes(changes, offered))

    def _supplies(self, population: Population, batch_size: int) -> Array:
        return jnp.stack([x.supply(population, batch_size) for x in self.members])

    def supply(self, population: Population, batch_size: int) -> Array:
        return self._supplies(population, batch_size).max()

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        n, supplies = noise.size, self._supplies(population, noise.size)
        counts = allot(noise.uniform(0)[0], self.shares, supplies, n if used is None else used)
        draws = [x.draw(noise.fork(i), population, counts[i]) for i, x in enumerate(self.members)]
        _, picks = interleaving(counts, noise.permutation() if used is None else iota(n))
        slots = take(jnp.concatenate([slots for slots, _ in draws]), picks)
        return slots, self.ratio(slots, population)

    def ratio(self, slots: Array, population: Population) -> Array:
        shares = expected_rows(self.shares, self._supplies(population, 1), 1)
        ratios = (shares[i] * x.ratio(slots, population) for i, x in enumerate(self.members))
        return functools.reduce(jnp.add, ratios)

    def baseline(self, slots: Array, population: Population, axis_name: str | None) -> Array:
        supports = mean_of_shards(
            jnp.stack([x.support(population) for x in self.members]), axis_name
        )
        shares = expected_rows(self.shares, (supports > 0).astype(jnp.int32), 1)
        baselines = (
            jnp.where(
                x.can_draw(slots, population),
                shares[i] * x.baseline(slots, population, axis_name),
                0,
            )
            for i, x in enumerate(self.members)
        )
        return functools.reduce(jnp.add, baselines)

    def least_bias(self, population: Population, axis_name: str | None) -> Array:
        ratios = self.all_ratios(population)
        baselines = self.baseline(iota(population.num_slots), population, axis_name)
        return jnp.where(ratios > 0, ratios / baselines, jnp.inf).min()

    @property
    def _keeper(self) -> Selector:
        """The member that keeps priorities, or else any."""
        return next((x for x in self.members if isinstance(x, Prioritized)), self.members[0])

    def top(self, k: int, population: Population) -> Array:
        return self._keeper.top(k, population)

    def admit(
        self, priority: Array | None, wanted: Array, size: Array, axis_name: str | None
    ) -> tuple[Self, Offered | None]:
        keeper, offered = self._keeper.admit(priority, wanted, size, axis_name)
        return self._each(lambda member: keeper if member is self._keeper else member), offered

    def update(self, slots: Array, priorities: Array) -> Self:
        return self._each(lambda member: member.update(slots, priorities))

    def assign(self, slots: Array, priorities: Array, states: PyTree) -> Self:
        return self._each(lambda member: member.assign(slots, priorities, states))

    def priorities(self, slots: Array) -> Array:
        return self._keeper.priorities(slots)

    def first_priorities(self, priorities: Array, states: PyTree) -> Array:
        return self._keeper.first_priorities(priorities, states)

    def states(self, slots: Array) -> PyTree:
        return self._keeper.states(slots)

    @property
    def rejected(self) -> Array | int:
        return self._keeper.rejected

    @property
    def option_values(self) -> dict[str, Any]:
        values = {name: x for own in self.members for name, x in own.option_values.items()}
        return values | {"shares": self.shares}

    @property
    def options(self) -> dict[str, Any]:
        own = {"shares": functools.partial(_checked_shares, len(self.members))}
        return own | {name: check for x in self.members for name, check in x.options.items()}

    def with_options(self, options: Any, population: Population) -> Self:
        new = self._each(lambda member: member.with_options(options, population))
        return new.replace(shares=options.get("shares", self.shares))

    def clear(self, where: Array) -> Self:
        return self._each(lambda member: member.clear(where))

    # No two members have state of the same name, since there is at most one of each kind.

    def export(self, population: Population) -> dict[str, Array]:
        states = (member.export(population) for member in self.members)
        return {"shares": self.shares} | {name: x for own in states for name, x in own.items()}

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        new = self._each(lambda member: member.restore(state, population))
        return new.replace(shares=state["shares"])
