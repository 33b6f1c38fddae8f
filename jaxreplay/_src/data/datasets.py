"""Fills a transition buffer or a memory from an offline data set."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import jax

from jaxreplay._src import state
from jaxreplay._src.config import Config
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.data.columns import Naming
from jaxreplay._src.data.layouts import LAYOUTS
from jaxreplay._src.data.source import DataSet
from jaxreplay._src.data.tables import Tables
from jaxreplay._src.data.transfer import MemorySink
from jaxreplay._src.frames import stacks_of
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory
from jaxreplay._src.moving.moves import BufferSink, move_in_parts
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.compat import is_tracing

_FIXED = {"num_envs": 1, "autoreset": "manual"}


def from_dataset(
    data: Any,
    *,
    layout: Literal[
        "d4rl", "ogbench", "jaxrl", "episodes", "demos", "lerobot", "drq", "rlds"
    ] = "d4rl",
    columns: Mapping[str, PyTree] | None = None,
    extras: str | Sequence[str] = (),
    capacity: int | None = None,
    into: ReplayMemory | None = None,
    pool: str | None = None,
    keep_newest: bool = False,
    **options: Any,
) -> Any:
    """A `transition_buffer` that holds an offline data set, ready to mix with an online buffer.

    It has one environment, `autoreset="manual"` and float32 rewards. Call it outside `jit`.

    An unfinished last episode is truncated, and so is one whose next observation differs from the
    next row's, as in the output of D4RL's `qlearning_dataset`. If most rows end so, `n_step` and
    `frame_stack` are refused. Without next observations, a truncated episode's last step is only
    bootstrapped from. An episode goes on in the next table if its `episode_ids` does. A step with
    a NaN action, or a reward that is not finite, is refused.

    If an unused column could be one that is absent, the error gives the call for each reading.
    That is a column with one flag a step, one number a step (for rewards), numbers from -1 to 1
    whose largest is 1 or recurs (for discounts), or the observations a row later. Columns of zeros,
    `infos` and a layout's own other columns are exempt.

    Args:
        data: A Minari data set; a table with a row for each step; or a group or any iterable of
            such tables, such as one for each episode. A table is a mapping of arrays, an HDF5 or
            zarr group, a pandas or Arrow table, or a list of single steps. A column is an array, a
            dict or tuple of arrays, a group, or keys such as `observations/pixels`. Flags may be of
            any numeric type, and flags and rewards may be `[n, 1]`. Episodes in a mapping are
            ordered by the numbers in their names, and past 128 MB are read twice. An iterator needs
            `capacity` or `into`, and is checked and stored 128 MB at a time.
        layout: Whose names and meanings the columns have. docs/load_data.md lists them.
        columns: Maps the layout's names to the data's, as in `{"timeouts": "episode_terminals"}`.
            A list of names gives one vector of those columns, and a dict or a tuple picks leaves.
            None ignores a column, or says that there is none.
            Every layout also takes the names of `"d4rl"` and `"episodes"`, and `masks`, unless it
            has a column of its own by that name.
        extras: The names of further columns, or of Minari's infos, for the dict `extras`. For
            Minari and under `"drq"`, a step gets the extras that it returned.
        capacity: By default, it just holds the data. Pass a larger one to go on adding.
        into: A `ReplayMemory` to fill and return, as `transfer` would, in place of a new buffer.
            Extras that the data lacks are zeros there.
        pool: If that memory is a mixture, the pool to fill.
        keep_newest: Leave the oldest rows behind if not all fit. That is otherwise an error.
        **options: For `transition_buffer`, such as `n_step`, `gamma` or `sampler`.

    Example:
        >>> buffer = jaxreplay.from_dataset({
        ...     "observations": [0, 1, 10], "next_observations": [1, 2, 11],
        ...     "actions": [0, 0, 1], "rewards": [0, 0, 5], "terminals": [0, 0, 1]})
        >>> t = buffer.get(buffer.index_of([0, 1])).data
        >>> int(buffer.size), t.obs.tolist(), t.next_obs.tolist()
        (3, [0, 1], [1, 2])
    """
    if is_tracing():  # Of this type, so that a memory which traces its constructor calls it again.
        raise jax.errors.JAXTypeError("from_dataset reads data on the host. Call it outside jit.")
    chosen = LAYOUTS[arguments.choice(layout, "layout", tuple(LAYOUTS))]
    naming = Naming(chosen, columns or {}, [extras] if isinstance(extras, str) else list(extras))
    if into is not None:
        given = options | ({} if capacity is None else {"capacity": capacity})
        position, new = _pool_of(into, pool, given)
        dataset = DataSet(Tables(data, naming))
        _check_room(dataset.rows(new.keep_final_obs), new.capacity * new.shards, keep_newest)
        with access.exclusive(into):
            sources, sink = dataset.sources(new), MemorySink(into)
            move_in_parts(sources, position, sink, "Loading", keep_newest=keep_newest)
        return into

    if pool is not None:
        raise TypeError("pool= names a pool of the memory that into= gives. Leave it out.")
    for name, value in _FIXED.items():
        if options.setdefault(name, value) != value:
            raise ValueError(
                f"from_dataset makes a buffer with {name}={value!r}, got {options[name]!r}. Leave "
                f"it out, and move the result into another buffer with jaxreplay.transfer."
            )
    if capacity is None and isinstance(data, Iterator):
        raise TypeError(
            "data is an iterator, which can be read only once, so its size is unknown. Pass "
            "capacity= or into=, or make it a list."
        )
    dataset = DataSet(Tables(data, naming))
    needed = dataset.rows(bool(options.get("keep_final_obs")))
    if capacity is None:
        stacks = stacks_of(Spec.of(dataset.example.obs), options.get("frame_stack"))
        n_step = arguments.integer(options.get("n_step", 1), "n_step")
        capacity = max(needed, n_step + max(k or 1 for k in stacks))
    _check_room(needed, arguments.integer(capacity, "capacity"), keep_newest)
    target = BufferSink(transition_buffer(dataset.example, capacity, **options))
    move_in_parts(dataset.sources(target.pools[0]), 0, target, "Loading", keep_newest=keep_newest)
    return jax.block_until_ready(target.buffer)


def _check_room(needed: int, capacity: int, keep_newest: bool) -> None:
    if needed > capacity and not keep_newest:
        raise ValueError(
            f"capacity {capacity:,} is too small for the steps and their episodes' final "
            f"observations. Make it at least {needed}, or pass keep_newest=True."
        )


def _pool_of(memory: Any, pool: str | None, options: Mapping[str, Any]) -> tuple[int, Config]:
    if not isinstance(memory, ReplayMemory):
        raise TypeError(
            f"into must be a ReplayMemory, got {type(memory).__name__}. For a pure buffer, use "
            f"jaxreplay.transfer(jaxreplay.from_dataset(data), buffer)."
        )
    if options:
        raise TypeError(f"a memory has its own {', '.join(options)}. With into=, leave that out.")
    config = state.config_of(access.like(memory))
    own = config.pools[position := config.position(pool)]
    if own.storage != "transitions":
        raise TypeError(f"a data set holds transitions, but the memory holds {own.storage}.")
    return position, own
