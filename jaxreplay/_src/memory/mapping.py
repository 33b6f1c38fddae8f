"""`map_data` for a memory. The user's function runs in a program that donates nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._src import state
from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.memory.captures import Watched
from jaxreplay._src.memory.owner import Owner

_MOST_ROWS = 4096  # in a chunk, since the function may be a large network


def map_data(owner: Owner, fn: Watched, args: tuple[Any, ...], pool: str | None) -> None:
    """Call it during a turn. All pools are traced first, so a refusal changes none."""
    config, inputs = owner.config, jax.tree.map(owner.usable, (fn.arrays, args))
    if config.pools[0].axis_name is not None:
        whole = _program(fn, None, _mapped_whole)
        whole.trace(owner.like, *inputs)
        return owner.run(
            lambda: owner.hold(jax.block_until_ready(whole(owner.buffer, *inputs)), None)
        )

    work = []
    for i in range(len(config.pools)) if pool is None else [config.position(pool)]:
        own, program = config.pools[i], _program(fn, i, functools.partial(_mapped_chunk, i))
        row_bytes = max(own.example_bytes, state.CHUNK_BYTES // _MOST_ROWS)
        chunks = state.Chunks(own.capacity, row_bytes, "Mapping")
        program.trace(owner.like, np.zeros(chunks.size, np.int32), *inputs)
        work.append((i, program, chunks))

    # It is one task, so neither a signal nor a queued add finds the rows half rewritten.
    def rewrite() -> None:
        is_begun = False
        try:
            for i, program, chunks in work:
                for start in chunks:
                    rows = np.arange(start, start + chunks.size, dtype=np.int32)
                    values = jax.block_until_ready(program(owner.buffer, rows, *inputs))
                    owner.write(state.rewrite_rows(i, *values))
                    is_begun = True
        except Exception as error:
            if is_begun:
                error.add_note("map_data had already rewritten some rows, and left the others.")
            raise

    return owner.run(rewrite)


def _program(fn: Watched, pool: int | None, function: Callable[..., Any]) -> Any:
    if pool not in fn.programs:
        fn.programs[pool] = jax.jit(functools.partial(function, fn))
    return fn.programs[pool]


def _mapped_whole(fn: Watched, buffer: Buffer, arrays: list[Any], args: Any) -> Buffer:
    return buffer.map_data(functools.partial(fn, arrays), *args)


def _mapped_chunk(
    pool: int, fn: Watched, buffer: Buffer, rows: Any, arrays: list[Any], args: Any
) -> Any:
    return state.mapped_rows(buffer, pool, rows, functools.partial(fn, arrays), args)
