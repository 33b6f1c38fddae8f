"""The names in a checkpoint, and their meanings. docs/checkpoint_format.md describes them."""

import re
from typing import Any

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs.spec import Leaf, Spec

Settings = dict[str, Any]  # flat, with JSON values
VMAPPED = "the vmapped axes"

# These are written only where they differ from their defaults, which older files imply.
_DEFAULTS = {
    "keep_final_obs": False,
    "align": "time",
    "evict": "oldest",
    "by": None,
    "priority_from": "max",
    "autoreset": None,
}


def settings(buffer: Buffer) -> Settings:
    """What a checkpoint and `like` must agree on."""
    own = state.config_of(buffer).to_json()["settings"]
    return {VMAPPED: list(state.Members.of(buffer).vmapped_axes)} | own


def by_pool(settings: Settings) -> dict[str, Settings]:
    """Each pool's settings, under the prefix of its arrays' names."""
    if settings["storage"] != "mixture":
        return {"": {key: x for key, x in settings.items() if key != VMAPPED}}
    heads = [f"pool {name!r}, " for name in settings["pools"]]
    return {
        f"pools-{i}-": {k.removeprefix(head): x for k, x in settings.items() if k.startswith(head)}
        for i, head in enumerate(heads)
    }


def leaves_of(settings: Settings) -> list[Leaf]:
    """The leaves of one pool's example, with their dtypes as names."""
    leaves: list[Leaf] = []
    while (spelled := settings.get(f"leaf {len(leaves)}")) is not None:
        if not (match := re.fullmatch(r"(?s)(.*): (\S+)\[([\d, ]*)\]", spelled)):
            raise ValueError(f"the manifest is damaged: {spelled!r} describes no leaf.")
        path, shape = match[1], tuple(map(int, re.findall(r"\d+", match[3])))
        leaves.append(Leaf("" if path == "the example" else path, shape, match[2]))
    return leaves


def row_names(stored: Spec, settings: Settings) -> list[str]:
    """For each leaf of the table, the array that holds it: the number is that of its setting."""
    paths: list[str | None] = [leaf.path for leaf in leaves_of(settings)]
    names = []
    for leaf in stored.leaves:
        names.append(f"rows-{(i := paths.index(leaf.path))}")
        paths[i] = None  # a key with a dot can make two paths alike
    return names


def differences(saved: Settings, wanted: Settings) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that differs."""

    def value(settings: Settings, key: str) -> Any:
        return settings.get(key, _DEFAULTS.get(key.rpartition(", ")[2]))

    differing = (key for key in saved | wanted if saved.get(key) != wanted.get(key))
    return {key: (value(saved, key), value(wanted, key)) for key in differing}
