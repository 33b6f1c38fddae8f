"""How many rows of a mixture's batch each pool gives."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxreplay._src.xla.arrays import count


def expected_rows(shares: Array, supply: Array, batch_size: int) -> Array:
    """Rows in proportion to `shares`, with what exceeds a pool's `supply` passed to the others.

    Pools of share 0 split evenly what no other pool can give.
    """
    limit = supply.astype(jnp.float32)
    exhausted, rows = supply == 0, jnp.zeros_like(limit)
    for _ in range(shares.size):  # each round exhausts another pool, or changes nothing
        claims = jnp.where(exhausted, 0, shares)
        claims = jnp.where(claims.sum() > 0, claims, (~exhausted).astype(jnp.float32))
        left = batch_size - jnp.where(exhausted, limit, 0).sum()
        rows = jnp.where(exhausted, limit, claims / jnp.maximum(claims.sum(), 1e-37) * left)
        exhausted |= rows >= limit
    return jnp.minimum(rows, limit)


def allot(key: Array, shares: Array, supply: Array, batch_size: int) -> Array:
    """`expected_rows`, each rounded up or down at random, without bias and with the same sum."""
    rows = expected_rows(shares, supply, batch_size)
    rows = jnp.where(jnp.abs(rows - rows.round()) <= 3e-7 * rows, rows.round(), rows)
    whole, fraction = jnp.floor(rows).astype(jnp.int32), rows % 1
    spare = jnp.minimum(supply.sum(dtype=jnp.int32), batch_size) - whole.sum(dtype=jnp.int32)
    # Systematic sampling: the spare rows fall one unit apart on the fractions laid end to end.
    ends = jnp.cumsum(fraction)
    points = jax.random.uniform(key, (), jnp.float32) + jnp.arange(shares.size, dtype=jnp.float32)
    passed = jnp.minimum(count(points[None] < ends[:, None], 1), spare)
    passed = jnp.where(ends == ends[-1], spare, passed)  # whatever rounding says
    return jnp.minimum(whole + jnp.diff(passed, prepend=0), supply)
