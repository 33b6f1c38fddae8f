"""The Gymnasium wrappers that hand steps and resets to a recorder."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from jaxreplay._src import state
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.gymnasium.description import STEP_OPTIONS, Description, buffer_arguments
from jaxreplay._src.gymnasium.recorder import Recorder
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory import access
from jaxreplay._src.memory.memory import ReplayMemory


class _Recording:
    env: Any
    _recorder: Recorder

    def step(self, action: Any) -> Any:
        copy = self._recorder.before_step(action)
        obs, *rest = self.env.step(action)
        return self._recorder.step(copy, obs, *rest), *rest

    def paused(self) -> AbstractContextManager[None]:
        """A `with` block in which nothing is stored, and frames are still stacked.

        Running episodes are truncated on entry, and a reset is needed after it.
        """
        return self._recorder.paused()


class RecordingEnv(_Recording, gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, recorder: Recorder) -> None:
        super().__init__(env)
        self._recorder = recorder
        self.observation_space = self._recorder.stacker.space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        was_in_step = self._recorder.before_reset()
        obs, info = self.env.reset(seed=seed, options=options)
        return self._recorder.reset(obs, np.ones(1, bool), False, was_in_step), info


class RecordingVectorEnv(_Recording, VectorWrapper):
    def __init__(self, env: VectorEnv, recorder: Recorder) -> None:
        super().__init__(env)
        self._recorder = recorder
        if (stacked := recorder.stacker.space) is not env.single_observation_space:
            self.single_observation_space = stacked
            self.observation_space = batch_space(stacked, env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        mask = (options or {}).get("reset_mask")  # before the environment pops it
        where = np.ones(self.num_envs, bool) if mask is None else np.array(mask, bool)
        was_in_step = self._recorder.before_reset()
        obs, info = self.env.reset(seed=seed, options=options)

        # Without shared memory, Gymnasium's workers forget that they have been reset.
        base = self.env.unwrapped
        may_reset_again = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        # Other vector classes may ignore the mask. If any that it left out has moved, all have.
        follows_masks = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        if not follows_masks and (self._recorder.changed(obs) & ~where).any():
            where, may_reset_again = np.ones_like(where), True
        return self._recorder.reset(obs, where, may_reset_again, was_in_step), info


def record(
    env: Any,
    capacity: int | None,
    memory: Any,
    pool: str | None,
    action_key: Any,
    copy_to: Any,
    options: dict[str, Any],
) -> tuple[Any, ReplayMemory]:
    description = Description.of(env, options.get("autoreset"))
    if (capacity is None) == (memory is None):
        raise TypeError("record takes a capacity, for a new memory, or else memory=, but not both.")
    if not isinstance(action_key, str | None):
        raise TypeError(f"action_key must be a key of info, as a string, got {action_key!r}.")
    if copy_to is not None:
        _check_copies(copy_to, memory, pool)
    if memory is None:
        own = {name: options.pop(name) for name in ("store", "seed") if name in options}
        memory = ReplayMemory(
            transition_buffer, capacity=capacity, **own, **buffer_arguments(env, options)
        )
    else:
        _check_options(description, memory, pool, options)
    wrapper: Any = RecordingVectorEnv if isinstance(env, VectorEnv) else RecordingEnv
    return wrapper(env, Recorder(description, memory, pool, action_key, copy_to or {})), memory


def _check_copies(copy_to: Any, memory: Any, pool: str | None) -> None:
    if not isinstance(copy_to, Mapping) or not all(
        isinstance(x, str) for x in (*copy_to, *copy_to.values())
    ):
        raise TypeError(
            f"copy_to must map pools to keys of info, as in {{'demos': 'intervene_action'}}, got "
            f"{copy_to!r}."
        )
    if copy_to and (memory is None or pool is None or pool in copy_to):
        raise ValueError(
            "copy_to names other pools of a mixture than the one that gets every step. Pass "
            "memory=ReplayMemory(jaxreplay.mixture, pools, shares), with pools from make_buffer, "
            "and name the pool for every step with pool=."
        )


def _check_options(
    env: Description, memory: Any, pool: str | None, options: dict[str, Any]
) -> None:
    """A memory has its own settings. Those that describe the environment may be repeated."""
    if not isinstance(memory, ReplayMemory):
        raise TypeError(
            f"memory must be a ReplayMemory, got {type(memory).__name__}. To start from a buffer, "
            f"pass ReplayMemory(lambda: buffer)."
        )
    if others := sorted(options.keys() - {"autoreset", *STEP_OPTIONS}):
        raise TypeError(f"a memory has its own {', '.join(others)}. With memory=, leave that out.")
    whole = state.config_of(access.like(memory))
    stored = env.checked(whole.pools[whole.position(pool)]).step
    given = env.example(**{x: options[x] for x in STEP_OPTIONS if x in options})
    for name in options.keys() - {"autoreset"}:
        specs = [Spec.of({name: getattr(x, name), "terminated": False}) for x in (given, stored)]
        if specs[0] != specs[1]:
            raise ValueError(
                f"{name}={options[name]!r}, but the memory stores {getattr(stored, name)}. Give "
                f"the option to make_buffer when you build the memory."
            )
