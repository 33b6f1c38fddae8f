"""The names in a checkpoint, and their meanings. docs/checkpoints.md describes them."""

import re
from typing import Any

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.describe import arguments_of
from jaxreplay._src.buffers.pools import Pools
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.buffers.sharded import Shards
from jaxreplay._src.inputs.spec import Leaf

Settings = dict[str, Any]  # flat, with JSON values
VMAPPED = "the vmapped axes"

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
# These are written only where they differ from their defaults, which older files imply.
_DEFAULTS = {"keep_final_obs": False, "align": "time", "evict": "oldest"}


def settings(router: Router) -> Settings:
    """What a checkpoint and `like` must agree on."""
    found: Settings = {VMAPPED: list(router.stacked_axes)}
    if isinstance(router, Pools):
        found |= {"storage": "mixture", "pools": list(router.names)}
        for name, core in zip(router.names, router.cores, strict=True):
            found |= {f"pool {name!r}, {key}": x for key, x in _core_settings(core).items()}
        return found
    found |= _core_settings(router.cores[0])
    if isinstance(router, Shards):
        found |= {"shards": router.shards, "capacity": found["capacity"] * router.shards}
    return found


def _core_settings(core: Core) -> Settings:
    given, leaves = arguments_of(core), core.signature.spec.leaves
    found = {name: given[name] for name in _SETTINGS if name in given}
    found |= {name: given[name] for name, x in _DEFAULTS.items() if given.get(name, x) != x}
    if "stacks" in given:
        found["frame_stack"] = list(given["stacks"])
    if "end_leaves" in given:
        found["episode_end"] = given["end_leaves"] and [leaves[i].path for i in given["end_leaves"]]
    return found | {f"leaf {i}": _spelled(leaf) for i, leaf in enumerate(leaves)}


def _spelled(leaf: Leaf) -> str:
    return f"{leaf.path or 'the example'}: {leaf.dtype}{list(leaf.shape)}"


def by_core(settings: Settings) -> dict[str, Settings]:
    """Each core's settings, under the prefix of its arrays' names."""
    if settings["storage"] != "mixture":
        return {"": {key: x for key, x in settings.items() if key != VMAPPED}}
    heads = [f"pool {name!r}, " for name in settings["pools"]]
    return {
        f"pools-{i}-": {k.removeprefix(head): x for k, x in settings.items() if k.startswith(head)}
        for i, head in enumerate(heads)
    }


def leaves_of(settings: Settings) -> list[Leaf]:
    """The leaves of one core's example, with their dtypes as names."""
    leaves: list[Leaf] = []
    while (spelled := settings.get(f"leaf {len(leaves)}")) is not None:
        if not (match := re.fullmatch(r"(?s)(.*): (\S+)\[([\d, ]*)\]", spelled)):
            raise ValueError(f"the manifest is damaged: {spelled!r} describes no leaf.")
        path, shape = match[1], tuple(map(int, re.findall(r"\d+", match[3])))
        leaves.append(Leaf("" if path == "the example" else path, shape, match[2]))
    return leaves


def row_names(core: Core, settings: Settings) -> list[str]:
    """For each leaf of the table, the array that holds it: the number is that of its setting."""
    paths: list[str | None] = [leaf.path for leaf in leaves_of(settings)]
    names = []
    for leaf in core.table.spec.leaves:
        names.append(f"rows-{(i := paths.index(leaf.path))}")
        paths[i] = None  # a key with a dot can make two paths alike
    return names


def flattened(state: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What `Core.export` gives, by the names of the arrays."""
    return {f"{part}-{name}": x for part in state for name, x in state[part].items()}


def nested(arrays: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What `Core.restore` takes."""
    return {
        part: {k.removeprefix(f"{part}-"): x for k, x in arrays.items() if k.startswith(f"{part}-")}
        for part in ("storage", "sampler")
    }


def differences(saved: Settings, wanted: Settings) -> list[str]:
    def shown(settings: Settings, key: str) -> str:
        return repr(settings.get(key, _DEFAULTS.get(key.rpartition(", ")[2])))

    return [
        f"{key} is {shown(saved, key)} in the checkpoint but {shown(wanted, key)} in `like`"
        for key in saved | wanted
        if saved.get(key) != wanted.get(key)
    ]
