"""What a memory's draws are made from: keys, options, and the user's transforms and learners."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.rows import Normalize
from jaxreplay._src.inputs import arguments
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.xla.compat import one_thread_options

Transform = Callable[[Buffer, Batch, Array], Any]
Learner = Callable[[PyTree, Batch], tuple[PyTree, Any, PyTree]]


class Keys:
    """The n-th key is the pair of a hashed seed and n, so making one takes no call to a device."""

    def __init__(self, seed: Any) -> None:
        seed = arguments.integer(seed, "seed", 0, 2**64 - 1)
        self._stream = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.drawn = 0

    @property
    def next_words(self) -> tuple[int, int]:
        high, low = divmod(self.drawn, 2**32)
        return (self._stream + high) % 2**32, low


def key_of(words: Any) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(words, jnp.uint32), impl="threefry2x32")


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """The options of a draw that a program is compiled for. Make one with `draw_for`."""

    batch_size: int
    normalize: Normalize
    has_gamma: bool
    has_n_step: bool
    transform: Transform | None
    count: int | None  # of the batches in a stack; None for a single one

    WORDS: ClassVar[int] = 5  # in its header: the key, beta, gamma and n_step

    def __call__(self, buffer: Buffer, header: Array) -> tuple[Any, Index | None]:
        """The batch and, if a transform has made something else of it, its index."""
        stream, first, *reals, n_step = header
        beta, gamma = (lax.bitcast_convert_type(x, jnp.float32) for x in reals)

        def draw(number: Array) -> tuple[Any, Index | None]:
            batch = result = buffer.sample(
                key_of([stream, number]),
                self.batch_size,
                beta=beta,
                normalize=self.normalize,
                gamma=gamma if self.has_gamma else None,
                n_step=n_step.astype(jnp.int32) if self.has_n_step else None,
            )
            if self.transform is not None:
                result = self.transform(buffer, batch, key_of([~stream, number]))
            return result, None if isinstance(result, Batch) else batch.index

        if self.count is None:
            return draw(first)
        return lax.map(draw, first + jnp.arange(self.count, dtype=jnp.uint32))


draw_for = functools.lru_cache(256)(Draw)  # Equal options give one object, which is quick to hash.
Values = tuple[float, float, int]  # beta, gamma and n_step, which change without a compilation


def request(
    longest_n_step: int,
    batch_size: int,
    beta: Any = 1.0,
    normalize: Normalize = "batch",
    gamma: Any = None,
    n_step: Any = None,
    transform: Transform | None = None,
) -> tuple[tuple[Any, ...], Values]:
    """Checks a call's options: those for `draw_for` but the count, and those that are traced."""
    options = (
        arguments.integer(batch_size, "batch_size", high=arguments.MAX_BATCH_SIZE),
        arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
        gamma is not None,
        n_step is not None,
        None if transform is None else by_value(transform, "transform"),
    )
    return options, (
        _real(beta, "beta", math.inf),
        0.0 if gamma is None else _real(gamma, "gamma", 1),
        0 if n_step is None else arguments.integer(n_step, "n_step", high=longest_n_step),
    )


def _real(value: Any, name: str, high: float) -> float:
    if isinstance(value, int | float) and 0 <= value <= min(high, 1e38):
        return value
    with jax.transfer_guard("allow"):
        return float(arguments.real(value, name, high))


def header(keys: Keys, values: Values) -> bytes:
    return struct.pack("=IIffi", *keys.next_words, *values)


@dataclasses.dataclass(frozen=True)
class _Partial:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    types: Hashable  # 1, 1.0 and True are equal, but give different programs

    def __call__(self, *args: Any) -> Any:
        return self.function(*self.args, *args, **dict(self.keywords))


def _types(value: Any) -> Any:
    """The types of `value` and of its parts, and the signs of its floats, since 0.0 == -0.0."""
    if isinstance(value, tuple | frozenset):
        return type(value), tuple(map(_types, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = (x.name for x in dataclasses.fields(value) if x.compare)
        return type(value), tuple(_types(getattr(value, name, None)) for name in fields)
    return type(value), isinstance(value, float | np.floating) and math.copysign(1, value)


def by_value(function: Any, name: str) -> Callable[..., Any]:
    """`function`, such that a `partial` made anew for each call is compiled only once."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    parts = function, (), ()
    if type(function) is functools.partial:
        parts = function.func, function.args, tuple(function.keywords.items())  # type: ignore[assignment]
    elif not dataclasses.is_dataclass(function):
        return function
    try:
        hash(parts)
    except TypeError:  # it holds arrays
        return function
    return _Partial(*parts, _types(parts))


@functools.lru_cache(256)
def learning(step: Learner, in_scan: bool, is_small: bool) -> Callable[..., Any]:
    """A jitted `step` for one batch, or else for a stack of them. `aux` gets a leading axis."""

    def learn(state: PyTree, batch: Batch) -> tuple[PyTree, tuple[Any, PyTree]]:
        result = step(state, batch)
        if not isinstance(result, tuple | list) or len(result) != 3:
            came = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise TypeError(
                f"step must return (state, priorities, aux), got {came}. Either of the last two "
                f"may be None."
            )
        return result[0], (result[1], result[2])

    def learn_once(state: PyTree, batch: Batch) -> tuple[PyTree, tuple[Any, PyTree]]:
        state, (priorities, aux) = learn(state, batch)
        return state, (priorities, jax.tree.map(lambda x: jnp.asarray(x)[None], aux))

    function = functools.partial(lax.scan, learn) if in_scan else learn_once
    return jax.jit(function, compiler_options=one_thread_options() if is_small else None)
