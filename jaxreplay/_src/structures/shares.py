"""How many rows of a batch come from each of several sources, and which rows those are."""

import jax.numpy as jnp
from jax import Array

from jaxreplay._src.xla.indexing import take
from jaxreplay._src.xla.sums import count


def expected_rows(shares: Array, supply: Array, batch_size: Array | int) -> Array:
    """Rows in proportion to `shares`, with what exceeds a source's `supply` passed to the others.

    Sources of share 0 split evenly what no other can give.
    """
    limit = supply.astype(jnp.float32)
    exhausted, rows = supply == 0, jnp.zeros_like(limit)
    for _ in range(shares.size):  # each round exhausts another source, or changes nothing
        claims = jnp.where(exhausted, 0, shares)
        claims = jnp.where(claims.sum() > 0, claims, (~exhausted).astype(jnp.float32))
        left = jnp.float32(batch_size) - jnp.where(exhausted, limit, 0).sum()
        rows = jnp.where(exhausted, limit, claims / jnp.maximum(claims.sum(), 1e-37) * left)
        exhausted |= rows >= limit
    return jnp.minimum(rows, limit)


def allot(uniform: Array, shares: Array, supply: Array, batch_size: Array | int) -> Array:
    """`expected_rows`, rounded up or down by one `uniform` number, without bias."""
    rows = expected_rows(shares, supply, batch_size)
    rows = jnp.where(jnp.abs(rows - rows.round()) <= 3e-7 * rows, rows.round(), rows)
    whole, fraction = jnp.floor(rows).astype(jnp.int32), rows % 1
    spare = jnp.minimum(supply.sum(dtype=jnp.int32), batch_size) - whole.sum(dtype=jnp.int32)
    # Systematic sampling: the spare rows fall one unit apart on the fractions laid end to end.
    ends = jnp.cumsum(fraction)
    points = uniform + jnp.arange(shares.size, dtype=jnp.float32)
    passed = jnp.minimum(count(points[None] < ends[:, None], 1), spare)
    passed = jnp.where(ends == ends[-1], spare, passed)  # whatever rounding says
    return jnp.minimum(whole + jnp.diff(passed, prepend=0), supply)


def interleaving(counts: Array, places: Array) -> tuple[Array, Array]:
    """Each source has drawn `places.size` rows, of which the first `counts` are laid end to end.

    For each of `places` on that line, this gives its source, and its position in the concatenation
    of the sources' whole draws.
    """
    ends = jnp.cumsum(counts, dtype=jnp.int32)
    source = count(places[:, None] >= ends[None, :-1], 1)
    return source, source * places.size + places - take(ends - counts, source)
