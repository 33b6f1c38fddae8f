"""The structure, shapes and dtypes of a template, and the checking of data against them."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.inputs.casts import DType, as_array, cast, fetched
from jaxreplay._src.records import PyTree

Shape = tuple[int, ...]
_WHOLE = "the example"  # An empty path, as users' checkpoints spell it. Never reword it.
_KEYS = {"key<fry>": "threefry2x32", "key<rbg>": "rbg", "key<urbg>": "unsafe_rbg"}


class Leaf(NamedTuple):
    path: str  # such as "obs.pixels"; empty if the template is a bare array
    shape: Shape
    dtype: DType

    def spelled(self) -> str:
        """As stored settings name it, such as "obs.pixels: uint8[84, 84]"."""
        return f"{self.path or _WHOLE}: {self.dtype}{list(self.shape)}"

    @classmethod
    def parse(cls, spelled: str) -> "Leaf":
        if not (match := re.fullmatch(r"(?s)(.*): (\S+)\[([\d, ]*)\]", spelled)):
            raise ValueError(f"the settings are damaged: {spelled!r} describes no leaf.")
        path, name, shape = match[1], match[2], tuple(map(int, re.findall(r"\d+", match[3])))
        dtype = jax.random.key(0, impl=_KEYS[name]).dtype if name in _KEYS else jnp.dtype(name)
        return cls("" if path == _WHOLE else path, shape, dtype)

    def within(self, path: str) -> bool:
        """Whether `path` names this leaf or a subtree that holds it."""
        return path in ("", self.path) or self.path.startswith(f"{path}.")


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: PyTree, is_leaf: Any = None) -> list[tuple[str, Any]]:
    flat, _ = jax.tree.flatten_with_path(tree, is_leaf)
    return [(path_name(path), x) for path, x in flat]


def label(root: str, path: str) -> str:
    return f"{root}.{path}" if path else root


@dataclasses.dataclass(frozen=True, repr=False)
class Spec:
    """Describes one template. Hashable, so that it can be a static field."""

    structure: Any
    leaves: tuple[Leaf, ...]
    apart: tuple[str, ...] = ()  # for a table: the paths that are often read without the others

    @classmethod
    def of(cls, example: PyTree, name: str = "template") -> "Spec":
        leaves = []
        for path, value in named_leaves(example):
            if not isinstance(value, jax.ShapeDtypeStruct):
                value = as_array(value, label(name, path))
            dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
            leaves.append(Leaf(path, tuple(value.shape), dtype))
        if not leaves:
            raise ValueError(f"{name} holds no arrays: got {example!r}.")
        return cls(jax.tree.structure(example), tuple(leaves))

    def __repr__(self) -> str:
        return f"Spec({', '.join(f'{x.path}: {x.dtype}{list(x.shape)}' for x in self.leaves)})"

    @property
    def nbytes(self) -> int:
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self.leaves)

    def unflatten(self, leaves: Iterable[Any]) -> PyTree:
        return self.structure.unflatten(leaves)

    def abstract(self) -> PyTree:
        return self.unflatten(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.leaves)

    def zeros(self, *axes: int) -> PyTree:
        return self.unflatten(jnp.zeros(axes + x.shape, x.dtype) for x in self.leaves)

    def batch_axes(self, tree: PyTree) -> Shape:
        """The leading axes of a tree that `conform` has passed."""
        shape = jax.tree.leaves(tree)[0].shape
        return shape[: len(shape) - len(self.leaves[0].shape)]

    def find(self, path: Any, name: str) -> list[int]:
        """The positions of the leaves at or under `path`."""
        if not isinstance(path, str):
            raise TypeError(f"{name} must name leaves by path, such as 'info.done', got {path!r}.")
        found = [i for i, leaf in enumerate(self.leaves) if leaf.within(path)]
        if not found:
            paths = [leaf.path for leaf in self.leaves]
            raise ValueError(f"{name} names {path!r}, but the leaves are {paths}.")
        return found

    def flatten(self, tree: PyTree, name: str) -> list[Any]:
        """What `tree` holds at each of the template's leaves."""
        try:
            return self.structure.flatten_up_to(tree)
        except (ValueError, TypeError):
            came = [path for path, _ in named_leaves(tree)]
        if isinstance(tree, list) and tree and jax.tree.structure(tree[0]) == self.structure:
            raise ValueError(
                f"{name} is a list of items, but must be one pytree with batch axes. Stack "
                f"them: jax.tree.map(lambda *xs: jnp.stack(xs), *{name})."
            )
        missing = [x.path for x in self.leaves if x.path not in came]
        extra = [path for path in came if path not in {x.path for x in self.leaves}]
        faults = [f"lacks {label(name, path)}" for path in missing]
        faults += [f"has an unexpected {label(name, path)}" for path in extra]
        raise ValueError(
            f"{name} does not have the template's structure: it "
            f"{', '.join(faults[:6]) or 'uses other containers'}. Expected {self.structure}, got "
            f"{jax.tree.structure(tree)}. Build the template as you build the data."
        )

    def conform(self, tree: PyTree, name: str, on_host: bool = False) -> tuple[PyTree, Shape]:
        """`tree` in the template's dtypes, and the leading axes that all its leaves share."""
        arrays, leading = [], {}
        for leaf, value in zip(self.leaves, self.flatten(tree, name), strict=True):
            where = label(name, leaf.path)
            array = cast(fetched(value) if on_host else value, leaf.dtype, where)
            rank = array.ndim - len(leaf.shape)
            if rank < 0 or array.shape[rank:] != leaf.shape:
                raise ValueError(
                    f"{where}: expected shape {leaf.shape} after any batch axes, got "
                    f"{array.shape}. The template must be a single one, without batch axes, and "
                    f"nothing is broadcast. For variable lengths, see jaxreplay.pad."
                )
            arrays.append(array)
            leading[where] = array.shape[:rank]
        (first, batch), *others = leading.items()
        for where, axes in others:
            if axes != batch:
                raise ValueError(
                    f"{where} has batch axes {axes}, but {first} has {batch}. Every leaf needs "
                    f"the same axes before the template's shape; nothing is broadcast."
                )
        return self.unflatten(arrays), batch
