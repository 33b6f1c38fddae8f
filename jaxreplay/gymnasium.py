"""Replay for Gymnasium's environments. Gymnasium is imported only when a function is called."""

from collections.abc import Mapping
from typing import Any

from jaxreplay._src.buffers.base import Buffer as _Buffer
from jaxreplay._src.constructors import transition_buffer as _transition_buffer
from jaxreplay._src.memory.memory import ReplayMemory as _ReplayMemory

__all__ = ["make_buffer", "record"]


def record(
    env: Any,
    capacity: int | None = None,
    *,
    memory: _ReplayMemory | None = None,
    pool: str | None = None,
    action_key: str | None = None,
    copy_to: Mapping[str, str] | None = None,
    **options: Any,
) -> tuple[Any, _ReplayMemory]:
    """Wrap an environment, so that every step and reset is stored in a `ReplayMemory`.

    A reset in mid-episode counts as a truncation. If the memory stacks frames, the wrapped
    environment returns the very stacks that the memory will. Inside `with env.paused():` nothing
    is stored, as for an evaluation. That truncates the running episodes, and needs a reset after.

    A vector environment may use `reset_mask`, and needs `autoreset=` if it names no mode. Where a
    same-step environment has no `info["final_obs"]`, or has overwritten it, a truncated step is
    only bootstrapped from. That entry stays a single frame under `frame_stack`.

    Args:
        env: A single or a vector environment, with all its other wrappers on.
        capacity: For a new memory, the steps over all environments.
        memory: In place of a capacity and options, a memory that fits the environment, full or
            empty. Its running episodes are ended, as they are whenever another writer takes over.
            If that happens in a recorded episode, the next step is refused until a reset.
        pool: If that memory is a mixture, the pool that gets the steps.
        action_key: Where a step's `info` has this key, its value is the action that was really
            executed, and is stored in place of the one that was passed.
        copy_to: Other pools of the mixture, each with a key of `info`. Steps that have that key,
            unless its value is False or a 0 that cannot be an action, go to that pool too. Each
            unbroken run of them is an episode there. It does not work with `frame_stack`.
        **options: For a new memory: `store`, `seed`, and the options of `make_buffer`.

    Returns:
        The wrapped environment and the memory.

    Example:
        >>> import gymnasium as gym
        >>> env, memory = jaxreplay.gymnasium.record(gym.make("CartPole-v1"), 1000)
        >>> obs, info = env.reset(seed=0)
        >>> next_obs, reward, terminated, truncated, info = env.step(0)
        >>> obs, info = env.reset()
        >>> bool((memory.sample(1).data.next_obs == next_obs).all())
        True
    """
    _check_version()
    from jaxreplay._src.gymnasium import wrappers

    return wrappers.record(env, capacity, memory, pool, action_key, copy_to, options)


def make_buffer(env: Any, capacity: int, **options: Any) -> _Buffer:
    """The empty `transition_buffer` that `record` would make for an environment.

    The spaces may be Box, Discrete, MultiDiscrete, MultiBinary, and Tuples and Dicts of those.
    They, the number of environments and the autoreset mode are read from `env`.

    Args:
        env: A single or a vector environment.
        capacity: Steps over all environments.
        **options: For `transition_buffer`, and three more. `extras={key: example}` stores those
            keys of each step's `info` in `Step.extras`, with zeros where a step lacks one.
            `reward=example` gives the form of a reward that is no scalar. `discount=True` makes
            room for a data set's `Step.discount`, and recorded steps then get 1.

    Example:
        >>> import gymnasium as gym
        >>> envs = gym.make_vec("CartPole-v1", num_envs=4)
        >>> jaxreplay.gymnasium.make_buffer(envs, 1000, n_step=3).n_step
        3
    """
    _check_version()
    from jaxreplay._src.gymnasium import description

    return _transition_buffer(capacity=capacity, **description.buffer_arguments(env, options))


def _check_version() -> None:
    import gymnasium

    if gymnasium.__version__.startswith("0."):
        raise ImportError(
            f"record needs Gymnasium 1.0 or later, but this is {gymnasium.__version__}. Upgrade "
            f"it, or add jaxreplay.Step's to a ReplayMemory yourself."
        )
