"""A buffer inside a user's train state, as flax and pickle store it: its key, and its leaves.

Importing this module registers both. Orbax needs nothing but the pytree.
"""

import copyreg
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import serialization, traverse_util

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import Mixture
from jaxreplay._src.checkpoints import gammas, leaves_0_3
from jaxreplay._src.config import BufferConfig, Config, SamplerConfig
from jaxreplay._src.inputs.spec import Leaf, Spec
from jaxreplay._src.records import PyTree

_KEY = re.compile(r"((?:items|transitions|sequences|mixture)_\w*)_[0-9a-f]{12}")


def _by_path(buffer: Buffer) -> dict[tuple[str, ...], Any]:
    """The leaves, in order. Each path starts with the key."""
    return {
        tuple(jax.tree_util.keystr((key,), simple=True) for key in path): leaf
        for path, leaf in jax.tree.leaves_with_path(buffer)
    }


def _with_leaves(like: Buffer, saved: Mapping[tuple[str, ...], Any]) -> Buffer:
    paths = list(_by_path(like))
    if (key := paths[0][0]) not in (keys := sorted({str(path[0]) for path in saved})):
        raise ValueError(_other_key(keys, key))
    if odd := sorted(saved.keys() ^ set(paths)):
        raise ValueError(
            f"the saved buffer {'has' if odd[0] in saved else 'lacks'} the leaf "
            f"{'.'.join(odd[0][1:])}. It is damaged, or from a later release of jaxreplay."
        )
    return jax.tree.unflatten(jax.tree.structure(like), [saved[path] for path in paths])


def _other_key(saved: list[str], wanted: str) -> str:
    if not (match := _KEY.fullmatch("".join(saved))):
        return (
            f"what was saved in this buffer's place has the entries {saved[:8]}, so it is no "
            f"buffer, or one from before jaxreplay 0.3.0. Restore such a train state in the "
            f"release that wrote it, write its buffer with jaxreplay.save, and open that here "
            f"with jaxreplay.load."
        )
    if match[1] == wanted.rpartition("_")[0]:
        return (
            f"the saved buffer differs from this one, {match[1]}, in its template's leaves, in a "
            f"setting that this name has no room for, or in the layout of its table, as a TPU's "
            f"does. Restore it where and as it was made. To move it to another kind of device, "
            f"use jaxreplay.save and load."
        )
    return (
        f"the saved buffer has other settings. It is {match[1]}, but this one is "
        f"{wanted.rpartition('_')[0]}. Restore it into a buffer made as it was, and change the "
        f"settings with jaxreplay.transfer."
    )


# flax


def _to_state_dict(buffer: Buffer) -> dict[str, Any]:
    return traverse_util.unflatten_dict(_by_path(buffer))


def _from_state_dict(like: Buffer, saved: Any) -> Buffer:
    flat = traverse_util.flatten_dict(saved) if isinstance(saved, Mapping) else {}
    flat = {path: leaf for path, leaf in flat.items() if leaf is not None}
    buffer = leaves_0_3.migrated(like, flat) if leaves_0_3.wrote(flat) else _with_leaves(like, flat)
    # flax checks no shapes. A single buffer may restore a stack, which has more leading axes.
    extra = np.ndim(jax.tree.leaves(buffer)[0]) - np.ndim(jax.tree.leaves(like)[0])
    for (path, x), wanted in zip(_by_path(buffer).items(), jax.tree.leaves(like), strict=True):
        if extra < 0 or np.shape(x)[extra:] != np.shape(wanted):
            raise ValueError(
                f"the saved buffer's leaf {'.'.join(path[1:])} has the shape {np.shape(x)}, but "
                f"this one's has {np.shape(wanted)}. Restore it into a stack of as many buffers."
            )
    if not extra:
        gammas.check(like, state.gammas(buffer).__getitem__)
    return buffer


# pickle


def _reduce(buffer: Buffer) -> tuple[Any, ...]:
    config = state.config_of(buffer)
    return unpickle, (config.to_json(), list(map(_beyond_json, config.pools)), _by_path(buffer))


def _beyond_json(pool: Config) -> dict[str, Any]:
    """The user's own containers and functions, and the one setting that follows their order."""

    def tree(spec: Spec | None) -> PyTree:
        return spec and spec.unflatten(leaf.spelled() for leaf in spec.leaves)

    own = {"example": tree(pool.example)}
    if pool.storage == "transitions":
        own["frame_stack"] = pool.frame_stack
    if rule := pool.sampler.custom:
        own["rule"] = rule._asdict() | {"state": tree(rule.state), "params": tree(rule.params)}
    return own


def unpickle(
    described: dict[str, Any], beyond_json: list[dict[str, Any]], leaves: dict[tuple[str, ...], Any]
) -> Buffer:
    """Users' pickles name this function, so it keeps its module, name and arguments for good."""

    def spec(tree: PyTree) -> Spec | None:
        spelled, structure = jax.tree.flatten(tree)
        return None if tree is None else Spec(structure, tuple(map(Leaf.parse, spelled)))

    def with_rule(sampler: SamplerConfig, own: Any) -> SamplerConfig:
        members = tuple(with_rule(x, own) for x in sampler.members)
        rule = sampler.rule and sampler.rule._replace(
            **own | {name: spec(own[name]) for name in ("state", "params")}
        )
        return dataclasses.replace(sampler, members=members, rule=rule)

    def whole(pool: Config, example: PyTree, rule: Any = None, **options: Any) -> Config:
        options |= {"example": spec(example), "sampler": with_rule(pool.sampler, rule)}
        return dataclasses.replace(pool, **options)

    config = BufferConfig.from_json(described)
    pools = tuple(whole(x, **own) for x, own in zip(config.pools, beyond_json, strict=True))
    buffer = _with_leaves(state.abstract(dataclasses.replace(config, pools=pools)), leaves)
    if pools[0].axis_name is None or not all(isinstance(x, jax.Array) for x in leaves.values()):
        return buffer
    return jax.device_put(buffer, state.Members.of(buffer).sharding)


for _cls in Buffer, Mixture:
    serialization.register_serialization_state(_cls, _to_state_dict, _from_state_dict)
    copyreg.pickle(_cls, _reduce)
