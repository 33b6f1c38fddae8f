"""Lets a buffer's own methods act on a memory, so that no operation is written twice."""

from typing import Any, Self

import jax
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.routing import Op, Router
from jaxreplay._src.host.owner import Owner
from jaxreplay._src.records import Index, PyTree


@jax.tree_util.register_pytree_node_class
class Live:
    """Stands in a `Buffer` for its router. The buffer checks the arguments, and the owner runs."""

    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._owner.buffer._router, name)

    def tree_flatten(self) -> tuple[list[Router], None]:
        """A jitted function that is given this gets the real router."""
        return [self._owner.buffer._router], None

    @classmethod
    def tree_unflatten(cls, _: None, children: list[Router]) -> Router:
        return children[0]

    def write(
        self, op: Op, *args: PyTree, axis: int | None = None, pool: int | None = None
    ) -> Self:
        self._owner.write((_write, op, axis, pool), *args)
        return self

    def write_at(self, op: Op, index: Index, *rows: PyTree) -> Self:
        self._owner.write((_write_at, op), index, *rows)
        return self

    def update_at(self, op: Op, index: Index, *rows: PyTree, drawn: Index) -> Self:
        return self.write_at(op, index, *rows)

    def read(self, op: Op, axis: int = 0) -> Any:
        return self._owner.read((_read, op, axis))

    survey = read

    def read_at(self, op: Op, index: Index, *rows: PyTree) -> Any:
        return self._owner.read((_read_at, op), index, *rows)

    def epoch(self, key: Array, batch_size: int) -> Index:
        return self._owner.read((_epoch, batch_size), key)

    def replace(self, **fields: Any) -> Self:
        buffer = self._owner.buffer
        self._owner.hold(buffer._with(buffer._router.replace(**fields)), {})
        return self


def _write(buffer: Buffer, op: Op, axis: int | None, pool: int | None, *args: PyTree) -> Buffer:
    return buffer._with(buffer._router.write(op, *args, axis=axis, pool=pool))


def _write_at(buffer: Buffer, op: Op, *args: Any) -> Buffer:
    return buffer._with(buffer._router.write_at(op, *args))


def _read(buffer: Buffer, op: Op, axis: int) -> Any:
    return buffer._router.read(op, axis)


def _read_at(buffer: Buffer, op: Op, *args: Any) -> Any:
    return buffer._router.read_at(op, *args)


def _epoch(buffer: Buffer, batch_size: int, key: Array) -> Index:
    return buffer._router.epoch(key, batch_size)
