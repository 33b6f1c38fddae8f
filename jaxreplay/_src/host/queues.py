"""Copies adds into a block on the host, in a few microseconds each."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.host.blocks import HEADER, KEPT, MASKED, PADDING, Block, Kind
from jaxreplay._src.inputs.casts import DType, cast
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.arrays import is_key

Convert = Callable[[Any], Any]  # to what NumPy can assign without loss; raises if there is none


class Queue:
    """The waiting adds of one kind."""

    def __init__(self, kind: Kind, can_merge: bool) -> None:
        self.kind, self.can_merge = kind, can_merge
        self.block = kind.zeros()
        self.marks = kind.views(self.block, (kind.time * kind.lanes,))[0]
        self.calls = 0

    @property
    def added(self) -> int:
        return int(np.count_nonzero(self.marks[: self.calls]))

    def sealed(self, numbers: Any = 0) -> Block:
        """A copy of the block, with its header. JAX may read it long after the call returns."""
        block = [x.copy() for x in self.block]
        block[0][0], block[0][1:HEADER] = self.calls, numbers
        return block


class Form:
    """Puts adds with the batch axes `shape` in a queue."""

    def __init__(self, queue: Queue, shape: Shape) -> None:
        self.queue, self._shape, kind = queue, shape, queue.kind
        self._flatten = kind.spec.structure.flatten_up_to
        self._marks, *views = kind.views(queue.block, shape)
        self._priorities = views.pop(0) if kind.has_priority else None
        self._all_kept = np.full(queue.marks.shape[1], PADDING, np.uint32)
        self._all_kept[: math.prod(shape)] = KEPT
        self._leaves = [
            (view, shape + leaf.shape, leaf.dtype, _Converters(leaf.dtype))
            for view, leaf in zip(views, kind.spec.leaves, strict=True)
        ]

    def offer(self, items: PyTree, priority: Any, mask: Any) -> bool:
        """Queue an add, if it has this form. What is wrong with another, the engine will say."""
        try:
            self.put(items, priority, mask)
        except (TypeError, ValueError):
            return False
        return True

    def put(self, items: PyTree, priority: Any, mask: Any) -> None:
        call = self.queue.calls
        for value, (view, shape, dtype, converters) in zip(
            self._flatten(items), self._leaves, strict=True
        ):
            if type(value) is not np.ndarray or value.dtype != dtype:
                value = converters[type(value), getattr(value, "dtype", None)](value)
            if getattr(value, "shape", ()) != shape:
                raise ValueError("another shape")
            view[call] = jax.random.key_data(value) if converters.for_keys else value
        self.queue.marks[call] = self._all_kept
        if mask is not None:
            self._marks[call] = np.where(self._per_row(mask, np.bool_), KEPT, MASKED)
        if self._priorities is not None:
            self._priorities[call] = self._per_row(priority, np.float32)
        self.queue.calls = call + 1  # Only now does any of it count.

    def _per_row(self, value: Any, dtype: DType) -> Any:
        value = cast(value, np.dtype(dtype), "", may_overflow=True)
        if value.shape not in ((), self._shape):
            raise ValueError("another shape")
        return value


class _Converters(dict[tuple[type, DType], Convert]):
    """By a value's type and dtype. The usual narrowing casts are checked quicker than by `cast`."""

    def __init__(self, dtype: DType) -> None:
        self._dtype, self.for_keys = dtype, is_key(dtype)

    def __missing__(self, came: tuple[type, DType]) -> Convert:
        convert = self[came] = _converter(*came, self._dtype)
        return convert


def _converter(kind: type, source: DType, dtype: DType) -> Convert:
    general = functools.partial(cast, dtype=dtype, name="")
    if is_key(dtype):
        return general
    if issubclass(kind, jax.Array):
        return lambda value: general(np.asarray(value))
    if kind is bool or (issubclass(kind, np.generic) and source == dtype):
        return lambda value: value
    scalar = kind in (int, float) or issubclass(kind, np.generic)
    if dtype == np.float32 and (kind in (int, float) or source == np.float64):
        limit = float(jnp.finfo(dtype).max)
    elif dtype == np.int32 and (kind is int or source == np.int64):
        limit = int(jnp.iinfo(dtype).max)
    else:
        return general
    if scalar:
        return lambda value: value if -limit <= value <= limit else general(value)

    def narrowed(value: np.ndarray) -> Any:
        # The sum of squares is the quickest bound that NumPy has, and floats cannot wrap around.
        floats = value.astype(np.float64, copy=False)
        return value if np.vdot(floats, floats) <= limit * limit else general(value)

    return narrowed if kind is np.ndarray else general
