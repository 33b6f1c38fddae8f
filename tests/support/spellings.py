"""One name for each thing that the supported versions of JAX spell differently.

`jax.typeof`, `jax.NamedSharding` and `jax.sharding.PartitionSpec` exist on all of them. Write
`functools.partial(jax.jit, ...)` for a decorator with options.
"""

import functools

import jax
import jax.experimental

VERSION = jax.__version_info__[:2]

# Whether XLA can be told to use its older code generator. Later versions abort on the flag.
OLD_EMITTERS = VERSION == (0, 10)

# Before JAX 0.6.1, a CPU reads a loop of unknown length back from disk as one of no turns.
SOUND_CACHE = jax.__version_info__ >= (0, 6, 1)

enable_x64 = jax.enable_x64 if VERSION >= (0, 8) else jax.experimental.enable_x64

if VERSION >= (0, 7):
    shard_map = jax.shard_map
else:
    from jax.experimental.shard_map import shard_map as experimental_shard_map

    # The check of that time has no rule for loops.
    shard_map = functools.partial(experimental_shard_map, check_rep=False)
