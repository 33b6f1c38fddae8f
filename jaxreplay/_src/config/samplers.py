"""A sampler's static options."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax

from jaxreplay._src.inputs.spec import Leaf, Spec


class Rule(NamedTuple):
    """What a `Custom` sampler was given.

    JSON holds no functions or containers. In a config that was read from it, the functions are
    None, and the state and the params are tuples of their leaves.
    """

    init: Any
    update: Any
    mass: Any
    state: Spec  # of one example
    params: Spec | None


@dataclasses.dataclass(frozen=True)
class SamplerConfig:
    """What may be traced, such as alpha or shares, is state, and no part of this."""

    name: str  # of the public class
    options: tuple[tuple[str, Any], ...] = ()  # by name, with values that JSON can hold
    members: tuple["SamplerConfig", ...] = ()  # of a Blend
    rule: Rule | None = None  # of a Custom

    def option(self, name: str) -> Any:
        """That option of this sampler or of a member, or None if none has it."""
        return {key: x for own in (self, *self.members) for key, x in own.options}.get(name)

    def uses(self, *names: str) -> bool:
        """Whether this sampler or a member is of one of these classes."""
        return any(own.name in names for own in (self, *self.members))

    @property
    def has_priorities(self) -> bool:
        return self.uses("Proportional", "RankBased", "Custom")

    @property
    def custom(self) -> Rule | None:
        """The rule of this sampler or of a member, if one is a `Custom`."""
        return next((own.rule for own in (self, *self.members) if own.rule), None)

    def to_json(self) -> dict[str, Any]:
        members = {"members": [x.to_json() for x in self.members]} if self.members else {}
        return {"sampler": self.name, **dict(self.options), **members}

    @classmethod
    def from_json(cls, settings: Mapping[str, Any]) -> Self:
        options = dict(settings)
        name, members = options.pop("sampler"), options.pop("members", ())
        rule = None
        if name == "Custom":
            params = None if options["params"] == "None" else _leaves_in(options["params"])
            rule = Rule(None, None, None, _leaves_in(options["state"]), params)
        return cls(name, tuple(options.items()), tuple(map(cls.from_json, members)), rule)


def _leaves_in(text: str) -> Spec:
    """A tuple of the leaves that the `repr` of a `Spec` lists."""
    found = re.findall(r": (\S+?\[[\d, ]*\])[,)]", text)
    leaves = tuple(Leaf.parse(f"{i}: {x}") for i, x in enumerate(found))
    return Spec(jax.tree.structure((0,) * len(leaves)), leaves)
