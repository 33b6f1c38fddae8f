"""Presents the leaves of a buffer of jaxreplay 0.3.0, from a train state, as today's.

Its table's arrays are today's. Its other leaves become logical arrays, from which the rest is
rebuilt as for a checkpoint. Those leaves may start with the axes of a stack and of shards.
"""

import collections
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.checkpoints import reader
from jaxreplay._src.config import BufferConfig, Config, SamplerConfig
from jaxreplay._src.inputs.spec import label, named_leaves
from jaxreplay._src.xla.dtypes import key_bits

Leaves = dict[str, Any]  # by dotted path

# What its key was a hash of, in order
_Leaf = collections.namedtuple("Leaf", "path shape dtype")  # type: ignore[name-match]
_OPTIONS = {
    "items": "capacity evict by",
    "transitions": "capacity num_envs autoreset n_step frame_stack padding keep_final_obs",
    "sequences": "capacity num_envs length period episode_end within_episode align priority_from",
}
_OLD_NAMES = {"frame_stack": "stacks", "episode_end": "end_leaves"}
# The leaves that are logical arrays as they stand, in the buffers that have them
_STORAGE = {
    "added": "added",
    "layout.ring.head": "head",
    "layout.ring.held": "held",
    "layout.ring.laps": "laps",
    "layout.episodes.elapsed": "elapsed",
    "layout.episodes.depth": "depth",
    "layout.view.resetting": "resetting",
    "layout.view.gamma": "gamma",
    "layout.birth": "birth",
    "layout.births": "births",
    "layout.eviction.seed": "seed",
    "layout.eviction.offers": "offers",
}
_SAMPLER = {x: x for x in ("seen", "alpha", "births", "count", "shares")} | {
    "num_rejected": "rejected"
}


def wrote(saved: Mapping[tuple[str, ...], Any]) -> bool:
    return any(re.fullmatch(r"settings_[0-9a-f]{16}", str(path[0])) for path in saved)


def migrated(like: Buffer, saved: Mapping[tuple[str, ...], Any]) -> Buffer:
    """The buffer whose `saved` leaves, by path, are those of one like `like` or a stack of them."""
    config = state.config_of(like)
    if {path[0] for path in saved} != {_key(config)}:
        raise ValueError(
            f"the saved buffer is from jaxreplay 0.3.0, and has other settings, shapes or dtypes "
            f"than {like}. Restore it into a buffer made as it was, and change the settings with "
            f"jaxreplay.transfer."
        )
    old = {".".join(path[1:]): leaf for path, leaf in saved.items()}
    try:
        return _migrated(like, config, old)
    except (KeyError, IndexError) as error:
        raise ValueError(
            f"the saved buffer is from jaxreplay 0.3.0, and its leaf {error} is missing or of "
            f"another shape. It is damaged, or its table was laid out for another kind of device, "
            f"such as a TPU. Restore it there, and move it here with jaxreplay.save and load."
        ) from error


def _migrated(like: Buffer, config: BufferConfig, old: Leaves) -> Buffer:
    axes, own_axes = np.shape(old["cores.0.added"]), state.Members.of(like).axes
    if axes != own_axes:
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(axes + x.shape[len(own_axes) :], x.dtype), like
        )
    arrays, tables = {"shares": old.get("shares")}, []
    for i, (pool, table) in enumerate(zip(config.pools, state.tables(like), strict=True)):
        core = _under(old, f"cores.{i}")
        found = _under(core, "table")
        leaves = [_expected(found, path, x) for path, x in named_leaves(table)]
        tables.append(jax.tree.unflatten(jax.tree.structure(table), leaves))
        core = {k: np.asarray(key_bits(x)) for k, x in core.items() if not k.startswith("table.")}
        own = {f"storage-{name}": x for name, x in _storage(core, pool).items()}
        for name, x in _sampler(_under(core, "selector"), pool.sampler, pool).items():
            own[f"sampler-{name}"] = x
        arrays |= {config.prefix(i) + name: x for name, x in own.items()}
    arrays = {name: _expected(arrays, name, x) for name, x in reader.stored_types(like).items()}
    return state.with_tables(reader.restored(like, arrays), tables)


def _key(config: BufferConfig) -> str | None:
    """None if the config has an option that 0.3.0 lacked."""
    pools = []
    for pool in config.pools:
        options = _OPTIONS[pool.storage].split()
        later = (x for x in pool.option_fields() if x.name not in options)
        if any(getattr(pool, x.name) != x.default for x in later):
            return None
        own = {"storage": pool.storage, "spec": tuple(_Leaf(*x) for x in pool.example.leaves)}
        for name in options:
            value = pool.end_leaves if name == "episode_end" else getattr(pool, name)
            own[_OLD_NAMES.get(name, name)] = value
        pools.append(own | pool.sampler.to_json())
    text = repr((config.names, config.pools[0].shards, pools))
    return f"settings_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def _under(leaves: Leaves, parent: str) -> Leaves:
    prefix = f"{parent}."
    return {path.removeprefix(prefix): x for path, x in leaves.items() if path.startswith(prefix)}


def _expected(leaves: Leaves, path: str, like: Any) -> Any:
    if (np.shape(leaves[path]), leaves[path].dtype) != (like.shape, like.dtype):
        raise KeyError(path)
    return leaves[path]


def _storage(core: Leaves, pool: Config) -> state.Arrays:
    arrays = {name: core[path] for path, name in _STORAGE.items() if path in core}
    if pool.storage == "transitions":  # A mark is the episode's number, and then two bits of kind.
        arrays["kind"] = (core["layout.episodes.marks.marks"] & 3).astype(np.uint8)
    if words := _under(core, "layout.eviction.tree.levels.0"):  # The last two are the birth.
        claim = np.stack([words[str(i)][..., : pool.capacity] for i in range(len(words) - 2)], -1)
        # A priority's claim is its bits plus one, and that of an empty slot is 0.
        arrays |= {"claim": claim, "priority": (np.maximum(claim[..., 0], 1) - 1).view(np.float32)}
    return arrays


def _sampler(selector: Leaves, sampler: SamplerConfig, pool: Config) -> state.Arrays:
    arrays = {name: selector[path] for path, name in _SAMPLER.items() if path in selector}
    for i, member in enumerate(sampler.members):
        arrays |= _sampler(_under(selector, f"members.{i}"), member, pool)
    if (codes := selector.get("pending")) is not None:
        # A code is a magnitude's bits, and then whether it is positive. 0 stands for none.
        values = (codes >> 1 | ~codes << 31).view(np.float32)
        arrays["pending"] = np.where(codes == 0, np.float32(np.inf if sampler.rule else -1), values)
    slots = pool.capacity // pool.reach.stride
    if sampler.name == "Proportional":
        arrays["priority"] = selector["trees.values.levels.0"][..., :slots]
    if sampler.name == "RankBased":  # An entry is a priority's bits, a birth, and its slot.
        entries = np.take_along_axis(
            selector["index.entries"], selector["index.entry_of"][..., None], -2
        )
        arrays |= {"priority": entries[..., 0].view(np.float32), "birth": entries[..., 1:3]}
    if rule := sampler.rule:
        arrays["priority"] = selector["masses.levels.0"][..., :slots]
        for name, root, spec in ("state", "by_slot", rule.state), ("params", "params", rule.params):
            for i, leaf in enumerate(spec.leaves if spec else ()):
                arrays[f"{name}-{i}"] = selector[label(root, leaf.path)]
    return arrays
