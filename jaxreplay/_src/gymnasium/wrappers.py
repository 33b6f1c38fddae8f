"""The Gymnasium wrappers that hand steps and resets to a recorder."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.frames import autoreset_mode
from jaxreplay._src.gymnasium.recorder import Recorder
from jaxreplay._src.inputs.signature import Autoreset
from jaxreplay._src.memory.memory import ReplayMemory

_OPTIONS = {"store", "seed", *(transition_buffer.__kwdefaults__ or ()), "autoreset"}


class _Recording:
    env: Any
    _recorder: Recorder

    def step(self, action: Any) -> Any:
        copy = self._recorder.before_step(action)
        obs, *rest = self.env.step(action)
        return self._recorder.step(copy, obs, *rest), *rest


class Record(_Recording, gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, capacity: int, options: dict[str, Any]) -> None:
        super().__init__(env)
        layer: Any = env
        while not isinstance(layer, gymnasium.wrappers.Autoreset) and layer is not env.unwrapped:
            layer = layer.env
        mode = _mode(options, "manual" if layer is env.unwrapped else "next_step")
        spaces = env.observation_space, env.action_space
        self._recorder = Recorder(*spaces, (), mode, capacity, options)
        self.observation_space = self._recorder.stacker.space

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        was_in_step = self._recorder.before_reset()
        obs, info = self.env.reset(seed=seed, options=options)
        return self._recorder.reset(obs, np.ones(1, bool), False, was_in_step), info


class RecordVector(_Recording, VectorWrapper):
    def __init__(self, env: VectorEnv, capacity: int, options: dict[str, Any]) -> None:
        super().__init__(env)
        # Vectors of one class of environment share their metadata, so the last one made wins there.
        told = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        spaces = env.single_observation_space, env.single_action_space
        self._recorder = Recorder(*spaces, (env.num_envs,), _mode(options, told), capacity, options)
        if (stacked := self._recorder.stacker.space) is not spaces[0]:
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


def _mode(options: dict[str, Any], told: Any) -> Autoreset:
    """The environment's own mode. One that does not tell needs the option, which is taken out."""
    given = options.pop("autoreset", told)
    if given is None:
        raise ValueError(
            "this vector environment has no metadata['autoreset_mode']. Pass record "
            "autoreset='next_step', 'same_step' or 'manual'."
        )
    if told is not None and autoreset_mode(given) != autoreset_mode(told):
        raise ValueError(
            f"autoreset={given!r}, but this environment's mode is {autoreset_mode(told)!r}. Leave "
            f"it out, or make the environment with another autoreset_mode."
        )
    return autoreset_mode(given)


def wrap(env: Any, capacity: int, options: dict[str, Any]) -> tuple[Any, ReplayMemory]:
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(
            f"record takes what gymnasium.make or make_vec returns, got {type(env).__name__}. For "
            f"other environments, add jaxreplay.Step's to a ReplayMemory yourself."
        )
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(
            f"record has no option {unknown[0]!r}. It stores transitions, reads the rest from the "
            f"environment, and takes {', '.join(sorted(_OPTIONS))}. For windows, add steps to "
            f"ReplayMemory(jaxreplay.sequence_buffer, ...) yourself."
        )
    wrapped = (RecordVector if isinstance(env, VectorEnv) else Record)(env, capacity, options)  # type: ignore[arg-type]
    return wrapped, wrapped._recorder.memory
