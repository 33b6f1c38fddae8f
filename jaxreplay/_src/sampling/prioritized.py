"""What all prioritized samplers share: the default priority, rejections and waiting priorities."""

from typing import Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src.sampling.base import NOT_GIVEN, Offered, Sampler, Selector
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.structures.noise import Noise
from jaxreplay._src.xla.arrays import NOWHERE, count, iota, only, put, saturating_add, take
from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.fusion import in_one_kernel


class Ranking(struct.PyTreeNode):
    """Keeps clean priorities for the open slots, and draws by them.

    It also has `Selector`'s `sampler`, `draw`, `ratio`, `ratios`, `least_ratio`, `priorities`,
    `top`, `with_alpha`, `clear`, `export` and `restore`, with the same meanings.
    """

    def follow(self, changes: Changes, priorities: Array | None) -> Self:
        """Close slots, and open others with these priorities."""
        raise NotImplementedError

    def update(self, slots: Array, priorities: Array) -> Self:
        """Of several priorities for one slot, the largest wins."""
        raise NotImplementedError

    def largest_stored(self) -> Array | None:
        """The largest priority held, if new examples get that rather than the largest seen."""
        return None


def _largest_in_each(pending: Array, delay: Delay) -> Array:
    """For each slot that a write may have opened, the largest priority that its rows were given."""
    values, depth, span = take(pending, delay.recent), delay.depth, delay.span
    starts = iota((len(values) - span) // delay.stride + 1) * delay.stride
    if starts.size * span <= 4 * len(values):
        rows = starts[:, None] + iota(span)[None]
        own = True if depth is None else take(depth, rows) >= iota(span)[None, :, None]
        return jnp.where(own, take(values, rows), NOT_GIVEN).max(1)
    # Many windows overlap. Doubling their width keeps the work in proportion to the rows.
    width = 1
    while width < span:
        shift = min(width, span - width)
        own = True if depth is None else depth[shift : len(values)] >= shift
        values = jnp.maximum(values[:-shift], jnp.where(own, values[shift:], NOT_GIVEN))
        width += shift
    return take(values, starts)


class Prioritized(Selector):
    ranking: Any  # a Ranking
    seen: Array  # float32[]: the largest priority accepted since the last clear, at least 1
    num_rejected: Array  # int32[], saturating
    pending: Array | None  # float32[rows]: what each row was added with, or NOT_GIVEN

    @classmethod
    def over(cls, ranking: Ranking, delayed: int) -> Self:
        pending = jnp.full(delayed, NOT_GIVEN, jnp.float32) if delayed else None
        return cls(ranking, jnp.ones((), jnp.float32), jnp.zeros((), jnp.int32), pending)

    def _accept(self, priorities: Array, wanted: Array, lost: Any = 0) -> tuple[Self, Array]:
        """The magnitudes of the `wanted` priorities that are finite, and NOT_GIVEN elsewhere."""
        finite = jnp.isfinite(priorities)
        expect(finite | ~wanted, "jaxreplay was given a NaN or infinite priority")
        accepted = jnp.where(finite & wanted, jnp.abs(lax.stop_gradient(priorities)), NOT_GIVEN)
        seen, num_rejected = in_one_kernel(
            jnp.maximum(self.seen, accepted.max(initial=NOT_GIVEN)),
            saturating_add(self.num_rejected, count(wanted & ~finite) + lost),
        )
        return self.replace(seen=seen, num_rejected=num_rejected), accepted

    def admit(self, priority: Any, wanted: Array, size: Array, axis: Any) -> tuple[Self, Offered]:
        new, given = self, jnp.full(wanted.shape, NOT_GIVEN, jnp.float32)
        if priority is not None:
            new, given = self._accept(jnp.broadcast_to(priority, wanted.shape), wanted)
        stored = self.ranking.largest_stored()
        if stored is None:
            default = new.seen if axis is None else lax.pmax(new.seen, axis)
        else:
            both = jnp.stack([jnp.where(size > 0, stored, NOT_GIVEN), given.max()])
            stored, newest = both if axis is None else lax.pmax(both, axis)
            default = jnp.maximum(jnp.where(stored == NOT_GIVEN, 1, stored), newest)
        return new, Offered(given.ravel(), default)

    def follow(self, changes: Changes, offered: Offered | None) -> Self:
        pending = self.pending
        if offered is not None and pending is not None and changes.delay is not None:
            pending = put(pending, changes.delay.written, offered.given)
            offered = offered._replace(given=_largest_in_each(pending, changes.delay).ravel())
        ranking = self.ranking.follow(changes, None if offered is None else offered.priorities)
        return self.replace(ranking=ranking, pending=pending)

    def update(self, slots: Array, priorities: Array, lost: Array) -> Self:
        new, accepted = self._accept(priorities, slots != NOWHERE, lost)
        slots = only(accepted != NOT_GIVEN, slots)
        return new.replace(ranking=self.ranking.update(slots, jnp.abs(accepted)))

    def with_alpha(self, alpha: Array) -> Self:
        return self.replace(ranking=self.ranking.with_alpha(alpha))

    def clear(self, where: Array) -> Self:
        return self.replace(ranking=self.ranking.clear(where), seen=jnp.where(where, 1, self.seen))

    @property
    def sampler(self) -> Sampler:
        return self.ranking.sampler

    def draw(self, noise: Noise, population: Population, used: Array | None) -> tuple[Array, Array]:
        return self.ranking.draw(noise, population, used)

    def ratio(self, slots: Array, population: Population) -> Array:
        return self.ranking.ratio(slots, population)

    def ratios(self, is_open: Array, population: Population) -> Array:
        return self.ranking.ratios(is_open, population)

    def least_ratio(self, population: Population) -> Array:
        return self.ranking.least_ratio(population)

    def priorities(self, slots: Array) -> Array:
        return self.ranking.priorities(slots)

    def top(self, k: int, population: Population) -> Array:
        return self.ranking.top(k, population)

    @property
    def rejected(self) -> Array:
        return self.num_rejected

    def export(self, is_open: Array) -> dict[str, Array]:
        state = self.ranking.export(is_open) | {"seen": self.seen, "rejected": self.rejected}
        return state if self.pending is None else state | {"pending": self.pending}

    def restore(self, state: dict[str, Array], is_open: Array, population: Population) -> Self:
        ranking = self.ranking.restore(state, is_open)
        return type(self)(ranking, state["seen"], state["rejected"], state.get("pending"))
