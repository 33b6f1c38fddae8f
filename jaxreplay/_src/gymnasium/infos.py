"""Reads the `info` that a step returns, in the forms of single and vector environments."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.inputs.casts import cast
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree

_PATIENCE = 10_000  # A key counts as missing after the first episode, or after so many steps.
_ALIKE = 0.9  # by difflib's ratio. 'intervention' and 'is_intervention' are less so.


class Info(NamedTuple):
    """One step's `info`. Its methods give a value for each environment that has one, by number."""

    content: Any  # a dict or, under `DictInfoToList`, a list of them
    envs: Shape  # `()` for a single environment, and `(num_envs,)` for a vector of them
    was_reset: np.ndarray  # bool[env]: the step ended an episode, and started the next one too

    def find(self, *keys: str) -> dict[int, Any]:
        """The values under nested `keys` that describe the step itself, and no reset after it."""
        dicts = self.content if isinstance(self.content, list) else [self.content]
        if not (self.was_reset.any() and any("final_info" in x for x in dicts)):
            return self.lookup(keys, np.ones_like(self.was_reset))
        ended = self.lookup(("final_info", *keys), self.was_reset)
        return ended | self.lookup(keys, ~self.was_reset)

    def lookup(self, keys: Sequence[str], where: np.ndarray) -> dict[int, Any]:
        """The values under nested `keys`, of the environments `where`. None counts as no value."""
        value, keys = self.content, list(keys)
        while self.envs and keys and isinstance(value, Mapping):
            if (key := keys.pop(0)) not in value:
                return {}
            # A vector environment marks those that have a key under `_key`.
            where, value = where & np.asarray(value.get(f"_{key}", True), bool), value[key]
        envs = np.flatnonzero(where).tolist()
        values = _unbatched(value, envs) if self.envs else [value] * len(envs)
        for key in keys:
            values = [x.get(key) if isinstance(x, Mapping) else None for x in values]
        return {env: x for env, x in zip(envs, values, strict=True) if x is not None}

    def flags(self, key: str, action: PyTree, is_action_key: bool) -> np.ndarray:
        """bool[env]: who has the key, with a value that does not mean no."""
        flags = np.zeros_like(self.was_reset)
        for env, value in self.find(key).items():
            number, shape = _single(value)
            if isinstance(number, bool):
                flags[env] = number
            elif number != 0 or is_action_key:
                flags[env] = True
            else:  # A zero is a flag that says no, unless it could be an action.
                shapes = [np.shape(x)[len(self.envs) :] for x in jax.tree.leaves(action)]
                flags[env] = bool(shape) and shapes == [shape]
                if not flags[env] and sum(map(math.prod, shapes)) == 1:
                    raise ValueError(
                        f"copy_to names info[{key!r}], which is {value!r}. If that is a flag, make "
                        f"it a bool. If it is the action that was executed, pass "
                        f"action_key={key!r} too."
                    )
        return flags

    def names(self) -> set[Any]:
        """The keys that any of the environments has, also in a `final_info`."""
        dicts = self.content if isinstance(self.content, list) else [self.content]
        finals = [x["final_info"] for x in dicts if isinstance(x.get("final_info"), Mapping)]
        return set().union(*dicts, *finals)


def _single(value: Any) -> tuple[Any, Shape]:
    """The Python number that `value` consists of, or None, and the shape in which it came."""
    if isinstance(value, list | tuple) and len(value) == 1:
        number, shape = _single(value[0])
        return number, (1, *shape)
    shape = tuple(getattr(value, "shape", ()))
    number = value.item() if hasattr(value, "item") and math.prod(shape) == 1 else value
    return number if isinstance(number, int | float) else None, shape


class Spelling:
    """Refuses a key that `info` has never had, once it has one that is spelled nearly the same.

    A key's absence alone proves nothing, since nobody may have intervened.
    """

    def __init__(self, keys: Iterable[str]) -> None:
        self.unseen = set(keys)
        self._harmless: set[Any] = set(self.unseen)

    def check(self, info: Info) -> None:
        names = info.names()
        self.unseen -= names
        for name in names - self._harmless:
            for key in self.unseen:
                if isinstance(name, str) and _are_alike(key, name):
                    raise ValueError(
                        f"action_key or copy_to names {key!r}, which no step's info has had, but "
                        f"this one has {name!r}. Correct the spelling. If those are two keys, let "
                        f"info[{key!r}] be None in the steps that lack it."
                    )
            self._harmless.add(name)


def _are_alike(key: str, name: str) -> bool:
    """Numbered keys differ on purpose, and a vector environment's masks begin with `_`."""
    if name.startswith("_") or re.findall(r"\d+", key) != re.findall(r"\d+", name):
        return False
    return difflib.SequenceMatcher(None, key.lower(), name.lower()).ratio() >= _ALIKE


def _unbatched(value: Any, envs: list[int]) -> list[Any]:
    """The parts of a vector environment's `value` that belong to these environments."""
    if isinstance(value, Mapping):
        columns = {key: _unbatched(x, envs) for key, x in value.items()}
        return [{key: x[i] for key, x in columns.items()} for i in range(len(envs))]
    if not isinstance(value, list | tuple) and not (value := np.asarray(value)).ndim:
        return [value[()]] * len(envs)
    return [value[env] for env in envs]


class Extras:
    """Picks `Step.extras` out of each info. `example` has the wanted keys, in nested dicts too."""

    def __init__(self, example: Mapping[str, PyTree]) -> None:
        leaves, self._structure = jax.tree.flatten_with_path(example)
        self._leaves = {tuple(x.key for x in path): leaf for path, leaf in leaves}
        self._unseen, self._steps = set(self._leaves), 0

    def of(self, info: Info, done: np.ndarray) -> PyTree:
        leaves = []
        for keys, leaf in self._leaves.items():
            values = np.zeros((len(done), *leaf.shape), leaf.dtype)
            if found := info.find(*keys):
                self._unseen.discard(keys)
                values[list(found)] = _checked(list(found.values()), leaf, _name(keys))
            leaves.append(values if info.envs else values[0])
        self._steps += 1
        if self._unseen and (done.any() or self._steps == _PATIENCE):
            names = ", ".join(sorted(map(_name, self._unseen)))
            self._unseen.clear()
            present = list(info.content[0] if isinstance(info.content, list) else info.content)
            warn(
                f"extras names {names}, which no step has had so far, so zeros are stored. This "
                f"step's info has {present}."
            )
        return jax.tree.unflatten(self._structure, leaves)


def _name(keys: Sequence[str]) -> str:
    return "info" + "".join(f"[{key!r}]" for key in keys)


def _checked(values: list[Any], leaf: Any, name: str) -> Any:
    array = cast(values, leaf.dtype, name)
    if array.shape[1:] != leaf.shape:
        raise ValueError(
            f"{name} has shape {array.shape[1:]}, but its template in extras has {leaf.shape}."
        )
    return array
