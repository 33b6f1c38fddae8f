"""Picks `Step.extras` out of the `info` that an environment returns."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.inputs.casts import cast
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree

_PATIENCE = 10_000  # A key is missed after the first episode, or after so many steps.


class Extras:
    """`example` has the wanted keys, perhaps in nested dicts. `envs` is `()` or `(num_envs,)`."""

    def __init__(self, example: Mapping[str, PyTree], envs: Shape) -> None:
        self._paths, self._structure = (
            jax.tree.leaves_with_path(example),
            jax.tree.structure(example),
        )
        self._envs, self._steps = envs, 0
        self._unseen = {path for path, _ in self._paths}

    def of(self, info: Any, done: np.ndarray, resets_at_once: bool) -> PyTree:
        """If the environment `resets_at_once`, an episode's last info is under `final_info`."""
        is_final = done & resets_at_once
        leaves = []
        for path, leaf in self._paths:
            keys, values = [x.key for x in path], np.zeros((len(done), *leaf.shape), leaf.dtype)
            for where, route in (~is_final, keys), (is_final, ["final_info", *keys]):
                has, found = self._lookup(info, route, where)
                if has.any():
                    self._unseen.discard(path)
                    values[has] = _checked(found, leaf, keys)
            leaves.append(values if self._envs else values[0])
        self._steps += 1
        if self._unseen and (done.any() or self._steps == _PATIENCE):
            names = sorted(map(jax.tree_util.keystr, self._unseen))
            self._unseen.clear()
            keys = list(info[0] if isinstance(info, list) else info)
            warn(
                f"extras names info{', info'.join(names)}, which no step has had so far, so zeros "
                f"are stored. This step's info has {keys}."
            )
        return jax.tree.unflatten(self._structure, leaves)

    def _lookup(self, info: Any, keys: list[str], where: np.ndarray) -> tuple[np.ndarray, Any]:
        """Which of the environments `where` have a value under these keys, and their values."""
        if self._envs and isinstance(info, Mapping):  # A vector marks who has a key under `_key`.
            for key in keys:
                if not isinstance(info, Mapping) or key not in info:
                    return where & False, None
                where, info = where & np.asarray(info.get(f"_{key}", True)), info[key]
            return where, list(np.asarray(info)[where]) if np.ndim(info) else [info] * where.sum()
        values = list(info) if self._envs else [info]
        for key in keys:
            values = [x.get(key) if isinstance(x, Mapping) else None for x in values]
        where = where & np.array([x is not None for x in values])
        return where, [x for x, has in zip(values, where, strict=True) if has]


def _checked(values: list[Any], leaf: Any, keys: list[str]) -> Any:
    name = "info" + "".join(f"[{key!r}]" for key in keys)
    array = cast(values, leaf.dtype, name)
    if array.shape[1:] != leaf.shape:
        raise ValueError(
            f"{name} has shape {array.shape[1:]}, but its example in extras has {leaf.shape}."
        )
    return array
