"""The three main operations as functions, for `jit` and `vmap`."""

from typing import Any, TypeVar

from jax import Array
from jax.typing import ArrayLike

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.weights import Normalize
from jaxreplay._src.records import Batch, Index, PyTree

B = TypeVar("B", bound=Buffer)


def _check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"the first argument must be a buffer, got {type(buffer).__name__}.")


def add(
    buffer: B,
    items: PyTree,
    *,
    priority: Any = None,
    mask: Any = None,
    pool: str | None = None,
    envs: Any = None,
) -> B:
    """`buffer.add`, for `jax.jit` and `jax.vmap`.

    A jitted call may read a NumPy array after it has returned. So it gets a copy, as below, or the
    array goes to a `ReplayMemory`.

    Example:
        >>> add = jax.jit(jaxreplay.add, donate_argnums=0)
        >>> int(add(jaxreplay.item_buffer(0, 4), np.copy(7)).size)
        1
    """
    _check_buffer(buffer)
    return buffer.add(items, priority=priority, mask=mask, pool=pool, envs=envs)


def sample(
    buffer: Buffer,
    key: Array,
    batch_size: int,
    *,
    beta: ArrayLike = 1.0,
    normalize: Normalize = "batch",
    gamma: ArrayLike | None = None,
    n_step: ArrayLike | None = None,
) -> Batch:
    """`buffer.sample`, for `jax.jit(jaxreplay.sample, static_argnames="batch_size")`.

    Example:
        >>> sample = jax.jit(jaxreplay.sample, static_argnames="batch_size")
        >>> sample(jaxreplay.item_buffer(0, 4).add(7), jax.random.key(0), 2).data.tolist()
        [7, 7]
    """
    _check_buffer(buffer)
    return buffer.sample(
        key, batch_size, beta=beta, normalize=normalize, gamma=gamma, n_step=n_step
    )


def update_priorities(buffer: B, index: Index, priorities: Any, *, mask: Any = None) -> B:
    """`buffer.update_priorities`, for `jax.jit` and `jax.vmap`. See `add` on NumPy arrays.

    Example:
        >>> update = jax.jit(jaxreplay.update_priorities, donate_argnums=0)
        >>> buffer = jaxreplay.item_buffer(0, 4, sampler=jaxreplay.Proportional()).add(7)
        >>> index = buffer.peek(1).index
        >>> update(buffer, index, jnp.array([-3.0])).priorities(index).tolist()
        [3.0]
    """
    _check_buffer(buffer)
    return buffer.update_priorities(index, priorities, mask=mask)
