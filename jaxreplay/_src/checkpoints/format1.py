"""Presents a checkpoint of format 1 as one of today's."""

import numpy as np
import tensorstore as ts

from jaxreplay._src.checkpoints import arrays as files
from jaxreplay._src.checkpoints import formats
from jaxreplay._src.checkpoints.arrays import ArrayFile
from jaxreplay._src.checkpoints.formats import Settings
from jaxreplay._src.checkpoints.locations import Location


def open_arrays(folder: Location, settings: Settings) -> dict[str, ArrayFile]:
    found = files.open_format_1(folder)
    arrays = {name: found[name] for name in found.keys() & {"shares"}}
    for prefix, own in formats.by_pool(settings).items():
        names = _new_names(own)
        old = {name.removeprefix(prefix): x for name, x in found.items() if name.startswith(prefix)}
        new = {names.get(name, name): x for name, x in old.items()}
        try:
            mended = _episodes(new, own)
        except KeyError as error:
            raise ValueError(f"{folder} is damaged: it lacks the array {error}.") from error
        new |= {name: ArrayFile(ts.array(x), folder / name) for name, x in mended.items()}
        arrays |= {prefix + name: x for name, x in new.items()}
    return arrays


def _new_names(settings: Settings) -> dict[str, str]:
    """Format 1 numbered the columns of its table, which held a transition's kind too."""
    fields = [path.partition(".")[0] for path in formats.leaf_paths(settings)]
    names = [f"rows-{i}" for i in range(len(fields))]
    if settings["storage"] == "transitions":
        first, last = (
            [name for name, field in zip(names, fields, strict=True) if field in wanted]
            for wanted in (("obs", "action", "reward"), ("extras", "discount"))
        )
        names = [*first, "storage-kind", *last]
    return {f"storage-rows-{i}": name for i, name in enumerate(names)}


def _episodes(arrays: dict[str, ArrayFile], settings: Settings) -> dict[str, np.ndarray]:
    """Windows of one step kept no count of their episodes, so it is made from the flags."""
    if settings.get("length") != 1 or not settings["episode_end"]:
        return {}
    head, laps = (arrays[f"storage-{name}"].read()[..., None] for name in ("head", "laps"))
    paths = formats.leaf_paths(settings)
    flags = [arrays[f"rows-{paths.index(path)}"].read() != 0 for path in settings["episode_end"]]
    goes_on = ~np.any(flags, 0).reshape(*head.shape[:-1], -1)  # [..., env, position]
    at = np.arange(goes_on.shape[-1])
    goes_on &= (laps > 0) | (at < head)
    # The row before the oldest is gone, so nothing shows that an episode begins there.
    depth = np.roll(goes_on, 1, -1) | ((laps > 0) & (at == head))
    elapsed = np.take_along_axis(goes_on, head - 1, -1)[..., 0]
    return {
        "storage-depth": depth.reshape(flags[0].shape).astype(np.uint8),
        "storage-elapsed": elapsed.astype(np.int32),
    }
