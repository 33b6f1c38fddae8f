"""The names in a checkpoint, and their meanings. docs/checkpoint_format.md describes them."""

from typing import Any

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Leaf, Spec

Settings = dict[str, Any]  # flat, with JSON values
VMAPPED = "the vmapped axes"


def manifest_of(buffer: Buffer) -> dict[str, Any]:
    """The part of a manifest that describes the buffer: its config, and the axes of a stack."""
    described = state.config_of(buffer).to_json()
    axes = list(state.Members.of(buffer).vmapped_axes)
    return described | {"settings": {VMAPPED: axes} | described["settings"]}


def differences(saved: Settings, like: Buffer) -> dict[str, tuple[Any, Any]]:
    """The saved value and that of `like`, for each setting in which they differ.

    The number of shards may differ, and with it how far the capacity was rounded up.
    """
    own, config = dict(saved), state.config_of(like)
    axes = own.pop(VMAPPED), list(state.Members.of(like).vmapped_axes)
    found: dict[str, Any] = {VMAPPED: axes} | config.differences(own)
    if "shards" in found and "storage" not in found:
        old, new = (x or 1 for x in found.pop("shards"))
        if "capacity" in found and -new < found["capacity"][0] - found["capacity"][1] < old:
            del found["capacity"]
        if "num_envs" in saved:  # That counts one shard's.
            found["num_envs"] = saved["num_envs"] * old, config.pools[0].lanes
    return {name: pair for name, pair in found.items() if pair[0] != pair[1]}


def by_pool(settings: Settings) -> dict[str, Settings]:
    """Each pool's settings, under the prefix of its arrays' names."""
    if settings["storage"] != "mixture":
        return {"": settings}
    heads = [f"pool {name!r}, " for name in settings["pools"]]
    return {
        f"pools-{i}-": {k.removeprefix(head): x for k, x in settings.items() if k.startswith(head)}
        for i, head in enumerate(heads)
    }


def leaf_paths(settings: Settings) -> list[str]:
    """The paths of the leaves of one pool's template, in the order of their numbers."""
    count = sum(key.startswith("leaf ") for key in settings)
    return [Leaf.parse(settings[f"leaf {i}"]).path for i in range(count)]


def row_names(stored: Spec, settings: Settings, pool: int) -> list[str]:
    """For each leaf of a pool's table, the array that holds it, which has its setting's number."""
    prefix, own = list(by_pool(settings).items())[pool]
    paths: list[str | None] = [*leaf_paths(own)]
    names = []
    for leaf in stored.leaves:
        names.append(f"{prefix}rows-{(i := paths.index(leaf.path))}")
        paths[i] = None  # A key with a dot can make two paths alike.
    return names
