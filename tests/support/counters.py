"""Reaches counts that would take too long to reach by adding."""

import jax
import jax.numpy as jnp


def with_counters(buffer, **counters):
    """`buffer`, with every private leaf of each name set to the value."""
    found = set()

    def change(path, leaf):
        if (name := getattr(path[-1], "name", None)) not in counters:
            return leaf
        found.add(name)
        return jnp.asarray(counters[name], leaf.dtype).reshape(leaf.shape)

    buffer = jax.tree_util.tree_map_with_path(change, buffer)
    assert found == set(counters)
    return buffer


def wide(count):
    """A count as the library holds one that may pass 32 bits."""
    return list(divmod(count, 2**32))
