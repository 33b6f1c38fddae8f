"""Makes an abstract buffer from a manifest."""

import functools
import json
from typing import Any

import jax

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import formats
from jaxreplay._src.checkpoints.folders import Manifest
from jaxreplay._src.checkpoints.locations import Location
from jaxreplay._src.config import BufferConfig
from jaxreplay._src.xla.compat import current_mesh


def rebuild(root: Location, manifest: Manifest, inert: bool) -> Buffer:
    described = {
        key: manifest[key] for key in ("settings", "containers", "axis") if key in manifest
    }
    try:
        setting = jax.dtypes.canonicalize_dtype(float), current_mesh(), *jax.devices()
        return _abstract(json.dumps(described), inert, setting)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"the buffer in {root} cannot be rebuilt from its manifest. Pass `like`, a buffer made "
            f"with the same arguments, or mend the cause: {error}"
        ) from error


@functools.lru_cache(1)  # A load starts again if a save replaces its files.
def _abstract(described: str, inert: bool, _setting: Any) -> Buffer:
    manifest = json.loads(described)
    vmapped_axes = tuple(manifest["settings"].pop(formats.VMAPPED))
    config = BufferConfig.from_json(manifest)
    if not inert and any(pool.sampler.custom for pool in config.pools):
        raise ValueError("its sampler is a Custom, whose functions no checkpoint holds.")
    return state.abstract(config, vmapped_axes)
