"""A memory's draws: their keys and options, and the programs that hold the user's code."""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.inputs import arguments
from jaxreplay._src.memory.captures import Watched
from jaxreplay._src.records import Batch, Index, PyTree
from jaxreplay._src.state import Normalize
from jaxreplay._src.xla.compat import one_thread_options

Transform = Callable[[Buffer, Batch, Array], Any]
Learner = Callable[[PyTree, Batch], tuple[PyTree, Any, PyTree]]


def stream_of(seed: Any) -> int:
    seed = arguments.integer(seed, "seed", 0, 2**64 - 1)
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


def key_words(stream: int, number: int) -> tuple[int, int]:
    """A draw's key is just a hashed seed and its number, so making it takes no call to a device."""
    high, low = divmod(number, 2**32)
    return (stream + high) % 2**32, low


def key_of(words: Any) -> Array:
    return jax.random.wrap_key_data(jnp.asarray(words, jnp.uint32), impl="threefry2x32")


@dataclasses.dataclass(frozen=True, eq=False)
class Draw:
    """The options of a draw that a program is compiled for. Make one with `draw_for`."""

    batch_size: int
    normalize: Normalize
    has_gamma: bool
    has_n_step: bool
    count: int | None  # of the batches in a stack; None for a single one

    WORDS: ClassVar[int] = 5  # in its header: the key, beta, gamma and n_step

    def __call__(
        self, buffer: Buffer, header: Array, transform: Transform | None = None
    ) -> tuple[Any, Index | None]:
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
            if transform is not None:
                result = transform(buffer, batch, key_of([~stream, number]))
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
) -> tuple[tuple[Any, ...], Values]:
    """Checks a call's options: those for `draw_for` but the count, and those that are traced."""
    options = (
        arguments.integer(batch_size, "batch_size", high=arguments.MAX_BATCH_SIZE),
        arguments.choice(normalize, "normalize", ("batch", "buffer", None)),
        gamma is not None,
        n_step is not None,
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


def header(key: tuple[int, int], values: Values) -> bytes:
    return struct.pack("=IIffi", *key, *values)


def reading(
    like: Buffer, draw: Draw, transform: Watched | None, arrays: list[Any], is_small: bool
) -> Any:
    """`draw` as a function of a buffer's leaves, a header and the transform's arrays.

    It donates nothing. It is traced at once, so that a signal can interrupt the user's transform.
    """
    leaves, structure = jax.tree.flatten(like)

    def read(leaves: list[Array], header: Array, arrays: list[Array]) -> Any:
        bound = None if transform is None else functools.partial(transform, arrays)
        return draw(jax.tree.unflatten(structure, leaves), header, bound)

    jitted = jax.jit(read, compiler_options=one_thread_options() if is_small else None)
    with jax.disable_jit(False), jax.transfer_guard("allow"):
        jitted.trace(leaves, np.zeros(draw.WORDS, np.uint32), arrays)
    return jitted


def learning(step: Watched, in_scan: bool, is_small: bool) -> Callable[..., Any]:
    """A jitted `step` for one batch, or else for a stack of them. `aux` gets a leading axis."""

    def learn(arrays: list[Array], state: PyTree, batch: Batch) -> tuple[PyTree, PyTree]:
        result = step(arrays, state, batch)
        if not isinstance(result, tuple | list) or len(result) != 3:
            came = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
            raise TypeError(
                f"step must return (state, priorities, aux), got {came}. Either of the last two "
                f"may be None."
            )
        return result[0], (result[1], result[2])

    def learn_all(arrays: list[Array], state: PyTree, batch: Batch) -> tuple[PyTree, PyTree]:
        if in_scan:
            return lax.scan(functools.partial(learn, arrays), state, batch)
        state, (priorities, aux) = learn(arrays, state, batch)
        return state, (priorities, jax.tree.map(lambda x: jnp.asarray(x)[None], aux))

    return jax.jit(learn_all, compiler_options=one_thread_options() if is_small else None)
