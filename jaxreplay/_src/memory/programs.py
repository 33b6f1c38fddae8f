"""The compiled programs that change a memory's buffer. None holds any code of the user's."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.config import Config
from jaxreplay._src.memory.adds import Form
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.host_table import Write, take_writes
from jaxreplay._src.records import Index, PyTree
from jaxreplay._src.xla.compat import one_thread_options
from jaxreplay._src.xla.dtypes import key_bits

Leaves = list[Array]
# For each pool and each write: its flat rows, and the table's leaves there, with keys as bits.
OldRows = list[list[tuple[Any, list[Any]]]]
# XLA hands CPU kernels to other threads, which for fewer bytes takes longer than the work.
WORTH_SPLITTING = 2**22


class Programs:
    """For buffers of one `structure`. They take its leaves, which is quicker than the pytree."""

    def __init__(self, structure: Any, pools: tuple[Config, ...], on_host: bool) -> None:
        self.structure, self._pools = structure, pools
        # Programs are compiled for a form, so equal arguments must give the same object.
        self.form = functools.cache(
            lambda i, has_priority, envs: Form(i, pools[i], has_priority, envs, on_host)
        )
        jit, unsplit = functools.partial(jax.jit, donate_argnums=0), one_thread_options()
        self.small_step = jit(self._step, static_argnums=(1, 2), compiler_options=unsplit)
        self.large_step = jit(self._step, static_argnums=(1, 2))
        self.add_each = jit(self._add_each, static_argnums=1, compiler_options=unsplit)
        self.write = jit(lambda leaves, change: _kept(state.apply(self._buffer(leaves), change)))
        # These two change nothing. They give the rows that `_step` and `write` would overwrite.
        self._before_step = jax.jit(self._dry_step, static_argnums=1, compiler_options=unsplit)
        self.before_write = jax.jit(
            lambda leaves, change: _old_rows(state.apply(self._dry(leaves), change))
        )

    def before_step(self, leaves: Leaves, form: Form, update: Any, *add: Any) -> OldRows:
        matters = self._pools[form.pool].evict == "lowest_priority"  # If not, fewer are compiled.
        return self._before_step(leaves, form, update if matters else None, *add)

    def _buffer(self, leaves: Leaves) -> Buffer:
        return self.structure.unflatten(leaves)

    def _step(
        self,
        leaves: Leaves,
        form: Form | None,
        draw: Draw | None,
        update: tuple[Any, ...] | None,
        words: Array,
        sent: list[Array],
    ) -> tuple[Leaves, list[Write], Any]:
        """Update priorities, add and draw, each if asked. `words` starts with the draw's."""
        header = draw.WORDS if draw else 0
        buffer = _changed(self._buffer(leaves), form, update, words[header:], sent)
        return *_kept(buffer), draw and draw(buffer, words[:header])

    def _add_each(self, leaves: Leaves, form: Form, words: Array, sent: list[Array]) -> Leaves:
        """One add for each row of `words` and `sent`."""

        def add(leaves: Leaves, inputs: Any) -> tuple[Leaves, None]:
            return self._step(leaves, form, None, None, *inputs)[0], None

        return lax.scan(add, leaves, (words, sent))[0]

    def _dry(self, leaves: Leaves) -> Buffer:
        buffer = self._buffer(leaves)
        return state.with_tables(buffer, [_DryTable(x, []) for x in state.tables(buffer)])

    def _dry_step(self, leaves: Leaves, form: Form, *inputs: Any) -> OldRows:
        return _old_rows(_changed(self._dry(leaves), form, *inputs))


class _DryTable(struct.PyTreeNode):
    """Stands in for a table. In place of writing rows, it notes what they hold."""

    table: Any
    old_rows: list[tuple[Array, list[Array]]]

    spec = property(lambda self: self.table.spec)
    rows = property(lambda self: self.table.rows)

    def read(self, rows: Array) -> PyTree:
        return self.table.read(rows)

    def write(self, rows: Array, _: PyTree) -> Self:
        leaves = list(map(key_bits, jax.tree.leaves(self.read(rows.ravel()))))
        return self.replace(old_rows=[*self.old_rows, (rows.ravel(), leaves)])


def _changed(
    buffer: Buffer, form: Form | None, update: Any, words: Array, sent: list[Array]
) -> Buffer:
    if update is not None:
        *index, priorities, mask = update
        buffer = buffer.update_priorities(Index(*index), priorities, mask=mask)
    return buffer if form is None else state.apply(buffer, form.change(words, sent))


def _old_rows(buffer: Buffer) -> OldRows:
    return [table.old_rows for table in state.tables(buffer)]


def _kept(buffer: Buffer) -> tuple[Leaves, list[Write]]:
    buffer, writes = take_writes(buffer)
    return jax.tree.leaves(buffer), writes


programs_for = functools.lru_cache(64)(Programs)  # Memories of the same settings share them.


@jax.jit
def copied(tree: PyTree) -> Any:
    """In arrays of its own. `device_put` may share them even if told not to."""
    return jax.tree.map(jnp.copy, tree)
