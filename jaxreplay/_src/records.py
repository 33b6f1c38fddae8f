"""The records that go into and come out of buffers."""

from typing import Any

from flax import struct
from jax import Array

PyTree = Any


class Index(struct.PyTreeNode):
    """Names examples, so that an update for one that has left the buffer is ignored.

    Slice or reshape it with `jax.tree.map`.

    Attributes:
        slot: Where the example lies; -1 in an invalid row.
        lap: Tells the examples apart that used the slot in turn. Its value is private.
        pool: In a mixture, the pool's position in `mixture.names`. Otherwise None.
    """

    slot: Array  # int32[batch]
    lap: Array  # uint32[batch]
    pool: Array | None = None  # int32[batch]


class Batch(struct.PyTreeNode):
    """What every buffer returns.

    Attributes:
        data: The examples, with a leading batch axis. Zeros in an invalid row.
        index: Their names, for `update_priorities`.
        probability: The chance that a row picked at random from a sampled batch is this example.
        weight: The importance weight to multiply the row's loss by. 0 in an invalid row.
        valid: False in a row that could not be filled.
        in_episode: For sequences, the steps that belong to the window's first episode. None for
            other examples, and for a sequence buffer that was given no `episode_end`.
    """

    data: PyTree  # [batch, ...]
    index: Index  # [batch]
    probability: Array  # float32[batch]
    weight: Array  # float32[batch]
    valid: Array  # bool[batch]
    in_episode: Array | None = None  # bool[batch, length]


class Step(struct.PyTreeNode):
    """One step of the environments: what the policy saw and did, and what `env.step` returned.

    Attributes:
        obs: The observation that the policy acted on. Any pytree.
        action: Any pytree.
        reward: An array.
        terminated: The episode reached a true end, whose value is 0.
        truncated: The episode was cut short, by a time limit for instance.
        final_obs: With `autoreset="same_step"`, the observation that followed the action, before
            any reset. It is read only where the episode was truncated.
        extras: Any pytree to get back with the transition.
        discount: Multiplies gamma for this step: 0 for a lost life, -1 for a change of player.
    """

    obs: PyTree
    action: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    final_obs: PyTree = None
    extras: PyTree = None
    discount: Any = None


class Transition(struct.PyTreeNode):
    """A training example, whose target is always `reward + discount * value(next_obs)`.

    Attributes:
        obs: The first step's observation.
        action: The first step's action.
        reward: The discounted sum of m rewards, where m is `n_step` or what the episode had left.
        discount: `gamma ** m` times those steps' own discounts; 0 after termination.
        next_obs: The observation m steps on. After termination, the last one acted on.
        extras: The first step's extras.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    next_obs: PyTree
    extras: PyTree
