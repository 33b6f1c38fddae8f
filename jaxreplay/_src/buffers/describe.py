"""Says what a buffer or a checkpoint holds, to people. It never reads the table."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.buffers.settings import known
from jaxreplay._src.config import BufferConfig, Config
from jaxreplay._src.inputs.spec import Shape
from jaxreplay._src.sampling.base import Sampler, sampler_of

# A pool's "held" rows, "size", "gamma", "share" of a mixture, and its sampler's options. A value
# that is absent or None is not known, as under `jit`. In a stack, a value has the stack's axes.
Values = Mapping[str, Any]
_UNKNOWN = dict.fromkeys(("alpha", "count", "shares", "params"))
_WIDTH, _INDENT = 90, " " * 12


def describe(config: BufferConfig, pools: Sequence[Values], stacked_axes: Shape, last: str) -> str:
    """A heading, a paragraph for each pool, and the `last` line."""
    first, copies = config.pools[0], math.prod(stacked_axes)
    if config.names:
        heading = f"Mixture of {len(pools)} pool{'s' * (len(pools) > 1)}"
    elif first.axis_name is None:
        heading = f"Buffer of {first.storage}"
    else:
        heading = f"Sharded buffer of {first.storage}, {first.shards} shards along "
        heading += repr(first.axis_name)
    lines = [heading + f", stacked in the axes {list(stacked_axes)}" * bool(stacked_axes)]
    for i, (pool, values) in enumerate(zip(config.pools, pools, strict=True)):
        if config.names:
            share = _text(values.get("share"))
            lines.append(f"  Pool {config.names[i]!r} of {pool.storage}, share={share}")
        lines += ["  " * bool(config.names) + x for x in _paragraph(pool, values, copies)]
    return "\n".join([*lines, f"  {last}"])


def describe_router(router: Router) -> str:
    """The `repr` of a buffer, whose leaves a `tree.map` may have replaced by anything."""
    leaves, unknown = jax.tree.leaves(router), [dict[str, Any]()] * len(router.cores)
    if not leaves or not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in leaves):
        return describe(router.config, unknown, (), "Its leaves are not arrays.")
    axes = router.stacked_axes
    total = f"{sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves):,} bytes"
    pools = [_values(core, len(axes)) for core in router.cores]
    if router.names and (shares := known(router.shares)) is not None:  # type: ignore[attr-defined]
        pools = [own | {"share": shares[..., i]} for i, own in enumerate(pools)]
    return describe(router.config, pools, axes, f"{total}{_whereabouts(leaves)}")


def _values(core: Core, stacked_axes: int) -> dict[str, Any]:
    shard_axis = None if core.axis_name is None else stacked_axes
    values = dict(core.selector.option_values)
    if core.config.storage == "transitions":
        values["gamma"] = core.layout.view.gamma
    values = jax.tree.map(lambda x: known(x, shard_axis), values)
    # A sum over the shards of other processes would wait for those.
    if all(_is_readable(x) for x in jax.tree.leaves(core.layout)):
        with jax.ensure_compile_time_eval():
            counts = {"held": core.layout.ring.held, "size": core.size}
        for name, x in counts.items():
            values[name] = np.asarray(x).sum(tuple(range(stacked_axes, np.ndim(x))))
    return values


def _is_readable(x: Any) -> bool:
    if isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(x, jax.Array) or (not x.is_deleted() and x.is_fully_addressable)


def _whereabouts(leaves: list[Any]) -> str:
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return ", traced"
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if any(x.is_deleted() for x in arrays):
        return ", deleted because it was donated: use the buffer that the call returned"
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in leaves):
        return ", abstract"
    if not arrays:
        return " in NumPy arrays"
    first, *others = arrays[0].devices()
    return f" on {len(others) + 1} devices" if others else f" on {first}"


def _paragraph(config: Config, values: Values, copies: int) -> Iterator[str]:
    capacity = config.capacity * config.shards
    if (held := values.get("held")) is not None:
        unit = "items" if config.storage == "items" else "steps"
        fill = f"{_text(held) if np.ndim(held) else f'{held:,}'} of {capacity:,} {unit}"
        fill += "" if np.ndim(held) else f" ({100 * int(held) // capacity}%)"
        fill += f", size={_text(values['size'])}" if "size" in values else ""
        yield f"  fill      {fill}"
    settings = [f"{name}={x!r}" for name, x in config.arguments().items() if x is not None]
    if config.storage == "transitions":
        settings.append(f"gamma={_text(values.get('gamma'))}")
    yield from _wrapped("settings", settings)
    sampler = _text(sampler_of(config.sampler, {**_UNKNOWN, **values}))
    yield from _wrapped("sampler", re.split(r"(?<=\)), ", sampler))  # between a Blend's members

    stored = {leaf.path for leaf in config.stored.leaves}
    table = [
        (
            (x.path if x.path.isprintable() else repr(x.path)) or "(the array)",
            f"{x.dtype}{list(x.shape)}",
            # A transition's flags and final observation are kept as kinds of rows.
            in_units(copies * capacity * math.prod(x.shape) * x.dtype.itemsize)
            if x.path in stored
            else "",
        )
        for x in config.example.leaves
    ]
    paths, forms = (max(len(row[i]) for row in table) for i in range(2))
    for i, (path, form, size) in enumerate(table):
        label = _INDENT if i else "  leaves    "
        yield f"{label}{path:<{paths}}  {form:<{forms}}  {size:>8}".rstrip()


def _wrapped(label: str, parts: list[str]) -> list[str]:
    """The parts with commas between them, in lines that never break within a part."""
    lines = [f"  {label:<10}{parts[0]}"]
    for part in parts[1:]:
        fits = len(lines[-1]) + len(part) < _WIDTH
        lines[-1:] = [f"{lines[-1]}, {part}"] if fits else [f"{lines[-1]},", _INDENT + part]
    return lines


def _text(value: Any) -> str:
    """A value, or a sampler without its functions, in one line."""
    if isinstance(value, Sampler):
        parts = []
        for field in dataclasses.fields(value):  # type: ignore[arg-type]
            x = getattr(value, field.name)
            if not callable(x) and not (x is None and field.default is None):
                parts.append(f"{field.name}={_text(x)}")
        return f"{type(value).__name__}({', '.join(parts)})"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{name!r}: {_text(x)}' for name, x in value.items())}}}"
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_text, value)))
    if isinstance(value, np.ndarray) and value.ndim:
        # By way of `str`, a float32 shows as 0.99 and not as 0.9900000095.
        text = np.array2string(value, separator=", ", threshold=8, formatter={"all": str})
        return " ".join(text.split())
    if isinstance(value, float):
        return f"{value:.7g}"
    return "?" if value is None else repr(value) if isinstance(value, str) else str(value)


def in_units(count: int) -> str:
    """A number of bytes, such as "1.5 MB"."""
    for power, unit in (12, "TB"), (9, "GB"), (6, "MB"), (3, "kB"):
        if count >= 10**power:
            return f"{count / 10**power:.1f} {unit}"
    return f"{count} B"
