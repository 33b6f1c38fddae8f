"""What all prioritized samplers share: the default priority, rejections and waiting priorities."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.sampling.base import Selector
from jaxreplay._src.sampling.codes import NOT_GIVEN, Offered, decode, encode
from jaxreplay._src.slots import Changes, Delay, Population
from jaxreplay._src.structures.summaries import tally
from jaxreplay._src.xla.assertions import expect
from jaxreplay._src.xla.indexing import NOWHERE, iota, only, put, take
from jaxreplay._src.xla.sums import count


class Prioritized(Selector):
    """A selector with a priority for each open slot. Subclasses get only finite priorities."""

    seen: Array  # float32[]: the largest magnitude accepted since the last clear, at least 1
    num_rejected: Array  # int32[], saturating
    pending: Array | None  # uint32[rows]: the code that each row was added with

    KEEPS_SIGN: ClassVar[bool] = False

    # What a subclass defines, beside `priorities`, `draw` and `ratio`

    def _close_and_open(self, changes: Changes, priorities: Array | None) -> Self:
        """`priorities` are those of `changes.opened`."""
        raise NotImplementedError

    def _update(self, slots: Array, priorities: Array) -> Self:
        """A slot may come several times."""
        raise NotImplementedError

    # What a subclass may override

    def _largest_stored(self) -> Array | None:
        """The largest priority held, if new examples get that rather than the largest seen."""
        return None

    # What they share

    @staticmethod
    def _initial(delayed_rows: int) -> tuple[Array, Array, Array | None]:
        """The first three fields of an empty selector."""
        pending = jnp.zeros(delayed_rows, jnp.uint32) if delayed_rows else None
        return jnp.ones((), jnp.float32), jnp.zeros((), jnp.int32), pending

    @property
    def rejected(self) -> Array:
        return self.num_rejected

    def _accept(self, priorities: Array, wanted: Array) -> tuple[Self, Array, Array]:
        """Which of the `wanted` priorities are finite, and their values among zeros."""
        finite = jnp.isfinite(priorities)
        expect(finite | ~wanted, "jaxreplay was given a NaN or infinite priority")
        values = jnp.where(finite & wanted, lax.stop_gradient(priorities), 0)
        rejected = count(wanted & ~finite)
        seen, num_rejected = tally(self.seen, jnp.abs(values), self.num_rejected, rejected)
        new = self.replace(seen=seen, num_rejected=num_rejected)
        return new, finite & wanted, values if self.KEEPS_SIGN else jnp.abs(values)

    def admit(
        self, priority: Array | None, wanted: Array, size: Array, axis_name: str | None
    ) -> tuple[Self, Offered]:
        new, given = self, jnp.zeros(wanted.shape, jnp.uint32)
        if priority is not None:
            new, accepted, values = self._accept(jnp.broadcast_to(priority, wanted.shape), wanted)
            given = jnp.where(accepted, encode(values), NOT_GIVEN)
        if (stored := self._largest_stored()) is None:
            default = new.seen if axis_name is None else lax.pmax(new.seen, axis_name)
        else:
            both = jnp.stack([jnp.where(size > 0, stored, -1), decode(given.max())])
            stored, newest = both if axis_name is None else lax.pmax(both, axis_name)
            default = jnp.maximum(jnp.where(stored < 0, 1, stored), newest)
        return new, Offered(given.ravel(), default)

    def apply_changes(self, changes: Changes, offered: Offered | None) -> Self:
        new = self
        if offered is not None and self.pending is not None and changes.delay is not None:
            new = self.replace(
                pending=(x := put(self.pending, changes.delay.written, offered.given))
            )
            offered = offered._replace(given=_of_each_slot(x, changes.delay).ravel())
        return new._close_and_open(changes, None if offered is None else offered.priorities)

    def update(self, slots: Array, priorities: Array) -> Self:
        new, accepted, values = self._accept(priorities, slots != NOWHERE)
        return new._update(only(accepted, slots), values)

    def clear(self, where: Array) -> Self:
        return self.replace(seen=jnp.where(where, 1, self.seen))

    @property
    def _absent_in_files(self) -> float:
        return np.inf if self.KEEPS_SIGN else -1.0

    def export(self, population: Population) -> dict[str, Array]:
        state = {"seen": self.seen, "rejected": self.num_rejected}
        if (codes := self.pending) is not None:
            state["pending"] = jnp.where(codes == NOT_GIVEN, self._absent_in_files, decode(codes))
        return state

    def restore(self, state: dict[str, Array], population: Population) -> Self:
        if (pending := state.get("pending")) is not None:
            pending = jnp.where(pending == self._absent_in_files, NOT_GIVEN, encode(pending))
        return self.replace(seen=state["seen"], num_rejected=state["rejected"], pending=pending)


def _of_each_slot(pending: Array, delay: Delay) -> Array:
    """For each slot that a write may have opened, the code that it takes from its rows."""
    codes, depth, span = take(pending, delay.recent), delay.depth, delay.span
    starts = iota((len(codes) - span) // delay.stride + 1) * delay.stride
    if delay.priority_from == "first":
        return take(codes, starts)

    def joined(earlier: Array, later: Array, is_own: Any) -> Array:
        later = later if delay.priority_from == "last" else jnp.maximum(earlier, later)
        return jnp.where(is_own, later, earlier)

    if delay.priority_from == "max" and starts.size * span <= 4 * len(codes):
        rows = starts[:, None] + iota(span)[None]
        is_own = True if depth is None else take(depth, rows) >= iota(span)[None, :, None]
        return jnp.where(is_own, take(codes, rows), NOT_GIVEN).max(1)
    # Many windows may overlap. Doubling their width keeps the work in proportion to the rows.
    width = 1
    while width < span:
        shift = min(width, span - width)
        is_own = True if depth is None else depth[shift : len(codes)] >= shift
        codes, width = joined(codes[:-shift], codes[shift:], is_own), width + shift
    return take(codes, starts)
