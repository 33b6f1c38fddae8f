"""The values that the constructors' options take, and the other ways to spell them."""

import enum
from collections.abc import Mapping
from typing import Any, Literal, cast

from jaxreplay._src.inputs import arguments
from jaxreplay._src.inputs.spec import Spec

Autoreset = Literal["next_step", "same_step", "manual"]
Evict = Literal["oldest", "reservoir", "lowest_priority", "lowest"]
Align = Literal["time", "episode"]
Padding = Literal["zero", "repeat"]
FrameStack = int | Mapping[str, int] | None
Stacks = tuple[int | None, ...]  # for each leaf of the observation, its frames; None: not stacked


def stacks_of(obs: Spec, frame_stack: FrameStack) -> Stacks:
    stacks: list[int | None] = [None] * len(obs.leaves)
    if frame_stack is not None:
        by_path = frame_stack if isinstance(frame_stack, Mapping) else {"": frame_stack}
        for path, frames in by_path.items():
            for i in obs.find(path, "frame_stack"):
                if stacks[i] is not None:
                    raise ValueError(f"frame_stack names {obs.leaves[i].path!r} twice.")
                stacks[i] = arguments.integer(frames, "frame_stack")
    return tuple(stacks)


_GYMNASIUM = {"NEXT_STEP": "next_step", "SAME_STEP": "same_step", "DISABLED": "manual"}


def autoreset_mode(autoreset: Any) -> Autoreset:
    """One of our names, from itself or from Gymnasium's `AutoresetMode`."""
    mode: Any = _GYMNASIUM.get(autoreset.name) if isinstance(autoreset, enum.Enum) else autoreset
    if not isinstance(mode, str) or mode not in _GYMNASIUM.values():
        raise ValueError(
            f"autoreset must be 'next_step' (the step after an episode's end only resets: "
            f"Gymnasium's vector environments, envpool, dm_env), 'same_step' (the step that ends "
            f"an episode returns the next one's first observation: gymnax, Brax, pgx) or 'manual' "
            f"(you call reset yourself: plain gym.make), got {autoreset!r}."
        )
    return cast(Autoreset, mode)
