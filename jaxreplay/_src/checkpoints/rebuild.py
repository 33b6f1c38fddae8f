"""Makes an abstract buffer from a manifest, through the public constructors."""

import functools
import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.mixture import mixture
from jaxreplay._src.buffers.rows import Blend, Custom, folded, sampler_from_settings
from jaxreplay._src.buffers.sharded import sharded
from jaxreplay._src.checkpoints import containers, formats
from jaxreplay._src.checkpoints.folders import Manifest
from jaxreplay._src.checkpoints.formats import Settings
from jaxreplay._src.checkpoints.locations import Location
from jaxreplay._src.constructors import item_buffer, sequence_buffer, transition_buffer
from jaxreplay._src.inputs.spec import Leaf
from jaxreplay._src.records import Step, Transition
from jaxreplay._src.sampling.base import Sampler

_CONSTRUCTORS: dict[str, Callable[..., Buffer]] = {
    "items": item_buffer,
    "transitions": transition_buffer,
    "sequences": sequence_buffer,
}
_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


def rebuild(root: Location, manifest: Manifest, inert: bool) -> Buffer:
    described = [manifest.get(key) for key in ("settings", "containers", "axis")]
    try:
        setting = jax.dtypes.canonicalize_dtype(float), *jax.devices()
        return _abstract(json.dumps(described), inert, setting)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"the buffer in {root} cannot be rebuilt from its manifest. Pass `like`, a buffer made "
            f"with the same arguments, or mend the cause: {error}"
        ) from error


@functools.lru_cache(1)  # A load starts again if a save replaces its files.
def _abstract(described: str, inert: bool, _setting: Any) -> Buffer:
    settings, trees, axis = json.loads(described)
    each_pool = list(formats.by_pool(settings).values())
    yields_transitions = any(own["storage"] == "transitions" for own in each_pool)

    def make() -> Buffer:
        pools = [
            _single(own, tree, axis or "data", yields_transitions, inert)
            for own, tree in zip(each_pool, trees or [None] * len(each_pool), strict=True)
        ]
        if settings["storage"] != "mixture":
            return pools[0]
        names = settings["pools"]
        return mixture(dict(zip(names, pools, strict=True)), dict.fromkeys(names, 1))

    axes = tuple(settings[formats.VMAPPED])
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(axes + x.shape, x.dtype), jax.eval_shape(make)
    )


def _single(
    settings: Settings, tree: Any, axis: str, yields_transitions: bool, inert: bool
) -> Buffer:
    options = {key: x for key, x in settings.items() if not key.startswith("leaf ")}
    storage, shards = options.pop("storage"), options.pop("shards", None)
    options["sampler"] = _sampler(options, inert)

    leaves = formats.leaves_of(settings)
    paths, shapes = [x.path for x in leaves], [_abstract_leaf(x) for x in leaves]
    example = (
        containers.from_paths(paths, shapes) if tree is None else containers.build(tree, shapes)
    )
    if storage == "transitions":
        example = Step(**{"action": None, "truncated": None} | example)
        stacks = zip(paths, options["frame_stack"], strict=False)  # the observation comes first
        options["frame_stack"] = {path[len("obs.") :]: k for path, k in stacks if k is not None}
    elif yields_transitions:  # as the other pools of this mixture do
        example = Transition(**{"action": None, "extras": None} | example)
    if options.get("evict") == "reservoir":
        options["key"] = jax.random.key(0)

    if shards is None:
        return _CONSTRUCTORS[storage](example, **options)
    if "num_envs" in options:  # the file counts those of one shard
        options["num_envs"] *= shards
    devices = jax.devices()
    if len(devices) == shards or (len(devices) > shards and jax.process_count() == 1):
        mesh = jax.make_mesh((shards,), (axis,), devices=devices[:shards])
        return sharded(_CONSTRUCTORS[storage], example, mesh=mesh, **options)
    split = {name: options[name] // shards for name in ("capacity", "num_envs") if name in options}
    return folded(_CONSTRUCTORS[storage](example, **options | split), shards, axis)


def _sampler(settings: Settings, inert: bool) -> Sampler:
    """The sampler that `settings` describe. Its entries are removed from them."""
    if inert and settings["sampler"] == "Blend":
        members = [_sampler(dict(x), inert) for x in settings["members"]]
        del settings["sampler"], settings["members"]
        return Blend([(1, x) for x in members])
    if not inert or settings["sampler"] != "Custom":
        return sampler_from_settings(settings)
    del settings["sampler"]
    state, params = (
        tuple(jnp.zeros_like(_abstract_leaf(x)) for x in formats.leaves_in(settings.pop(name)))
        for name in ("state", "params")
    )
    return Custom(lambda _: state, lambda state, *_: state, lambda *_: 0.0, params or None)


def _abstract_leaf(leaf: Leaf) -> jax.ShapeDtypeStruct:
    if leaf.dtype in _KEYS:
        return jax.ShapeDtypeStruct(leaf.shape, jax.random.key(0, impl=_KEYS[leaf.dtype]).dtype)
    dtype = jnp.dtype(leaf.dtype)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"{leaf.path or 'the example'} is {dtype}, which needs "
            f"jax.config.update('jax_enable_x64', True)."
        )
    return jax.ShapeDtypeStruct(leaf.shape, dtype)
