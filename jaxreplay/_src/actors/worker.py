"""The actor's side: runs the user's `act`, and gathers what it yields into chunks."""

import itertools
import math
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.casts import as_array, cast, owned
from jaxreplay._src.inputs.spec import Leaf, Shape, Spec, label
from jaxreplay._src.records import PyTree
from jaxreplay._src.xla.dtypes import is_key

CHUNK_SECONDS = 1.0  # A slow actor's chunk is sent at the first yield after so long.
_SCALARS = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})


class _Prioritized(NamedTuple):
    step: PyTree
    priority: Any


class Actor:
    """What `act` is given. `Actors` makes one for each life of each actor.

    Attributes:
        number: From 0 to one less than the count of actors.
        restarts: How often this actor has been started again.
    """

    def __init__(self, number: int, restarts: int) -> None:
        self.number, self.restarts = number, restarts
        self._logs: list[Any] = []
        self._weights: PyTree = None
        self._device: Any = None  # where the weights have been put

    @property
    def weights(self) -> PyTree:
        """The newest that had been published when the present chunk was asked for.

        They are JAX arrays on this actor's default device.
        """
        device = jax.config.jax_default_device  # type: ignore[attr-defined]
        if device is None or isinstance(device, str):
            device = jax.local_devices(backend=device)[0]
        if device is not self._device:
            self._weights, self._device = jax.device_put(self._weights, device), device
        return self._weights

    def log(self, value: Any) -> None:
        """Send a value, such as an episode's return, to `Actors.logs` with the present chunk."""
        self._logs.append(jax.tree.map(owned, value))

    def prioritized(self, step: PyTree, priority: Any) -> Any:
        """What to yield in place of `step`, to give it a priority: one, or one for each row."""
        return _Prioritized(step, priority)


class Job(NamedTuple):
    """What all actors share."""

    act: Callable[[Actor], Iterable[Any]]
    example: Spec
    envs: int | None  # how many environments each actor has; None if it yields items


class Chunk(NamedTuple):
    adds: list[tuple[PyTree, Any]]  # the items and the priority, for `memory.add`
    yields: int
    steps: int
    logs: list[Any]
    seconds: float  # that it took to gather
    has_returned: bool = False
    failure: str | None = None  # what went wrong after these steps, with its traceback
    refusal: Exception | None = None  # why the next step does not fit the memory

    @property
    def is_last(self) -> bool:
        return self.has_returned or self.failure is not None or self.refusal is not None


class _Yield(NamedTuple):
    """A copy of what an actor yielded."""

    axes: Shape
    leaves: list[Any]
    priority: Any


class Worker:
    """One life of one actor. An engine calls its methods one after another."""

    def __init__(self, job: Job, number: int, restarts: int) -> None:
        self._job, self._actor = job, Actor(number, restarts)
        self._steps: Iterator[Any] | None = None
        self.is_over = False  # Another thread may set it, to cut the present chunk short.

    def collect(self, size: int, has_new_weights: bool, weights: PyTree) -> Chunk:
        """The next chunk, of `size` yields at most."""
        if has_new_weights:
            self._actor._weights, self._actor._device = weights, None
        yields: list[_Yield] = []
        ending: dict[str, Any] = {}
        start = time.monotonic()
        adds, steps = [], 0
        try:
            while len(yields) < size and not self.is_over:
                if isinstance(step := self._next(), _Ending):
                    ending = step
                    break
                yields.append(self._copied(step))
                if time.monotonic() > start + CHUNK_SECONDS:
                    break
            for _, run in itertools.groupby(yields, lambda x: (x.axes, x.priority is None)):
                adds.append(self._joined(alike := list(run)))
                steps += len(alike) * math.prod(alike[0].axes)
        except (TypeError, ValueError) as error:
            ending = {"refusal": error}
        self.is_over |= bool(ending)
        logs, self._actor._logs = self._actor._logs, []
        return Chunk(adds, len(yields), steps, logs, time.monotonic() - start, **ending)

    def close(self) -> None:
        """Run the generator's `finally` blocks, which may close environments."""
        getattr(self._steps, "close", lambda: None)()

    def _next(self) -> Any:
        try:
            if self._steps is None:
                self._steps = iter(self._job.act(self._actor))
            return next(self._steps, _RETURNED)
        except BaseException:  # `sys.exit` too, which would end a thread in silence
            return _Ending(failure=f"raised:\n{traceback.format_exc()}")

    def _copied(self, step: Any) -> _Yield:
        step, priority = step if isinstance(step, _Prioritized) else (step, None)
        spec, envs = self._job.example, self._job.envs
        leaves = [x if type(x) in _SCALARS else _copy(x) for x in spec.flatten(step, "step")]
        shape = getattr(leaves[0], "shape", ())
        axes = shape[: max(len(shape) - len(spec.leaves[0].shape), 0)]
        if envs is not None and axes != (envs,) and (axes or envs > 1):
            raise ValueError(
                f"{label('step', spec.leaves[0].path)} has shape {shape}, but each actor yields "
                f"one step of its {envs} environments at a time: {(envs, *spec.leaves[0].shape)}."
            )
        if priority is not None:
            priority = arguments.per_row(priority, "priority", axes, np.float32, True)
            priority = np.broadcast_to(priority, axes)
        return _Yield(axes, leaves, priority)

    def _joined(self, yields: list[_Yield]) -> tuple[PyTree, Any]:
        """One add, of yields with the same batch axes."""
        spec, axes = self._job.example, yields[0].axes
        batch = (len(yields) * math.prod(axes[:-1]), *axes[-1:])
        batch += (1,) * (self._job.envs is not None and not axes)

        def joined(leaf: Leaf, column: list[Any]) -> Any:
            name = label("step", leaf.path)
            array = jnp.stack(column) if is_key(leaf.dtype) else as_array(column, name)
            if array.shape[1:] != axes + leaf.shape:
                raise ValueError(
                    f"{name}: expected shape {axes + leaf.shape}, got {array.shape[1:]}."
                )
            array = array if array.dtype == leaf.dtype else cast(column, leaf.dtype, name)
            return array.reshape(batch + leaf.shape)

        columns = map(list, zip(*(x.leaves for x in yields), strict=True))
        items = spec.unflatten(map(joined, spec.leaves, columns))
        if yields[0].priority is None:
            return items, None
        return items, np.stack([x.priority for x in yields]).reshape(batch)


class _Ending(dict[str, Any]):
    """Stands in for a step when there are no more. It holds a `Chunk`'s last fields."""


_RETURNED = _Ending(has_returned=True)


def _copy(x: Any) -> Any:
    """The actor may go on to change or to donate what it has yielded."""
    if type(x) is np.ndarray:
        return x.copy()
    return jnp.copy(x) if isinstance(x, jax.Array) and is_key(x.dtype) else np.array(x)
