"""Brings variable-length data to a template's fixed shapes, on the host."""

from typing import Any

import numpy as np

from jaxreplay._src.inputs.casts import as_array, cast
from jaxreplay._src.inputs.spec import Leaf, Spec, label
from jaxreplay._src.records import PyTree


def pad(example: PyTree, items: PyTree, *, fill: Any = 0) -> tuple[PyTree, PyTree]:
    """Pad an item, or a list of items, to the template's shapes.

    Args:
        example: The template, as given to the buffer. Its shapes are the largest allowed.
        items: One item, whose leaves are arrays or nested lists, or a list of such items.
        fill: The padding value, which must fit every padded leaf. A bool leaf takes `bool(fill)`.

    Returns:
        The padded NumPy arrays, and their lengths in the same structure. A list of items gives
        both a leading axis. A scalar's length is None. A leaf with one axis has one length. A leaf
        with more has a tuple: how many rows, then the length of each row, and so on.

    Example:
        >>> template = {"tokens": np.zeros(4, int), "choices": np.zeros((3, 2), int)}
        >>> item, lengths = jaxreplay.pad(template, {"tokens": [7, 8], "choices": [[1], [2, 3]]})
        >>> item["tokens"].tolist(), item["choices"].tolist()
        ([7, 8, 0, 0], [[1, 0], [2, 3], [0, 0]])
        >>> int(lengths["tokens"]), [x.tolist() for x in lengths["choices"]]
        (2, [2, [1, 2, 0]])
    """
    if isinstance(example, list):
        raise TypeError("a template that is a list is like a list of items. Make it a tuple.")
    spec = Spec.of(example)
    many = isinstance(items, list)
    if many and spec.structure.num_nodes == 1:  # a bare array's value may itself be a list
        many = _nesting(items) > len(spec.leaves[0].shape)
    names = [f"items[{i}]" for i in range(len(items))] if many else ["item"]
    rows = [
        spec.flatten(x, name) for x, name in zip(items if many else [items], names, strict=True)
    ]

    padded, lengths = [], []
    for i, leaf in enumerate(spec.leaves):
        values = np.full((len(rows), *leaf.shape), _fill(fill, leaf), leaf.dtype)
        sizes = [np.zeros(values.shape[: axis + 1], np.int32) for axis in range(len(leaf.shape))]
        for r, (row, name) in enumerate(zip(rows, names, strict=True)):
            _place(row[i], (r,), values, sizes, leaf, label(name, leaf.path))
        if not many:
            values, sizes = values[0], [size[0] for size in sizes]
        padded.append(values)
        lengths.append(tuple(sizes) if len(sizes) > 1 else sizes[0] if sizes else None)
    return spec.unflatten(padded), spec.unflatten(lengths)


def _fill(fill: Any, leaf: Leaf) -> Any:
    """The padding value in the leaf's dtype. A scalar is never padded, so any value suits it."""
    if not leaf.shape:
        return 0
    number = as_array(fill, "fill")
    if number.size == 1 and np.isfinite(number) and number == int(number.item().real):
        fill = int(number.item().real)  # 0.0 and -1.0 suit integers too
    if leaf.dtype == np.bool_:
        return bool(fill)
    return cast(fill, leaf.dtype, f"fill, for {label('template', leaf.path)}")


def _nesting(value: Any) -> int:
    if isinstance(value, list | tuple):
        return 1 + max(map(_nesting, value), default=0)
    return np.ndim(value)


def _place(
    value: Any, at: tuple[int, ...], out: np.ndarray, sizes: list[np.ndarray], leaf: Leaf, name: str
) -> None:
    """Copy `value` into the start of `out[at]`, and record its lengths."""
    axis, axes_left = len(at) - 1, out.ndim - len(at)
    if axes_left < 2 or not isinstance(value, list | tuple):
        array = as_array(value, name)
        if array.ndim != axes_left and (array.shape != (0,) or axes_left == 0):
            raise ValueError(
                f"{name}: expected {axes_left} axes, at most {leaf.shape[axis:]}, got shape "
                f"{array.shape}."
            )
    if axes_left == 0:
        out[at] = cast(value, leaf.dtype, name)
        return
    if len(value) > leaf.shape[axis]:
        raise ValueError(
            f"{name} has length {len(value)}, but the template allows {leaf.shape[axis]}. Shorten "
            f"it, or build the buffer from a longer template."
        )
    sizes[axis][at] = len(value)
    if axes_left > 1:
        for i, part in enumerate(value):
            _place(part, (*at, i), out, sizes, leaf, f"{name}[{i}]")
    elif len(value):
        out[at][: len(value)] = cast(value, leaf.dtype, name)
