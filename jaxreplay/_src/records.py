"""The records that go into and come out of buffers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxreplay._src.xla.compat import unsplit
from jaxreplay._src.xla.selects import align
from jaxreplay._src.xla.sums import times_or_zero

PyTree = Any


def no_attribute(thing: Any, name: str, hints: Mapping[str, str]) -> AttributeError:
    """The usual error, with our equivalent of a name from another library."""
    hint = f" Use {hints[name]}." if name in hints else ""
    return AttributeError(f"{type(thing).__name__!r} object has no attribute {name!r}.{hint}")


class Index(struct.PyTreeNode):
    """Names examples, so that an update for one that has left the buffer is ignored.

    `index[rows]` picks rows, and `jax.tree.map` reshapes it.

    Attributes:
        slot: Where the example lies; -1 in an invalid row.
        lap: Tells the examples apart that used the slot in turn. Its value is private.
        pool: In a mixture, the pool's position in `mixture.names`. Otherwise None.

    Example:
        >>> buffer = jaxreplay.item_buffer(0, 2).add(jnp.array([7, 8]))
        >>> index = buffer.peek(2).index
        >>> buffer.get(index[1:]).data.tolist()
        [8]
        >>> buffer.add(9).get(index).valid.tolist()  # 9 took the slot of 7
        [False, True]
    """

    slot: Array  # int32[batch]
    lap: Array  # uint32[batch]
    pool: Array | None = None  # int32[batch]

    def __getitem__(self, rows: Any) -> Self:
        return jax.tree.map(lambda x: x[rows], unsplit(self))

    def __iter__(self) -> NoReturn:
        raise TypeError("an Index cannot be iterated over. Use index[i], or jax.lax.scan.")


class Batch(struct.PyTreeNode):
    """What every buffer returns. `batch.replace(data=...)` gives a changed copy.

    Attributes:
        data: The examples, with a leading batch axis. Zeros in an invalid row.
        index: Their names, for `update_priorities`.
        probability: The chance that a row picked at random from a sampled batch is this example.
        weight: The importance weight to multiply the row's loss by. 0 in an invalid row.
        valid: False in a row that could not be filled.
        in_episode: For sequences, the steps that belong to the window's first episode. None for
            other examples, and for a sequence buffer that was given no `episode_end`.
        gamma: For each row, what `sample` was given in place of the buffer's own. Otherwise None.
        n_step: Likewise.

    Example:
        >>> batch = jaxreplay.item_buffer(0, 4).add(7).peek(2)
        >>> batch.data.tolist(), batch.valid.tolist(), batch.weight.tolist()
        ([7, 0], [True, False], [1.0, 0.0])
    """

    data: PyTree  # [batch, ...]
    index: Index  # [batch]
    probability: Array  # float32[batch]
    weight: Array  # float32[batch]
    valid: Array  # bool[batch]
    in_episode: Array | None = None  # bool[batch, length]
    gamma: Array | None = None  # float32[batch]
    n_step: Array | None = None  # int32[batch]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            ours = {"experience": "data", "indices": "index", "probabilities": "probability"}
            raise no_attribute(self, name, {theirs: f"batch.{x}" for theirs, x in ours.items()})


class Step(struct.PyTreeNode):
    """One step of the environments: what the policy saw and did, and what `env.step` returned.

    Attributes:
        obs: The observation that the policy acted on. Any pytree.
        action: Any pytree.
        reward: An array, or any pytree of them, such as one for each agent.
        terminated: The episode reached a true end, whose value is 0.
        truncated: The episode was cut short, by a time limit for instance. None, in the template
            and in every step, if the environment has no such flag.
        final_obs: With `autoreset="same_step"` or `"manual"`, the observation that followed the
            action, before any reset. It is read only where the episode ended.
        extras: Any pytree to get back with the transition.
        discount: Multiplies gamma for this step: 0 for a lost life, -1 for a change of player. A
            scalar, or shaped like the reward, so that 0 can end one agent's return.

    Example:
        >>> template = jaxreplay.Step(obs=0, action=0, reward=0.0, terminated=False, truncated=None)
        >>> buffer = jaxreplay.transition_buffer(template, 8, num_envs=2, autoreset="same_step")
        >>> buffer = buffer.add(jaxreplay.Step([5, 6], [0, 1], [1.0, 0.0], [True, False], None))
        >>> int(buffer.size)  # the second environment's step waits for its next observation
        1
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

    `transition.replace(reward=...)` gives a changed copy.

    Attributes:
        obs: The first step's observation.
        action: The first step's action.
        reward: The discounted sum of m rewards, where m is `n_step` or what the episode had left.
        discount: `gamma ** m` times those steps' own discounts; 0 after termination.
        next_obs: The observation m steps on. After termination, the last one acted on, so that
            values and action masks stay finite, unless the buffer has `keep_final_obs`.
        extras: The first step's extras.

    Example:
        >>> template = jaxreplay.Step(obs=0, action=0, reward=0.0, terminated=False, truncated=None)
        >>> buffer = jaxreplay.transition_buffer(template, 8, num_envs=1, autoreset="same_step")
        >>> buffer = buffer.add(jaxreplay.Step([5], [0], [1.0], [True], None))
        >>> t = buffer.top(1).data
        >>> t.obs.item(), t.reward.item(), t.discount.item()
        (5, 1.0, 0.0)
    """

    obs: PyTree
    action: PyTree
    reward: PyTree
    discount: PyTree
    next_obs: PyTree
    extras: PyTree

    def target(self, next_value: PyTree) -> PyTree:
        """`reward + discount * next_value`, with both lined up with `next_value`'s leading axes.

        Where the discount is 0, `next_value` does not count, even if it is NaN or infinite, as
        for a dead agent's observation. Pass it through `jax.lax.stop_gradient`, or your network's
        gradient can still carry that NaN.

        Example:
            >>> t = jaxreplay.Transition(None, None, jnp.ones(2), jnp.array([0.5, 0]), None, None)
            >>> t.target(jnp.full((2, 3), 8.0)).tolist()
            [[5.0, 5.0, 5.0], [1.0, 1.0, 1.0]]
        """

        def one(discount: Array, reward: Array, value: Array) -> Array:
            if jnp.shape(value)[: jnp.ndim(reward)] != jnp.shape(reward):
                raise ValueError(
                    f"next_value has shape {jnp.shape(value)}, but must start with the reward's, "
                    f"{jnp.shape(reward)}. Nothing else is broadcast."
                )
            reward, discount, value = map(jnp.asarray, (reward, discount, value))
            return align(reward, value) + times_or_zero(align(discount, value), value)

        def under(discount: Array, rewards: PyTree, values: PyTree) -> PyTree:
            return jax.tree.map(
                lambda r, v: jax.tree.map(lambda x: one(discount, r, x), v), rewards, values
            )

        return jax.tree.map(under, self.discount, self.reward, next_value)
