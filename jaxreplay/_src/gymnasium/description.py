"""What an environment needs of the buffer that stores its steps."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import gymnasium
import jax
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from jaxreplay._src.config import Config
from jaxreplay._src.constructors import transition_buffer
from jaxreplay._src.gymnasium import spaces
from jaxreplay._src.inputs.casts import as_array
from jaxreplay._src.inputs.options import Autoreset, autoreset_mode
from jaxreplay._src.inputs.spec import Shape, Spec
from jaxreplay._src.records import PyTree, Step

STEP_OPTIONS = "reward", "extras", "discount"  # They are the arguments of `Description.example`.
_OPTIONS = {"autoreset", *STEP_OPTIONS, *(transition_buffer.__kwdefaults__ or ())}


class Description(NamedTuple):
    obs_space: gymnasium.Space  # of one environment
    action_space: gymnasium.Space
    envs: Shape  # `()` for a single environment, and `(num_envs,)` for a vector of them
    autoreset: Autoreset
    is_atari: bool  # whether it is ALE's own vector environment
    is_stacked: bool  # whether its observations are known to be stacks of frames

    @classmethod
    def of(cls, env: Any, autoreset: Any = None) -> Self:
        """Only a vector environment that does not tell its mode needs `autoreset`."""
        if isinstance(env, VectorEnv):
            # Vectors of one class of environment share their metadata, where the last one wins.
            told = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
            own = env.single_observation_space, env.single_action_space
            envs, mode = (env.num_envs,), _mode(autoreset, told)
            return cls(*own, envs, mode, _is_atari(env), _is_stacked(env, own[0]))
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"env must be what gymnasium.make or make_vec returns, got {type(env).__name__}. "
                f"For other environments, add jaxreplay.Step's to a ReplayMemory yourself."
            )
        resets = any(isinstance(x, gymnasium.wrappers.Autoreset) for x in _wrappers(env))
        mode, space = _mode(autoreset, "next_step" if resets else "manual"), env.observation_space
        return cls(space, env.action_space, (), mode, False, _is_stacked(env, space))

    def batched(self, obs: PyTree) -> PyTree:
        """`obs` with an axis of environments, which that of a single environment lacks."""
        return obs if self.envs else jax.tree.map(lambda x: x[None], obs)

    def example(
        self,
        reward: PyTree = 0.0,
        extras: Mapping[str, PyTree] | None = None,
        discount: bool = False,
    ) -> Step:
        if not isinstance(discount, bool):
            raise TypeError(
                f"discount must be True or False, got {discount!r}. It says whether each step has "
                f"a Step.discount of its own. For the discount factor, pass gamma={discount!r}."
            )
        if not isinstance(extras, Mapping | None):
            raise TypeError(
                f"extras must map keys of info to examples, as in {{'is_success': False}}, got "
                f"{extras!r}."
            )
        obs, action = (
            spaces.example(self.obs_space, "obs"),
            spaces.example(self.action_space, "action"),
        )
        reward, extras = jax.tree.map(
            lambda x: as_array(x, "reward or extras"),
            (reward, dict(extras) if extras else None),
            is_leaf=lambda x: isinstance(x, list),
        )
        reward = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind in "biu" else x, reward)
        final_obs = None if self.autoreset == "next_step" else obs
        return Step(obs, action, reward, False, False, final_obs, extras, 1.0 if discount else None)

    def checked(self, config: Config) -> Config:
        """`config`, or an error if a buffer of that config does not fit the environment."""
        wanted = {
            "storage": "transitions",
            "num_envs": int(np.prod(self.envs)),
            "autoreset": self.autoreset,
        }
        found = {
            "storage": config.storage,
            "num_envs": config.lanes,
            "autoreset": config.autoreset,
        }
        step = config.example.abstract()
        if wanted == found:
            own = {"reward": None, "extras": None, "discount": None}
            if step.final_obs is None:  # Under "same_step", a buffer can do without.
                own["final_obs"] = None
            wanted, found = (_shapes(x.replace(**own)) for x in (self.example(), step))
            if not isinstance(step.extras, Mapping | None):
                wanted["extras"], found["extras"] = "a dict", type(step.extras).__name__
        for name in wanted | found:
            if wanted.get(name) != found.get(name):
                raise ValueError(
                    f"the memory does not fit the environment, which needs {name}: "
                    f"{wanted.get(name)}, where the memory has {found.get(name)}. Build it with "
                    f"jaxreplay.gymnasium.make_buffer(env, capacity), and fill it with "
                    f"jaxreplay.transfer or from_dataset(data, into=memory)."
                )
        if self.is_stacked and any(config.frame_stack):
            raise ValueError(
                "this environment stacks frames itself, so frame_stack would stack the stacks. "
                "Pass stack_num=1 to ALE's vector environment, or remove FrameStackObservation."
            )
        return config


def _wrappers(env: Any) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _is_atari(env: Any) -> bool:
    return any(x.__name__ == "AtariVectorEnv" for x in type(env.unwrapped).__mro__)


def _is_stacked(env: Any, space: gymnasium.Space) -> bool:
    """A wrapper that has changed the observations' shape since may have taken the stacks apart."""
    base = env.unwrapped
    if _is_atari(env):
        stacks = base.single_observation_space.shape
        return space.shape == stacks and stacks[0] > 1
    return any(
        isinstance(x, gymnasium.wrappers.FrameStackObservation)
        and x.stack_size > 1
        and x.observation_space == space
        for x in _wrappers(base.envs[0] if isinstance(base, SyncVectorEnv) else env)
    )


def _shapes(step: Step) -> dict[str, Any]:
    return {leaf.path: f"shape {leaf.shape}" for leaf in Spec.of(step).leaves}


def _mode(given: Any, told: Any) -> Autoreset:
    if given is None and told is None:
        raise ValueError(
            "this vector environment has no metadata['autoreset_mode']. Pass "
            "autoreset='next_step', 'same_step' or 'manual'."
        )
    if given is not None and told is not None and autoreset_mode(given) != autoreset_mode(told):
        raise ValueError(
            f"autoreset={given!r}, but this environment's mode is {autoreset_mode(told)!r}. Leave "
            f"it out, or make the environment with another autoreset_mode."
        )
    return autoreset_mode(told if given is None else given)


def buffer_arguments(env: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The keywords for `transition_buffer`, all but the capacity."""
    if unknown := sorted(options.keys() - _OPTIONS):
        raise TypeError(
            f"record has no option {unknown[0]!r}. It and make_buffer store transitions, read "
            f"the rest from the environment, and take {', '.join(sorted(_OPTIONS))}; record also "
            f"store, seed, action_key and copy_to. For windows, add steps to "
            f"ReplayMemory(jaxreplay.sequence_buffer, ...) yourself."
        )
    options = dict(options)
    own = Description.of(env, options.pop("autoreset", None))
    example = own.example(**{x: options.pop(x) for x in STEP_OPTIONS if x in options})
    return options | {
        "example": example,
        "num_envs": int(np.prod(own.envs)),
        "autoreset": own.autoreset,
    }
