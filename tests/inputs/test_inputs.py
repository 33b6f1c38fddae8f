"""What people really pass just works, and mistakes get a message with the repair."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as jr
from tests.support.draws import KEY

EXAMPLE = {"obs": {"pixels": np.zeros(2, np.uint8)}, "action": 0, "reward": 0.0}
STEP = jr.Step(np.zeros(2), 0, 0.0, False, False)


def items(**changes):
    return jax.tree.map(lambda x: np.stack([x] * 3), EXAMPLE) | changes


def buffer():
    return jr.item_buffer(EXAMPLE, 8, sampler=jr.Proportional()).add(items())


def update(priorities):
    return buffer().update_priorities(buffer().top(3).index, priorities)


def transitions(example=STEP, capacity=20, **options):
    return jr.transition_buffer(
        example, capacity, **{"num_envs": 2, "autoreset": "same_step", **options}
    )


def sequences(**options):
    return jr.sequence_buffer(EXAMPLE, 20, **{"num_envs": 3, "length": 2, **options})


def steps(*shape):
    return jax.tree.map(lambda x: np.broadcast_to(x, shape + np.shape(x)), STEP)


def mixture(second=None, **shares):
    return jr.mixture({"a": buffer(), "b": second or buffer()}, shares or {"a": 1, "b": 1})


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("example", "value", "stored"),
    [
        (0.0, 3, 3.0),
        (np.float64(0), np.float64(0.5), 0.5),
        (np.int64(0), np.int64(7), 7),
        (np.int32(0), np.uint8(200), 200),
        (np.int8(0), True, 1),
        (False, np.int64(1), True),
        (False, jnp.float32(1), True),
        (jnp.bfloat16(0), 1.5, 1.5),
        (jnp.float32(0), jnp.bfloat16(1.5), 1.5),
        (jax.ShapeDtypeStruct((2,), np.float16), [1, 2], [1.0, 2.0]),
        (np.zeros(0), np.zeros(0), []),
    ],
)
@pytest.mark.portable
def test_casts_that_work(example, value, stored, jit):
    add = jax.jit(jr.add) if jit else jr.add
    data = add(jr.item_buffer(example, 2), value).peek(1).data
    assert data.dtype == jax.dtypes.canonicalize_dtype(getattr(example, "dtype", type(example)))
    assert data.tolist() == [stored]


@pytest.mark.portable
def test_keys_can_be_stored_and_both_styles_draw_alike():
    keys = jax.random.split(KEY, 3)
    held = jr.item_buffer(KEY, 4).add(keys)
    assert (held.peek(4).data[:3] == keys).all()
    assert (held.sample(KEY, 9).data == held.sample(jax.random.PRNGKey(0), 9).data).all()


@pytest.mark.portable
def test_weak_types_and_narrow_errors_do_not_change_the_buffer():
    before = jr.item_buffer(jnp.asarray(0.0), 1e1, sampler=jr.Proportional(jnp.asarray(0.5)))
    after = before.add(jnp.ones(2, jnp.bfloat16), priority=jnp.bfloat16(2))
    after = after.update_priorities(after.top(2).index, jnp.ones(2, jnp.bfloat16)).with_alpha(1)
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)
    assert not any(x.weak_type for x in jax.tree.leaves(after))


@pytest.mark.portable
def test_a_traced_flag_that_is_not_0_or_1_fails_under_checkify():
    error, _ = checkify.checkify(jr.item_buffer(False, 2).add)(jnp.float32(0.5))
    assert "expected flags" in error.get()


@pytest.mark.portable
def test_an_update_inside_a_differentiated_loss():
    def loss(scale):
        return (2 * scale, update(scale * jnp.ones(3)))

    gradient, updated = jax.grad(loss, has_aux=True)(3.0)
    assert gradient == 2 and updated.priorities(updated.top(1).index) == 3


MISTAKES = {
    "obs.pixels: expected uint8, got int32.*wrap.*astype": lambda: buffer().add(
        items(obs={"pixels": jnp.zeros((3, 2), jnp.int32)})
    ),
    "items.action: expected int32, got float64.*truncate": lambda: buffer().add(
        items(action=np.ones(3))
    ),
    "items.action: expected values that fit int32, got 4294967296": lambda: buffer().add(
        items(action=np.full(3, 2**32))
    ),
    "fit uint8, got 300": lambda: jr.item_buffer(np.uint8(0), 2).add(300),
    r"obs.pixels: expected shape \(2,\) after any batch axes, got \(3, 1\)": lambda: buffer().add(
        items(obs={"pixels": np.zeros((3, 1), np.uint8)})
    ),
    r"items.reward has batch axes \(\), but items.action has \(3,\)": lambda: buffer().add(
        items(reward=1.0)
    ),
    "has an unexpected items.done": lambda: buffer().add(items(done=np.zeros(3))),
    "items is a list of items.*jnp.stack": lambda: buffer().add([EXAMPLE] * 2),
    "lacks items.obs.pixels": lambda: buffer().add(items(obs={})),
    "items.reward: expected numbers, got None": lambda: buffer().add(items(reward=None)),
    r"add takes none, \[n\] or \[time, env\]": lambda: jr.item_buffer(0.0, 4).add(
        np.zeros((1, 1, 1))
    ),
    "template.name holds strings": lambda: jr.item_buffer({"name": "x"}, 4),
    "template holds no arrays": lambda: jr.item_buffer({}, 4),
    r"priority: expected a scalar or shape \(3,\), got shape \(1,\)": lambda: buffer().add(
        items(), priority=[1.0]
    ),
    "mask: expected flags.*got 2": lambda: buffer().add(items(), mask=[0, 1, 2]),
    r"priorities: expected shape \(3,\).*got \(3, 1\).*squeeze": lambda: update(np.ones((3, 1))),
    "before averaging": lambda: update(1.0),
    "index must be a batch's `index`.*first argument": lambda: buffer().update_priorities(
        jnp.arange(3), jnp.ones(3)
    ),
    "capacity must be from 1 to 1,073,741,824, got 0": lambda: jr.item_buffer(0, 0),
    "capacity must be from.*got 1099511627776": lambda: jr.item_buffer(0, 2**40),
    "capacity must be a whole number": lambda: jr.item_buffer(0, 2.5),
    "batch_size must be from 1 to 1,048,576": lambda: buffer().sample(KEY, 2**20 + 1),
    "batch_size.*traced.*static_argnames": lambda: jax.jit(jr.sample)(buffer(), KEY, 4),
    "key must be one PRNG key.*got 4": lambda: buffer().sample(4, KEY),
    "for many keys, use jax.vmap": lambda: buffer().sample(jax.random.split(KEY), 4),
    "beta must be finite and at least 0": lambda: buffer().sample(KEY, 4, beta=-1),
    "Call the schedule": lambda: buffer().sample(KEY, 4, beta=lambda step: 1),
    "normalize must be one of": lambda: buffer().sample(KEY, 4, normalize=True),
    "gamma is for a transition_buffer": lambda: buffer().sample(KEY, 4, gamma=0.9),
    "with the parentheses": lambda: jr.item_buffer(0, 4, sampler=jr.Proportional),
    "alpha must be finite": lambda: jr.item_buffer(0, 4, sampler=jr.RankBased(np.nan)),
    "alpha must be a scalar.*vmap": lambda: buffer().with_alpha(np.ones(2)),
    "epsilon must be finite": lambda: jr.item_buffer(0, 4, sampler=jr.Proportional(epsilon=-1)),
    "new_priority must be one of": lambda: jr.item_buffer(
        0, 4, sampler=jr.Proportional(new_priority="max")
    ),
    "segments must be from 1": lambda: jr.item_buffer(0, 4, sampler=jr.RankBased(segments=0)),
    "where: expected a scalar": lambda: buffer().clear(where=[True, False]),
    r"stack of buffers.*jax.vmap": lambda: jax.vmap(buffer, axis_size=2)().add(items()),
    "first argument must be a buffer": lambda: jr.add(items(), buffer()),
    "autoreset must be 'next_step'.*gymnax": lambda: transitions(autoreset=True),
    "template must be a jaxreplay.Step": lambda: transitions(EXAMPLE),
    "template.terminated must be a scalar.*one step of one": lambda: transitions(steps(2)),
    "final_obs is for autoreset='same_step'": lambda: transitions(
        STEP.replace(final_obs=STEP.obs), autoreset="next_step"
    ),
    "final_obs must match obs": lambda: transitions(STEP.replace(final_obs=0.0)),
    "unexpected step.final_obs": lambda: transitions().add(
        steps(2).replace(final_obs=np.zeros((2, 2)))
    ),
    "Make it at least 14": lambda: transitions(capacity=12, n_step=3, frame_stack=4),
    "gamma must be from 0 to 1": lambda: transitions(gamma=99),
    "frame_stack names 'pixels', but the leaves are": lambda: transitions(
        frame_stack={"pixels": 2}
    ),
    r"batch axes \(2, 5\).*num_envs=2.*Time comes first": lambda: transitions().add(steps(2, 5)),
    "not under vmap": lambda: jax.vmap(transitions().add)(steps(2)),
    "takes a jaxreplay.Step": lambda: transitions().add(items()),
    "peek and pop need an item_buffer": lambda: transitions().pop(1),
    "end_episodes needs": lambda: buffer().end_episodes(),
    "does not track episodes": lambda: sequences().end_episodes(),
    "within_episode needs episode_end": lambda: sequences(within_episode=True),
    "'next_step' needs episode_end": lambda: sequences(autoreset="next_step"),
    "episode_end names 'done'": lambda: sequences(episode_end="done"),
    "episode_end needs scalar flags": lambda: sequences(episode_end="obs"),
    "values.state is not among": lambda: sequences().update_data(
        sequences().top(1).index, {"state": 0}
    ),
    r"values.reward has leading axes \(1,\)": lambda: sequences().update_data(
        sequences().top(1).index, {"reward": np.zeros(1)}
    ),
    "'a' yields.*'b' yields.*int32": lambda: mixture(jr.item_buffer(0, 4)),
    "shares must be a dict with the keys": lambda: mixture(a=1),
    "shares are all 0": lambda: mixture(a=0, b=0),
    r"shares\['b'\] must be finite": lambda: mixture(a=2, b=-1),
    r"pool must be one of \['a', 'b'\], got None": lambda: mixture().add(items()),
    "pool 'b' must come from item_buffer": lambda: mixture(mixture()),
    "index comes from a mixture": lambda: buffer().get(mixture().top(1).index),
    "with_pool": lambda: mixture().pop(1),
    "cannot be replaced": lambda: mixture().with_pool("a", sequences()),
}


@pytest.mark.parametrize("message", MISTAKES)
@pytest.mark.portable
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
