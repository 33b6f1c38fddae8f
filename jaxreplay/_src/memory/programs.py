"""The compiled programs that change a memory's buffer. None holds any code of the user's."""

import functools
from typing import Any

import jax
from jax import Array, lax

from jaxreplay._src.buffers import rows
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Change, Settings
from jaxreplay._src.memory.adds import Form
from jaxreplay._src.memory.draws import Draw
from jaxreplay._src.memory.host_table import Write, take_writes
from jaxreplay._src.records import Index
from jaxreplay._src.xla.compat import one_thread_options

Leaves = list[Array]
# XLA hands CPU kernels to other threads, which for fewer bytes takes longer than the work.
WORTH_SPLITTING = 2**22


class Programs:
    """For buffers of one `structure`. They take its leaves, which is quicker than the pytree."""

    def __init__(self, structure: Any, pools: tuple[Settings, ...], on_host: bool) -> None:
        self.structure = structure
        # Programs are compiled for a form, so equal arguments must give the same object.
        self.form = functools.cache(
            lambda i, has_priority, envs: Form(i, pools[i], has_priority, envs, on_host)
        )
        jit, unsplit = functools.partial(jax.jit, donate_argnums=0), one_thread_options()
        self.small_step = jit(self._step, static_argnums=(1, 2), compiler_options=unsplit)
        self.large_step = jit(self._step, static_argnums=(1, 2))
        self.add_each = jit(self._add_each, static_argnums=1, compiler_options=unsplit)
        self.write = jit(lambda leaves, change: _kept(rows.apply(self._buffer(leaves), change)))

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
        buffer, header = self._buffer(leaves), draw.WORDS if draw else 0
        if update is not None:
            *index, priorities, mask = update
            buffer = buffer.update_priorities(Index(*index), priorities, mask=mask)
        if form is not None:
            change: Change = form.change(words[header:], sent)
            buffer = rows.apply(buffer, change)
        return *_kept(buffer), draw and draw(buffer, words[:header])

    def _add_each(self, leaves: Leaves, form: Form, words: Array, sent: list[Array]) -> Leaves:
        """One add for each row of `words` and `sent`."""

        def add(leaves: Leaves, inputs: Any) -> tuple[Leaves, None]:
            return self._step(leaves, form, None, None, *inputs)[0], None

        return lax.scan(add, leaves, (words, sent))[0]


def _kept(buffer: Buffer) -> tuple[Leaves, list[Write]]:
    buffer, writes = take_writes(buffer)
    return jax.tree.leaves(buffer), writes


programs_for = functools.lru_cache(64)(Programs)  # Memories of the same settings share them.
