"""Says what a buffer is, to people."""

from collections.abc import Callable

import jax
from jax import Array

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router


def describe(router: Router) -> str:
    def one(core: Core) -> str:
        config = core.config
        settings = {"storage": config.storage} | config.arguments() | config.sampler.to_json()
        settings["spec"] = config.example
        return f"Buffer({', '.join(f'{name}={value}' for name, value in settings.items())})"

    if router.names:
        pools = zip(router.names, router.cores, strict=True)
        return f"Mixture({{{', '.join(f'{name!r}: {one(core)}' for name, core in pools)}}})"
    (core,) = router.cores
    return one(core) if core.axis_name is None else f"Sharded({router.shards} times {one(core)})"


def state_of(router: Router, size: Callable[[], Array]) -> str:
    """The size, bytes and devices of a buffer that has real arrays."""
    leaves = jax.tree.leaves(router)
    if (
        not all(isinstance(x, Array) and not isinstance(x, jax.core.Tracer) for x in leaves)
        or not leaves
    ):
        return ""
    if any(x.is_deleted() for x in leaves):
        return ", deleted because it was donated: use the buffer that the call returned"
    devices = sorted(map(str, leaves[0].devices()))
    where = devices[0] if len(devices) == 1 else f"{len(devices)} devices"
    memory = f", {sum(x.nbytes for x in leaves):,} bytes on {where}"
    if not leaves[0].is_fully_addressable:  # the sum would wait for the other processes
        return memory
    with jax.ensure_compile_time_eval():
        return f", size={size().tolist()}{memory}"
