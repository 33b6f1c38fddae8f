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

# On JAX 0.5.3, some CPU programs give wrong results once they are read back from the cache on disk.
SOUND_CACHE = VERSION >= (0, 6)

enable_x64 = jax.enable_x64 if VERSION >= (0, 8) else jax.experimental.enable_x64

if VERSION >= (0, 7):
    shard_map = jax.shard_map
else:
    from jax.experimental.shard_map import shard_map as experimental_shard_map

    # The check of that time has no rule for loops.
    shard_map = functools.partial(experimental_shard_map, check_rep=False)
