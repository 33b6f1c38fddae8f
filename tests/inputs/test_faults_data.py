"""What the caller passes is stored as it was when passed, or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr

WIDTH, ROUNDS = 16, 12


def aligned(*shape, dtype=np.float32):
    """An array on a 64-byte boundary, which JAX on a CPU borrows instead of copying."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@jax.jit
def learner(state, weights):
    """Holds `state` back for some milliseconds, so that the next call has to queue."""
    return state, jax.lax.fori_loop(0, 8, lambda _, x: jnp.tanh(x @ x), weights)


def reusing(array, state, call, values=range(1, ROUNDS + 1)):
    """The state after each `call`, as `array` is refilled with each of `values`."""
    weights, states = jnp.eye(256), []
    for value in values:
        array[...] = value
        state = call(learner(state, weights)[0], array)
        states.append(state)
    array[...] = 0
    return states


def step(obs):
    flags = np.zeros(obs.shape[:-1], bool)
    return jr.Step(obs, flags.astype(np.int32), flags.astype(np.float32), flags, flags)


def items(sampler=None):
    return jr.item_buffer(np.zeros(WIDTH), ROUNDS, sampler=sampler or jr.Uniform())


def transitions(capacity):
    return jr.transition_buffer(step(np.zeros(WIDTH)), capacity, num_envs=1, autoreset="same_step")


def windows():
    return jr.sequence_buffer(np.zeros(WIDTH), ROUNDS, num_envs=1, length=1)


def held(buffer, leaf=lambda data: data):
    batch = buffer.top(ROUNDS)
    return sorted(np.reshape(leaf(batch.data), (ROUNDS, -1))[:, 0].tolist())


IN_TURN = list(range(1, ROUNDS + 1))


@pytest.mark.parametrize(
    ("make", "add"),
    [
        (items, jr.add),
        (windows, jr.add),
        (lambda: jr.mixture({"a": items()}, {"a": 1}), lambda b, x: b.add(x, pool="a")),
    ],
    ids=["items", "windows", "mixture"],
)
@pytest.mark.portable
def test_an_array_may_be_reused_after_add(make, add):
    buffer = reusing(aligned(1, WIDTH), make(), add)[-1]
    assert held(buffer.pools["a"] if isinstance(buffer, jr.Mixture) else buffer) == IN_TURN


def test_an_observation_may_be_reused_after_add():
    add = lambda buffer, obs: buffer.add(step(obs))  # noqa: E731
    buffer = reusing(aligned(1, WIDTH), transitions(ROUNDS + 1), add, range(1, ROUNDS + 2))[-1]
    assert held(buffer, lambda t: t.obs) == IN_TURN


def test_a_final_observation_may_be_reused_after_end_episodes():
    first = step(np.zeros((1, WIDTH), np.float32))
    end = lambda buffer, obs: buffer.add(first).end_episodes(final_obs=obs)  # noqa: E731
    buffer = reusing(aligned(1, WIDTH), transitions(2 * ROUNDS), end)[-1]
    assert held(buffer, lambda t: t.next_obs) == IN_TURN


def test_priorities_may_be_reused_after_add_and_update():
    row = jnp.zeros((1, WIDTH))
    buffer = reusing(aligned(1), items(jr.Proportional()), lambda b, p: b.add(row, priority=p))[-1]
    index = buffer.peek(ROUNDS).index
    assert buffer.priorities(index).tolist() == IN_TURN
    updated = reusing(aligned(ROUNDS), buffer, lambda b, p: b.update_priorities(index, p))
    assert [b.priorities(index)[0] for b in updated] == IN_TURN


def test_a_mask_may_be_reused_after_add():
    row, masks = jnp.zeros((1, WIDTH)), [True, False] * (ROUNDS // 2)
    buffers = reusing(aligned(1, dtype=bool), items(), lambda b, m: b.add(row, mask=m), masks)
    assert [b.size for b in buffers] == np.cumsum(masks).tolist()


def test_steps_may_be_reused_after_update_data():
    buffer = windows().add(jnp.zeros((1, WIDTH)))
    index = buffer.top(1).index
    updated = reusing(aligned(1, 1, WIDTH), buffer, lambda b, x: b.update_data(index, x))
    assert [b.get(index).data[0, 0, 0] for b in updated] == IN_TURN


@pytest.mark.parametrize("frames", [2, None])
@pytest.mark.parametrize(
    "call", [lambda h, x: h.push(x, False), jr.FrameHistory.reset], ids=["push", "reset"]
)
def test_a_frame_may_be_reused_after_the_history_has_it(call, frames):
    history = jr.frame_history(jnp.zeros((1, WIDTH)), frames, autoreset="same_step")
    histories = reusing(aligned(1, WIDTH), history, call)
    assert [np.ravel(h.stack)[-1] for h in histories] == IN_TURN


def stored(dtype, value):
    return jr.item_buffer(np.zeros((), dtype), 1).add(value).peek(1).data[0]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([np.uint8(200)], np.int8),
        ([np.int8(-1)], np.uint8),
        ((np.uint16(40_000),), np.int16),
        ([np.int32(-1)], np.uint32),
        ([np.uint32(2**31)], np.int32),
        ([np.array([-1], np.int16)], np.uint16),
    ],
    ids=str,
)
def test_a_change_of_sign_is_refused(value, dtype):
    with pytest.raises((TypeError, ValueError), match=np.dtype(dtype).name):
        stored(dtype, value)


def test_values_that_both_signs_hold_are_stored():
    assert stored(np.int8, [np.uint8(127)]) == 127
    assert stored(np.uint32, [np.int32(2**31 - 1)]) == 2**31 - 1


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [(0.5, np.int32), (np.nan, np.int32), (-1, np.uint8), (7e4, np.float16)],
)
def test_a_fill_that_the_leaf_cannot_hold_is_refused(fill, dtype):
    with pytest.raises((TypeError, ValueError), match="fill"):
        jr.pad(np.zeros(3, dtype), np.ones(1, dtype), fill=fill)


def test_a_fill_that_every_leaf_holds_is_used():
    example = {"tokens": np.zeros(2, np.int32), "scores": np.zeros(2, np.float32), "done": False}
    padded, _ = jr.pad(example, {"tokens": [5], "scores": [0.5], "done": True}, fill=-1)
    assert (padded["tokens"].tolist(), padded["scores"].tolist()) == ([5, -1], [0.5, -1])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (7e4, np.float16),
        ([-7e4], np.float16),
        (70_000, np.float16),
        (np.float32(7e4), np.float16),
        (1e39, np.float32),
        (np.array([1e39]), jnp.bfloat16),
    ],
    ids=str,
)
@pytest.mark.portable
def test_a_finite_number_does_not_become_infinite(value, dtype):
    with pytest.raises(ValueError, match=np.dtype(dtype).name):
        stored(dtype, value)


def test_a_device_array_is_checked_for_overflow_too():
    with pytest.raises(ValueError, match="float16"):
        stored(np.float16, jnp.float32(7e4))


@pytest.mark.parametrize("value", [65_504.0, np.inf, -np.inf, np.nan])
def test_the_largest_float_and_those_that_are_not_finite_are_stored(value):
    np.testing.assert_equal(float(stored(np.float16, value)), value)


def test_a_priority_that_overflows_is_only_counted():
    buffer = jr.item_buffer(0, 1, sampler=jr.Proportional()).add(0, priority=1e39)
    assert buffer.rejected_priorities == 1
