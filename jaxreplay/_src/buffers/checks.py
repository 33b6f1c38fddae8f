"""Checks the data that a call brings against the buffer's config, and casts it."""

from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreplay._src.config import Config
from jaxreplay._src.inputs.arguments import per_row
from jaxreplay._src.inputs.casts import as_array
from jaxreplay._src.inputs.spec import Shape, Spec, label, named_leaves
from jaxreplay._src.records import PyTree, Step

_WRITABLE_FIELDS = "action", "reward", "extras"  # of a `Step`


def added(config: Config, items: PyTree, envs: int, on_host: bool) -> tuple[PyTree, Shape]:
    """What `add` was given for so many `envs`, in the template's dtypes, and its batch axes.

    If `on_host`, which is for a Python loop, the result holds NumPy arrays, and a step of a single
    environment may come without that axis.
    """
    if config.storage == "items":
        items, shape = config.example.conform(items, "items", on_host)
        if len(shape) > 2:
            raise ValueError(
                f"items have batch axes {shape}, but add takes none, [n] or [time, env]. Check "
                f"the template's shapes, {config.example}, or reshape the items."
            )
        return items, shape

    if is_step := config.storage == "transitions":
        _check_fields(items, config.step)
    steps, shape = config.example.conform(items, "step" if is_step else "steps", on_host)
    if on_host and envs == 1 and not shape:
        return jax.tree.map(lambda x: x[None], steps), (1,)
    if len(shape) not in (1, 2) or shape[-1] != envs:
        repair = "x[:, None]" if envs == len(shape) == 1 else "x[None]"
        raise ValueError(
            f"steps have batch axes {shape}, but add takes [env] or [time, env] with "
            f"num_envs={envs}, or as many as `envs` lists. Time comes first; a single "
            f"environment needs its axis too ({repair}); all environments go in one call, not "
            f"under vmap; and the template must be one step of one environment."
        )
    return steps, shape


def _check_fields(step: Any, example: Step) -> None:
    if not isinstance(step, Step):
        raise TypeError(f"a transition_buffer takes a jaxreplay.Step, got {type(step).__name__}.")
    for name in "truncated", "final_obs", "discount":
        if (getattr(step, name) is None) == (getattr(example, name) is None):
            continue
        if getattr(step, name) is None:
            raise ValueError(
                f"step.{name} is None, but the template has one. Pass it in every step, or build "
                f"the buffer from a template with {name}=None."
            )
        raise ValueError(
            f"got an unexpected step.{name}: the template has none. Leave it out, or build the "
            f"buffer from a template that has one."
        )
    if (
        step.truncated is not None
        and type(step.terminated) is not bool
        and np.ndim(step.terminated) > np.ndim(step.truncated) == 0
    ):
        raise ValueError(
            "step.truncated is a scalar, but step.terminated has batch axes; nothing is "
            "broadcast. Pass a flag for each environment or, if the environment has none, "
            "truncated=None here and in the template."
        )


def new_values(
    config: Config, values: PyTree, axes: Shape, name: str, expected: str
) -> dict[str, Array]:
    """By their paths, new `values` for some stored leaves. `expected` explains their `axes`."""
    known = {
        leaf.path: leaf
        for leaf in config.example.leaves
        if config.storage != "transitions" or any(map(leaf.within, _WRITABLE_FIELDS))
    }
    named, found = named_leaves(values), {}
    if not all(path in known for path, _ in named):  # Lists may stand for arrays.
        named = named_leaves(values, lambda x: isinstance(x, list))
    for path, value in named:
        where = label(name, path)
        if path not in known:
            raise ValueError(f"{where} is not among the leaves that can be written, {list(known)}.")
        one = Spec(jax.tree.structure(0), (known[path]._replace(path=""),))
        found[path], came = one.conform(value, where)
        if came != axes:
            raise ValueError(f"{where} has leading axes {came}, expected {expected} {axes}.")
    return found


def update(config: Config, values: PyTree, mask: Any, shape: Shape) -> tuple[Any, Any, Shape]:
    """The values and the mask of `update_data` for an index of `shape`, and the values' axes."""
    is_window = config.storage == "sequences"
    axes = (*shape, config.length) if is_window else shape
    expected = "[batch, length]" if is_window else "the index's shape"
    values = new_values(config, values, axes, "values", expected)
    if mask is not None:
        mask = per_row(mask, "mask", shape if as_array(mask, "mask").shape == shape else axes, bool)
    return values, mask, axes


def ending(config: Config, where: Any, final_obs: PyTree) -> tuple[Array, PyTree]:
    """The arguments of `end_episodes`."""
    where = per_row(where, "where", (config.lanes,), bool)
    if final_obs is not None:
        if config.storage != "transitions":
            raise ValueError("final_obs is for a transition_buffer; add the last step instead.")
        final_obs, shape = Spec.of(config.step.obs).conform(final_obs, "final_obs")
        if shape != (config.lanes,):
            raise ValueError(f"final_obs has batch axes {shape}, expected {(config.lanes,)}.")
    return where, final_obs
