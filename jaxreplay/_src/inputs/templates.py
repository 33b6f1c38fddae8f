"""Checks of the templates that buffers are built from."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.inputs.options import Autoreset
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.records import PyTree, Step
from jaxreplay._src.xla.dtypes import is_key


def step_spec(example: Any) -> Spec:
    """The template's spec, with flags as bool, and rewards and discounts as floats."""
    if not isinstance(example, Step):
        raise TypeError(f"the template must be a jaxreplay.Step, got {type(example).__name__}.")
    step = Spec.of(example).abstract()
    for name in ("terminated",) if step.truncated is None else ("terminated", "truncated"):
        if getattr(getattr(step, name), "shape", None) != ():
            raise ValueError(
                f"template.{name} must be a scalar, got {getattr(step, name)}. The template is one "
                f"step of one environment: if it has a batch axis, try jax.tree.map(lambda x: "
                f"x[0], step). With several agents, the flag is the whole episode's, and "
                f"Step.discount, 0 for an agent that is done, ends each one's return."
            )
    if not jax.tree.leaves(step.reward):
        raise TypeError(f"template.reward must hold numbers, got {step.reward}.")
    if step.discount is not None and _shapes(step.discount) not in ((), _shapes(step.reward)):
        raise ValueError(
            f"template.discount must be a scalar or shaped like the reward, "
            f"{_shapes(step.reward)}, got {_shapes(step.discount)}."
        )

    def typed(tree: PyTree, dtype: Any, *kept: Any) -> PyTree:
        return jax.tree.map(
            lambda x: x if x.dtype in kept else jax.ShapeDtypeStruct(x.shape, dtype), tree
        )

    return Spec.of(
        step.replace(
            reward=typed(step.reward, jnp.float32, jnp.float64),
            terminated=typed(step.terminated, jnp.bool_),
            truncated=typed(step.truncated, jnp.bool_),
            discount=typed(step.discount, jnp.float32),
        )
    )


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.shape, tree)


def check_final_obs(step: Step, autoreset: Autoreset, keep_final_obs: bool) -> None:
    obs = Spec.of(step.obs, "template.obs")
    if step.final_obs is None:
        if autoreset == "manual" or (keep_final_obs and autoreset == "same_step"):
            option = "autoreset='manual'" if autoreset == "manual" else "keep_final_obs=True"
            raise ValueError(
                f"{option} needs final_obs, in the template and in every step: the observation "
                f"that followed the action, before any reset."
            )
    elif autoreset == "next_step":
        raise ValueError(
            "final_obs is for autoreset='same_step' and 'manual'. Under 'next_step' the final "
            "observation arrives as the next step's obs, so leave it out. If you call reset "
            "yourself, as with plain gym.make, the mode is 'manual'."
        )
    elif (final := Spec.of(step.final_obs, "template.final_obs")) != obs:
        raise ValueError(f"template.final_obs must match obs: {final} is not {obs}.")


def end_leaves(spec: Spec, episode_end: Any) -> tuple[int, ...]:
    """The positions of the leaves that `episode_end` names."""
    paths = episode_end if isinstance(episode_end, list | tuple) else [episode_end]
    found = sorted({i for path in paths for i in spec.find(path, "episode_end")})
    for leaf in (spec.leaves[i] for i in found):
        if leaf.shape:
            raise ValueError(
                f"episode_end needs scalar flags; {leaf.path!r} has shape {leaf.shape}."
            )
    return tuple(found)


def measured_leaf(spec: Spec, by: Any) -> int:
    """The position of the leaf that `by` names."""
    position, *others = spec.find(by, "by")
    _, shape, dtype = spec.leaves[position]
    if others or shape or is_key(dtype) or jnp.issubdtype(dtype, jnp.complexfloating):
        named = [f"{x.path}: {x.dtype}{list(x.shape)}" for x in spec.leaves if x.within(by)]
        raise ValueError(f"by must name one leaf that is a real scalar, but {by!r} names {named}.")
    return position
