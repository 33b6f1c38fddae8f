"""The Gymnasium wrappers that hand steps and resets to a recorder."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from jaxreplay._src.buffers import rows
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.gymnasium.description import STEP_OPTIONS, Description, buffer_arguments
from jaxreplay._src.gymnasium.recorder import Recorder
from jaxreplay._src.inputs.spec import Spec
from jaxreplay._src.memory.memory import ReplayMemory, owner_of


class _Recording:
    env: Any
    _recorder: Recorder

    def step(self, action: Any) -> Any:
        copy = self._recorder.before_step(action)
        obs, *rest = self.env.step(action)
        return self._recorder.step(copy, obs, *rest), *rest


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
    env: Any, capacity: int | None, memory: Any, pool: str | None, options: dict[str, Any]
) -> tuple[Any, ReplayMemory]:
    description = Description.of(env, options.get("autoreset"))
    if (capacity is None) == (memory is None):
        raise TypeError("record takes a capacity, for a new memory, or else memory=, but not both.")
    if memory is None:
        own = {name: options.pop(name) for name in ("store", "seed") if name in options}
        memory = ReplayMemory(
            transition_buffer, capacity=capacity, **own, **buffer_arguments(env, options)
        )
    else:
        _check_options(description, memory, pool, options)
    wrapper: Any = RecordingVectorEnv if isinstance(env, VectorEnv) else RecordingEnv
    return wrapper(env, Recorder(description, memory, pool)), memory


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
    like = owner_of(memory).like
    stored = env.checked(rows.settings(like)[rows.position(like, pool)])
    given = env.example(**{x: options[x] for x in STEP_OPTIONS if x in options})
    for name in options.keys() - {"autoreset"}:
        specs = [Spec.of({name: getattr(x, name), "terminated": False}) for x in (given, stored)]
        if specs[0] != specs[1]:
            raise ValueError(
                f"{name}={options[name]!r}, but the memory stores {getattr(stored, name)}. Give "
                f"the option to make_buffer when you build the memory."
            )
