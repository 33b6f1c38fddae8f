"""The jobs that sample: keys, options that change between calls, transforms and learners."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.weights import Normalize
from jaxreplay._src.inputs import arguments
from jaxreplay._src.records import Batch, PyTree

Transform = Callable[[Buffer, Batch, Array], Any]
Learner = Callable[[PyTree, Batch], tuple[PyTree, Any, PyTree]]


class Keys:
    """The n-th key is the pair of a hashed seed and n, so making one takes no call to a device."""

    def __init__(self, seed: Any) -> None:
        seed = arguments.integer(seed, "seed", 0, 2**64 - 1)
        self._stream = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self.drawn = 0

    @property
    def words(self) -> tuple[int, int]:
        """Of the next key."""
        high, low = divmod(self.drawn, 2**32)
        return (self._stream + high) % 2**32, low


def key_of(words: Any) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(words, jnp.uint32), impl="threefry2x32")


class Options(NamedTuple):
    """What a program that samples is compiled for."""

    batch_size: int
    normalize: Normalize
    has_gamma: bool
    has_n_step: bool
    transform: Transform | None


def request(
    longest: int,
    batch_size: int,
    beta: Any = 1.0,
    normalize: Normalize = "batch",
    gamma: Any = None,
    n_step: Any = None,
    transform: Transform | None = None,
) -> tuple[Options, tuple[float, float, int]]:
    """Check a call's options now, since the values will be traced. `longest` bounds `n_step`."""
    options = Options(
        arguments.integer(batch_size, "batch_size", high=arguments.MAX_BATCH_SIZE),
        arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
        gamma is not None,
        n_step is not None,
        None if transform is None else by_value(transform, "transform"),
    )
    return options, (
        _real(beta, "beta", math.inf),
        0.0 if gamma is None else _real(gamma, "gamma", 1),
        0 if n_step is None else arguments.integer(n_step, "n_step", high=longest),
    )


def _real(value: Any, name: str, high: float) -> float:
    if isinstance(value, float) and 0 <= value <= min(high, 1e38):
        return value
    return float(arguments.real(value, name, high))


def numbers(keys: Keys, values: tuple[float, float, int]) -> np.ndarray:
    return np.frombuffer(struct.pack("=IIffi", *keys.words, *values), np.uint32)


@dataclasses.dataclass(frozen=True)
class _Partial:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any) -> Any:
        return self.function(*self.args, *args, **dict(self.keywords))


def by_value(function: Any, name: str) -> Callable[..., Any]:
    """`function`, such that a `partial` made anew for each call is compiled only once."""
    if not callable(function):
        raise TypeError(f"{name} must be a function, got {type(function).__name__}.")
    if type(function) is not functools.partial:
        return function
    equal = _Partial(function.func, function.args, tuple(function.keywords.items()))
    try:
        hash(equal)
    except TypeError:  # it holds arrays
        return function
    return equal


def draw(buffer: Buffer, options: Options, numbers: Array, later: Any = 0) -> tuple[Any, Any]:
    """The transformed batch for a key that comes `later` than the header's, and its index."""
    stream, count = numbers[0], numbers[1] + later
    beta, gamma = lax.bitcast_convert_type(numbers[2:4], jnp.float32)
    batch = result = buffer.sample(
        key_of([stream, count]),
        options.batch_size,
        beta=beta,
        normalize=options.normalize,
        gamma=gamma if options.has_gamma else None,
        n_step=numbers[4].astype(jnp.int32) if options.has_n_step else None,
    )
    if options.transform is not None:
        result = options.transform(buffer, batch, key_of([~stream, count]))
    return result, (result if isinstance(result, Batch) else batch).index


def sampling(buffer: Buffer, options: Options, numbers: Array) -> tuple[Buffer, Any]:
    return buffer, draw(buffer, options, numbers)[:1]


def learn(step: Learner, state: PyTree, batch: Batch) -> tuple[PyTree, Any, PyTree]:
    result = step(state, batch)
    if not isinstance(result, tuple | list) or len(result) != 3:
        came = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(
            f"step must return (state, priorities, aux), got {came}. Either of the last two may "
            f"be None."
        )
    return result[0], result[1], result[2]


def training(
    buffer: Buffer, step: Learner, updates: int, options: Options, numbers: Array, state: PyTree
) -> tuple[Buffer, tuple[PyTree, PyTree]]:
    def update(carry: tuple[Buffer, PyTree], later: Any) -> tuple[tuple[Buffer, PyTree], PyTree]:
        buffer, state = carry
        batch, index = draw(buffer, options, numbers, later)
        state, priorities, aux = learn(step, state, batch)
        if priorities is not None:
            buffer = buffer.update_priorities(index, priorities)
        return (buffer, state), aux

    if updates == 1:
        (buffer, state), aux = update((buffer, state), 0)
        return buffer, (state, stacked(aux))
    (buffer, state), aux = lax.scan(update, (buffer, state), jnp.arange(updates, dtype=jnp.uint32))
    return buffer, (state, aux)


def stacked(*results: PyTree) -> PyTree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *results)
