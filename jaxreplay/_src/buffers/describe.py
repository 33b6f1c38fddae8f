"""Says what a buffer is, to people."""

import dataclasses
from typing import Any

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router


def arguments_of(core: Core) -> dict[str, Any]:
    """What a core was built with, apart from what may be traced."""
    sampler: Any = core.selector.sampler
    options = {x.name: getattr(sampler, x.name) for x in dataclasses.fields(sampler)}
    options.pop("alpha", None)
    settings = vars(core.signature) | {"sampler": type(sampler).__name__} | options
    return {"storage": core.signature.STORAGE, **settings, "spec": core.signature.spec.leaves}


def describe(router: Router) -> str:
    def one(core: Core) -> str:
        settings = arguments_of(core) | {"spec": core.signature.spec}
        return f"Buffer({', '.join(f'{name}={value}' for name, value in settings.items())})"

    if router.names:
        pools = zip(router.names, router.cores, strict=True)
        return f"Mixture({{{', '.join(f'{name!r}: {one(core)}' for name, core in pools)}}})"
    (core,) = router.cores
    return one(core) if core.axis_name is None else f"Sharded({router.shards} times {one(core)})"
