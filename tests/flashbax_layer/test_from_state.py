"""flashbax's states become ours, and a Vault takes ours."""

import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay.flashbax as fbx
from jaxreplay._src import state as engine
from tests.flashbax_layer.twins import (
    BATCH,
    FIELDS,
    assert_same_draws,
    assert_same_fields,
    drawn,
    initial,
    jitted,
    make,
    numbered,
)
from tests.support.checks import assert_close

slow = pytest.mark.slow
WINDOWS = 2, BATCH, 4, 3, 7, None, 11


def filled(bundle, shape, adds):
    state = initial(bundle)
    for i in range(adds):
        state = bundle.add(state, numbered(shape, 1 + 100 * i))
    return state


@pytest.mark.parametrize("adds", [pytest.param(2, marks=slow), 7])
@pytest.mark.parametrize(
    ("kind", "args", "shape"),
    [
        ("prioritised_trajectory_buffer", WINDOWS, (2, 5)),
        pytest.param("item_buffer", (13, 7, BATCH, True, True), (2, 3), marks=slow),
        pytest.param("prioritised_item_buffer", (13, 7, BATCH, True, True), (2, 3), marks=slow),
        pytest.param("flat_buffer", (17, 9, BATCH, False, 3), (3,), marks=slow),
        pytest.param("prioritised_flat_buffer", (17, 9, BATCH, False, 3), (3,), marks=slow),
    ],
)
@pytest.mark.slow
def test_a_converted_state_carries_on_as_the_original(kind, args, shape, adds, monkeypatch):
    monkeypatch.setattr(engine, "CHUNK_BYTES", 100)
    bundles = theirs, ours = jitted(kind, *args)
    state = filled(theirs, shape, adds)
    if "prioritised" in kind:
        indices = np.resize([index for _, index, _ in drawn(theirs, state).values()], 4)
        # The largest is gone again, and lives on only as the default.
        for masses in [3.00001] * 4, [0.5, 1.5, 2, 0.5]:
            state = theirs.set_priorities(state, indices, np.float32(masses) ** (1 / 0.6))
    states = [state, fbx.from_state(state, ours)]
    for _ in range(2):
        assert_same_fields(*states)
        assert theirs.can_sample(states[0]) == ours.can_sample(states[1])
        assert_same_draws(*map(drawn, bundles, states))
        states = [b.add(s, numbered(shape, 1000)) for b, s in zip(bundles, states, strict=True)]


def test_a_ring_that_is_no_multiple_of_the_period_gains_no_false_window():
    theirs, ours = jitted("trajectory_buffer", *WINDOWS)
    state = filled(theirs, (2, 5), 4)
    converted = fbx.from_state(state, ours)
    assert_same_fields(state, converted)
    lanes = np.roll(state.experience["id"], -int(state.current_index), 1).tolist()
    real = {tuple(lane[at : at + 4]) for lane in lanes for at in range(8)}
    assert set() < drawn(ours, converted).keys() <= real


def test_a_queue_keeps_its_unread_steps():
    theirs, ours = jitted("trajectory_queue", 7, 2, 3, 2)
    state, _ = theirs.sample(filled(theirs, (2, 3), 2))
    state = theirs.add(theirs.sample(state)[0], numbered((2, 3), 500))
    converted = fbx.from_state(state, ours)
    for _ in range(2):
        assert_same_fields(state, converted, FIELDS[1:])
        (state, wanted), (converted, sample) = theirs.sample(state), ours.sample(converted)
        assert_close(sample.experience, wanted.experience)
    assert not ours.can_sample(converted)


def test_a_stack_and_a_dict():
    theirs, ours = jitted("trajectory_buffer", *WINDOWS)
    members = filled(theirs, (2, 5), 0), filled(theirs, (2, 5), 4)
    stack = jax.tree.map(lambda *xs: jnp.stack(xs), *members)
    converted = fbx.from_state(jax.device_get(dict(stack)), ours)
    assert_same_fields(stack, converted)
    assert ours.can_sample(converted).tolist() == [False, True]


@slow
def test_through_a_vault(tmp_path):
    from flashbax.vault import Vault

    _, writer = jitted("trajectory_buffer", *WINDOWS)
    state, added = initial(writer), [numbered((2, 5), 1 + 100 * i) for i in range(4)]
    vault = Vault("steps", state.experience, rel_dir=str(tmp_path))
    for new in added:
        state = writer.add(state, new)
        vault.write(state)
    read = vault.read()
    assert_close(read.experience, jax.tree.map(lambda *xs: np.concatenate(xs, 1), *added))
    # The sizes that the reader was made with do not count.
    for reader in ("flat_buffer", 1000, 1, BATCH), ("item_buffer", 1000, 1, BATCH):
        theirs, ours = jitted(*reader)
        converted = fbx.from_state(read, ours)
        assert ours.can_sample(converted)
        assert_same_draws(drawn(theirs, read), drawn(ours, converted))


def test_refusals():
    theirs, ours = jitted("prioritised_trajectory_buffer", *WINDOWS)
    state = initial(theirs)
    for error, words, call in [
        (TypeError, "from_state", lambda: fbx.make_item_buffer(8, 1, 1).can_sample(state)),
        (TypeError, "after the state", lambda: fbx.from_state(ours, state)),
        (TypeError, "jaxreplay.flashbax", lambda: fbx.from_state(state, theirs)),
        (TypeError, "outside jit", lambda: jax.jit(lambda s: fbx.from_state(s, ours))(state)),
        (ValueError, "is_full=True", lambda: fbx.from_state(state.replace(current_index=9), ours)),
    ]:
        with pytest.raises(error, match=words):
            call()
    for error, words, kind, args in [
        (TypeError, "read_index", "trajectory_queue", (7, 2, 3, 2)),
        (ValueError, "too few", "trajectory_buffer", (2, 1, 10, 1, 1, 100)),
        (ValueError, "the period", "prioritised_trajectory_buffer", (2, 1, 4, 1, 1, 100)),
    ]:
        with pytest.raises(error, match=words):
            fbx.from_state(state, make(fbx, kind, *args))


def test_a_poisoned_tree_is_mended():
    theirs, ours = (make(x, "prioritised_item_buffer", 8, 1, 4, True) for x in (flashbax, fbx))
    state = jax.jit(theirs.add)(initial(theirs), numbered((4,)))
    state = jax.jit(theirs.set_priorities)(state, jnp.array([1]), jnp.array([jnp.nan]))
    sample = ours.sample(fbx.from_state(state, ours), jax.random.key(0))
    assert sample.probabilities.tolist() == [0.25] * 4


def test_the_largest_priority_ever_set_stays_the_default():
    theirs, ours = jitted("prioritised_item_buffer", 4, 1, 2, priority_exponent=1.0)
    state = theirs.add(theirs.add(theirs.init(jnp.int32(0)), jnp.int32(1)), jnp.int32(2))
    for priority in 9.0, 2.0:
        state = theirs.set_priorities(state, jnp.array([0]), jnp.array([priority]))
    buffer = ours.add(fbx.from_state(state, ours), 3).buffer
    assert buffer.priorities(buffer.peek(3).index).tolist() == [2, 1, 9]
