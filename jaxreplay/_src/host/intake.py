"""Checks an add as the engine does, and gives it the axes of a queue."""

import math
from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers.routing import Op
from jaxreplay._src.host.owner import Owner, refuse_tracing
from jaxreplay._src.host.queues import Form
from jaxreplay._src.inputs.signature import ItemSignature, Signature
from jaxreplay._src.records import PyTree


class Intake:
    """Most adds are like the one before, and only have to fit its form."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._forms: dict[tuple[str | None, bool], Form | None] = {}

    def add(self, items: PyTree, priority: Any, mask: Any, pool: str | None) -> None:
        refuse_tracing()
        form = self._forms.get(key := (pool, priority is None))
        if form is None or not self._owner.offer(form, items, priority, mask):
            self._forms[key] = self._add_checked(items, priority, mask, pool)

    def _add_checked(self, items: PyTree, priority: Any, mask: Any, pool: Any) -> Form | None:
        like = self._owner.like
        position, shards = like._router.position(pool), like._router.shards
        signature, lanes = like._router.cores[position].signature, self._owner.lanes(position)
        given, checked = items, _Checked(like._router)
        if bare := lanes == 1 and _is_bare_step(signature, items):
            items = signature.spec.unflatten(map(_with_axis, signature.spec.flatten(items, "")))
        like._with(checked).add(items, priority=priority, mask=mask, pool=pool)
        arrays, shape = checked.arrays, signature.spec.batch_axes(checked.arrays[0])
        if 0 in shape:
            return None
        if bare:
            arrays = given, *jax.tree.map(lambda x: x.reshape(()), arrays[1:])
            shape = ()
        elif isinstance(signature, ItemSignature) and shape[-1:] > (shards,) > (1,):
            arrays = jax.tree.map(lambda x: _by_shard(x, shape, shards), arrays)
            shape = math.prod(shape) // shards, shards
        return self._owner.put(position, shape, *arrays)


class _Checked:
    """Stands in for a router, to catch the arguments of `Buffer.add` once it has checked them."""

    def __init__(self, router: Any) -> None:
        self._router = router

    def __getattr__(self, name: str) -> Any:
        return getattr(self._router, name)

    def write(self, op: Op, *arrays: PyTree, **where: Any) -> Any:
        self.arrays = arrays
        return self._router


def _is_bare_step(signature: Signature, items: PyTree) -> bool:
    """Whether `items` is one step without the axis of environments."""
    if isinstance(signature, ItemSignature):
        return False
    try:
        first = signature.spec.structure.flatten_up_to(items)[0]
        return np.ndim(first) <= len(signature.spec.leaves[0].shape)
    except (TypeError, ValueError):  # the engine will say what is wrong
        return False


def _with_axis(value: Any) -> Any:
    """Python's numbers stay Python's, which fit any width."""
    return value[None] if hasattr(value, "dtype") else [value]


def _by_shard(array: Any, shape: tuple[int, ...], shards: int) -> Any:
    """Items as `[rows, shards]`, each in the shard and the order that its place gave it."""
    if not array.ndim:
        return array
    rest = array.shape[len(shape) :]
    parts = array.reshape(math.prod(shape[:-1]), shards, shape[-1] // shards, *rest)
    return parts.swapaxes(1, 2).reshape(math.prod(shape) // shards, shards, *rest)
