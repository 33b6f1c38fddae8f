"""Several buffers sampled as one."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreplay._src.buffers.base import Buffer
from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.pools import Pools
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.config import BufferConfig
from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import Index


class Mixture(Buffer):
    """Named pools that are sampled as one buffer. Make one with `mixture`.

    `size`, `added`, `capacity` and `rejected_priorities` are sums over the pools. `add`,
    `index_of` and `index_at` require `pool`.
    """

    _router: Pools

    @property
    def names(self) -> tuple[str, ...]:
        """The pools' names. A row's `index.pool` is a position in this tuple."""
        return self._router.names

    @property
    def pools(self) -> dict[str, Buffer]:
        """The pools by name."""
        return {
            name: Buffer(Router((core,)))
            for name, core in zip(self.names, self._router.cores, strict=True)
        }

    def with_shares(self, shares: Mapping[str, Any]) -> Self:
        """The same pools under other shares, which may be traced."""
        self._require("with_shares")
        return self._with(self._router.replace(shares=_stack_shares(shares, self.names)))

    def with_pool(self, name: str, buffer: Buffer) -> Self:
        """Replace a pool by a later state of itself, to apply any operation to it alone.

        Example:
            >>> pools = {"a": jaxreplay.item_buffer(0, 4).add(7), "b": jaxreplay.item_buffer(0, 4)}
            >>> mixed = jaxreplay.mixture(pools, {"a": 0.5, "b": 0.5})
            >>> shorter, oldest = mixed.pools["a"].pop(1)
            >>> int(mixed.with_pool("a", shorter).size)
            0
        """
        cores, i, core = (
            list(self._router.cores),
            self._router.config.position(name),
            _single(buffer),
        )
        if core is None or _settings(core) != _settings(cores[i]):
            raise ValueError(
                f"pool {name!r} can only be replaced by a later state of itself. It is a\n"
                f"{self.pools[name]}\nand cannot be replaced by\n{buffer}"
            )
        if _known_gamma(core) != _known_gamma(cores[i]):
            _check_gammas(dict(zip(self.names, cores, strict=True)) | {name: core})
        cores[i] = core
        return self._with(self._router.replace(cores=tuple(cores)))


def _settings(pool: Core) -> dict[str, Any]:
    return BufferConfig((pool.config,)).to_json()["settings"]


def _single(buffer: Any) -> Core | None:
    """The core of a buffer that is neither a mixture nor sharded."""
    plain = isinstance(buffer, Buffer) and type(buffer._router) is Router
    return buffer._router.cores[0] if plain else None


def mixture(pools: Mapping[str, Buffer], shares: Mapping[str, Any]) -> Mixture:
    """Sample several buffers as one, each filling a share of every batch.

    A pool's count in a batch is exact if the shares divide the batch, and is otherwise rounded at
    random without bias. What a pool cannot supply comes from the others, and last from those of
    share 0. Weights correct for prioritization within a pool, never undo the shares, and are
    normalized over the whole batch. A mixture cannot be sharded, nor can its pools.

    Args:
        pools: Buffers by name. They may differ in capacity, storage and sampler, but must yield
            examples of the same structure, shapes and dtypes, under the same gamma.
        shares: A number for each name, relative to their sum. May be 0, and may be traced.

    Example:
        >>> pools = {"all": jaxreplay.item_buffer(0, 100), "elite": jaxreplay.item_buffer(0, 10)}
        >>> mixed = jaxreplay.mixture(pools, {"all": 0.6, "elite": 0.4})
        >>> mixed = mixed.add(0, pool="all").add(1, pool="elite")
        >>> int(mixed.sample(jax.random.key(0), 10).data.sum())
        4
    """
    if not isinstance(pools, Mapping) or not pools or not all(isinstance(n, str) for n in pools):
        raise TypeError(f"pools must be a dict from names to buffers, not empty, got {pools!r}.")
    singles: dict[str, Core] = {}
    for name, pool in pools.items():
        if isinstance(pool, Buffer) and pool._router.config.pools[0].axis_name is not None:
            raise TypeError(
                f"pool {name!r} is sharded, and a mixture's pools cannot be sharded: each shard "
                f"draws a fixed part of a batch. Sample each buffer, and concatenate the batches."
            )
        if (core := _single(pool)) is None:
            raise TypeError(
                f"pool {name!r} must come from item_buffer, transition_buffer or sequence_buffer, "
                f"got {type(pool).__name__}."
            )
        pool._require("mixture")
        singles[name] = core
    _check_alike(singles)
    _check_gammas(singles)
    stacked = _stack_shares(shares, tuple(pools))

    seen: set[int] = set()

    def own(leaf: Array) -> Array:
        """An array that is two leaves, as when one buffer serves twice, cannot be donated."""
        repeated = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if repeated else leaf

    return Mixture(Pools(jax.tree.map(own, tuple(singles.values())), stacked, tuple(pools)))


def _check_alike(pools: dict[str, Core]) -> None:
    def yields(pool: Core) -> Spec:
        def one(pool: Core) -> dict[str, Any]:
            batch = pool.get(Index(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.uint32)))
            return {"data": batch.data, "in_episode": batch.in_episode}

        return Spec.of(jax.eval_shape(one, pool))

    (first, wanted), *others = ((name, yields(pool)) for name, pool in pools.items())
    for name, spec in others:
        if spec != wanted:
            same_leaves = spec.leaves == wanted.leaves
            a, b = (x.structure if same_leaves else x for x in (wanted, spec))
            raise ValueError(
                f"pools must yield the same structure, shapes and dtypes, but {first!r} yields "
                f"{a} and {name!r} yields {b}. An item_buffer can hold another pool's examples: "
                f"build it from one row of that pool's batch.data."
            )


def _known_gamma(pool: Core) -> float | None:
    """A transition pool's gamma, unless it is traced or abstract."""
    gamma = pool.layout.view.gamma if pool.config.storage == "transitions" else None
    known = isinstance(gamma, Array | np.ndarray) and not isinstance(gamma, jax.core.Tracer)
    return float(np.asarray(gamma).flat[0]) if known else None


def _check_gammas(pools: dict[str, Core]) -> None:
    gammas = {name: x for name, pool in pools.items() if (x := _known_gamma(pool)) is not None}
    if len(set(gammas.values())) > 1:
        listed = ", ".join(f"{gamma:.7g} in {name!r}" for name, gamma in gammas.items())
        raise ValueError(
            f"the pools differ in gamma ({listed}), so a batch would mix their discounts. Give "
            f"each constructor, and from_dataset, the same gamma; jaxreplay.transfer changes that "
            f"of a filled buffer. To learn under several gammas, pass each to sample."
        )


def _stack_shares(shares: Mapping[str, Any], names: tuple[str, ...]) -> Array:
    if not isinstance(shares, Mapping) or set(shares) != set(names):
        raise ValueError(f"shares must be a dict with the keys {list(names)}, got {shares!r}.")
    return arguments.shares({name: shares[name] for name in names})
