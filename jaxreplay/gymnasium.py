"""Replay for Gymnasium's environments. Gymnasium is imported only when `record` is called."""

from typing import Any

from jaxreplay._src.memory.memory import ReplayMemory as _ReplayMemory

__all__ = ["record"]


def record(env: Any, capacity: int, **options: Any) -> tuple[Any, _ReplayMemory]:
    """Wrap an environment, so that every step and reset is stored in a new `ReplayMemory`.

    The spaces may be Box, Discrete, MultiDiscrete, MultiBinary, and Tuples and Dicts of those. They
    and the autoreset mode are read from `env`. A reset in mid-episode counts as a truncation.

    Args:
        env: A single or a vector environment, with all its other wrappers on.
        capacity: Steps over all environments.
        **options: For `ReplayMemory` and `transition_buffer`. With `frame_stack`, the wrapped
            environment returns the very stacks that the memory will.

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
    import gymnasium

    if gymnasium.__version__.startswith("0."):
        raise ImportError(
            f"record needs Gymnasium 1.0 or later, but this is {gymnasium.__version__}. Upgrade "
            f"it, or add jaxreplay.Step's to a ReplayMemory yourself."
        )
    from jaxreplay._src.gymnasium.wrappers import wrap

    return wrap(env, capacity, options)
