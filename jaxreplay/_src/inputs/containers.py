"""A template's containers as JSON, so that `load` can rebuild them without running any code.

A leaf is its number, None is null, and a container is `{"dict": [[key, child], ...]}`,
`{"list": [...]}` or `{"tuple": [...]}`. Any other container is described as a dict.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax

from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree


def describe(spec: Spec) -> Any:
    numbers = itertools.count()

    def described(node: PyTree) -> Any:
        if node is None or isinstance(node, jax.ShapeDtypeStruct):
            return None if node is None else next(numbers)
        flat, _ = jax.tree.flatten_with_path(node, lambda x: x is not node)
        children = [described(child) for _, child in flat]
        if type(node) in (list, tuple):
            return {type(node).__name__: children}
        keys: list[Any] = [jax.tree_util.keystr(path, simple=True) for path, _ in flat]
        if type(node) is dict and all(type(key) in (int, bool, float) for key in node):
            keys = sorted(node)
        return {"dict": [list(pair) for pair in zip(keys, children, strict=True)]}

    return described(spec.abstract())


def build(description: Any, leaves: Sequence[Any]) -> PyTree:
    if description is None or isinstance(description, int):
        return None if description is None else leaves[description]
    ((kind, children),) = description.items()
    if kind == "dict":
        return {key: build(child, leaves) for key, child in children}
    return {"list": list, "tuple": tuple}[kind](build(child, leaves) for child in children)


def from_paths(paths: Sequence[str], leaves: Sequence[Any]) -> PyTree:
    """Nested dicts with these leaves at these dotted paths."""
    if list(paths) == [""]:
        return leaves[0]
    if "" in paths:
        raise ValueError("its paths do not tell the containers apart")
    groups: dict[str, list[tuple[str, Any]]] = {}
    for path, leaf in zip(paths, leaves, strict=True):
        key, _, rest = path.partition(".")
        groups.setdefault(key, []).append((rest, leaf))
    return {key: from_paths(*zip(*group, strict=True)) for key, group in groups.items()}
