"""The config of a whole buffer, and its JSON, which is that of a checkpoint's manifest."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax

from jaxreplay._src.config.kinds import Config, ItemConfig, SequenceConfig, TransitionConfig
from jaxreplay._src.config.samplers import SamplerConfig
from jaxreplay._src.inputs import containers
from jaxreplay._src.inputs.spec import Leaf, Spec, named_leaves
from jaxreplay._src.records import Step, Transition

Json = dict[str, Any]
_KINDS: dict[str, type[Config]] = {
    kind.storage: kind for kind in (ItemConfig, TransitionConfig, SequenceConfig)
}


@dataclasses.dataclass(frozen=True)
class BufferConfig:
    """A buffer that is no mixture has one pool, which has no name."""

    pools: tuple[Config, ...]
    names: tuple[str, ...] = ()

    def position(self, pool: Any) -> int:
        """Which pool the argument `pool` names."""
        if not self.names and pool is not None:
            raise TypeError(
                f"pool={pool!r} is for a jaxreplay.mixture, and this buffer has no pools. Leave "
                f"it out."
            )
        if self.names and (not isinstance(pool, str) or pool not in self.names):
            raise ValueError(f"pool must be one of {list(self.names)}, got {pool!r}.")
        return self.names.index(pool) if self.names else 0

    def prefix(self, pool: int) -> str:
        """What the names of that pool's logical arrays start with."""
        return f"pools-{pool}-" if self.names else ""

    def to_json(self) -> Json:
        """The flat "settings", the templates' "containers" and, for shards, the mesh's "axis"."""
        first, settings = self.pools[0], _settings(self.pools[0])
        if self.names:
            settings = {"storage": "mixture", "pools": list(self.names)}
            for name, pool in zip(self.names, self.pools, strict=True):
                settings |= {_head(name) + key: x for key, x in _settings(pool).items()}
        trees = [containers.describe(pool.example) for pool in self.pools]
        axis = {} if first.axis_name is None else {"axis": first.axis_name}
        return {"settings": settings, "containers": trees} | axis

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`, but for the user's own classes and functions.

        Containers other than dicts, lists and tuples come back as dicts, whose leaves may be in
        another order. A `Custom` sampler comes back without its functions.
        """
        settings = described["settings"]
        names = tuple(settings["pools"]) if settings["storage"] == "mixture" else ()
        each = [
            {key.removeprefix(head): x for key, x in settings.items() if key.startswith(head)}
            for head in [*map(_head, names)] or [""]
        ]
        trees = described.get("containers") or [None] * len(each)  # Format 1 has none.
        axis = described.get("axis", "data")
        axis = tuple(axis) if isinstance(axis, list) else axis
        has_transitions = any(own["storage"] == "transitions" for own in each)
        pools = (_pool(*x, axis, has_transitions) for x in zip(each, trees, strict=True))
        return cls(tuple(pools), names)

    def differences(self, saved: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        """By name, each of the `saved` settings that is not as here, with both values."""
        own = self.to_json()["settings"]
        defaults = {
            head + field.name: field.default
            for head, pool in zip([*map(_head, self.names)] or [""], self.pools, strict=True)
            for field in pool.option_fields()
            if field.default is not dataclasses.MISSING
        }
        both = {
            key: [x.get(key, defaults.get(key)) for x in (saved, own)] for key in {**saved, **own}
        }
        return {key: (theirs, ours) for key, (theirs, ours) in both.items() if theirs != ours}


def _head(pool: str) -> str:
    return f"pool {pool!r}, "


def _settings(pool: Config) -> Json:
    found: Json = {"storage": pool.storage}
    for field in pool.option_fields():
        if (value := getattr(pool, field.name)) != field.default:
            found[field.name] = list(value) if isinstance(value, tuple) else value
    if pool.axis_name is not None:  # The stored capacity is the total, but `num_envs` is a shard's.
        found |= {"shards": pool.shards, "capacity": pool.capacity * pool.shards}
    for i, leaf in enumerate(pool.example.leaves):
        found[f"leaf {i}"] = leaf.spelled()
    return found | pool.sampler.to_json()


def _pool(settings: Json, tree: Any, axis: Any, beside_transitions: bool) -> Config:
    kind, leaves = _KINDS[settings.pop("storage")], list[Leaf]()
    while (spelled := settings.pop(f"leaf {len(leaves)}", None)) is not None:
        leaves.append(Leaf.parse(spelled))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
    if tree is None:
        example = containers.from_paths([x.path for x in leaves], shapes)
    else:
        example = containers.build(tree, shapes)
    if kind is TransitionConfig:
        example = Step(**{"action": None, "truncated": None} | example)
    elif beside_transitions:  # All pools of a mixture yield the same structure.
        example = Transition(**{"action": None, "extras": None} | example)
    # `Spec.of` would narrow 64-bit leaves while x64 is off.
    named = named_leaves(example)
    spec = Spec(jax.tree.structure(example), tuple(Leaf(k, x.shape, x.dtype) for k, x in named))
    if stacks := settings.get("frame_stack"):  # The observation's leaves come first.
        by_leaf = dict(zip(map(id, shapes), stacks, strict=False))
        settings["frame_stack"] = [by_leaf[id(x)] for _, x in named[: len(stacks)]]

    options = {x.name: settings.pop(x.name) for x in kind.option_fields() if x.name in settings}
    if (shards := settings.pop("shards", None)) is not None:
        options |= {"shards": shards, "axis_name": axis, "capacity": options["capacity"] // shards}
    return kind(example=spec, sampler=SamplerConfig.from_json(settings), **options)
