"""Keys, rows and many batches at once."""

import jax

KEY = jax.random.key(0)


def row(tree, at):
    return jax.tree.map(lambda x: x[at], tree)


def keys(n, seed=0):
    return jax.random.split(jax.random.key(seed), n)


def many(buffer, batch_size, batches, **options):
    """`[batches, batch_size]` rows, on the host."""
    draw = jax.vmap(lambda b, key: b.sample(key, batch_size, **options), in_axes=(None, 0))
    return jax.device_get(jax.jit(draw)(buffer, keys(batches)))
