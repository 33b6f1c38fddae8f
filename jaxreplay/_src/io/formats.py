"""The names in a checkpoint, and their meanings. No other module knows them."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.describe import arguments_of
from jaxreplay._src.buffers.pools import Pools
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.buffers.sharded import Shards

FORMAT = 1
# A setting that is not listed here stays out of the file.
_SETTINGS = [
    "storage",
    "num_envs",
    "length",
    "period",
    "capacity",
    "within_episode",
    "autoreset",
    "n_step",
    "padding",
    "sampler",
    "replace",
    "epsilon",
    "new_priority",
    "segments",
]


def settings(router: Router) -> dict[str, Any]:
    """What a checkpoint must agree on, as a flat dict of JSON values."""
    found: dict[str, Any] = {"the vmapped axes": list(router.stacked_axes)}
    if isinstance(router, Pools):
        found |= {"storage": "mixture", "pools": list(router.names)}
        for name, core in zip(router.names, router.cores, strict=True):
            found |= {f"pool {name!r}, {key}": x for key, x in _core_settings(core).items()}
        return found
    found |= _core_settings(router.cores[0])
    if isinstance(router, Shards):
        found |= {"shards": router.shards, "capacity": found["capacity"] * router.shards}
    return found


def _core_settings(core: Core) -> dict[str, Any]:
    given, leaves = arguments_of(core), core.signature.spec.leaves
    found = {name: given[name] for name in _SETTINGS if name in given}
    if "stacks" in given:
        found["frame_stack"] = list(given["stacks"])
    if "end_leaves" in given:
        found["episode_end"] = given["end_leaves"] and [leaves[i].path for i in given["end_leaves"]]
    for i, leaf in enumerate(leaves):
        found[f"leaf {i}"] = f"{leaf.path or 'the example'}: {leaf.dtype}{list(leaf.shape)}"
    return found


def _row_names(core: Core) -> list[str]:
    """Of the table's leaves, and then of a transition's kind, which lies before the extras."""
    paths = [leaf.path.partition(".")[0] for leaf in core.table.spec.leaves]
    kind = len(paths)
    if core.signature.STORAGE == "transitions":
        kind = sum(path in ("obs", "action", "reward") for path in paths)
    return [f"storage-rows-{i}" for i in (*range(kind), *range(kind + 1, len(paths) + 1), kind)]


def _prefixes(router: Router) -> list[str]:
    return [f"pools-{i}-" for i in range(len(router.names))] or [""]


def export(router: Router) -> dict[str, Array]:
    """The logical content by name. Stored data is shared, not copied."""
    arrays = {"shares": router.shares} if isinstance(router, Pools) else {}
    for prefix, core in zip(_prefixes(router), router.cores, strict=True):
        state = _on_each(router, Core.export)(core)
        del state["storage"]["added"]
        rows = *core.table.columns, state["storage"].pop("kind", None)
        own = dict(zip(_row_names(core), rows, strict=True))
        own |= {f"{part}-{name}": x for part in state for name, x in state[part].items()}
        arrays |= {prefix + name: x for name, x in own.items() if x is not None}
    return arrays


def restore(like: Router, arrays: dict[str, Array]) -> Router:
    cores = []
    for prefix, core in zip(_prefixes(like), like.cores, strict=True):
        *columns, kind = (arrays.get(prefix + name) for name in _row_names(core))
        state: dict[str, Any] = {"storage": {"kind": kind}, "sampler": {}}
        for name, x in arrays.items():
            part, _, key = name.removeprefix(prefix).partition("-")
            if name.startswith(prefix) and part in state and not key.startswith("rows"):
                state[part][key] = x
        restored = _on_each(like, core.restore)(state)
        cores.append(restored.replace(table=core.table.replace(columns=tuple(columns))))
    shares = {"shares": arrays["shares"]} if isinstance(like, Pools) else {}
    return like.replace(cores=tuple(cores), **shares)


def placement(router: Router) -> jax.sharding.Sharding | None:
    """Where loaded arrays go, if that is known."""
    if isinstance(router, Shards):
        return jax.NamedSharding(router.mesh, router.split(len(router.stacked_axes)))
    return getattr(router.cores[0].size, "sharding", None)


def _on_each(router: Router, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Compile a function of one core's arrays for every shard of every vmapped member."""

    def each(arrays: Any) -> Any:
        return router.run(function, arrays, axis=None, joined=False)

    for _ in router.stacked_axes:
        each = jax.vmap(each)
    return jax.jit(each)
