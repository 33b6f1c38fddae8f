"""The layer as agents use it, and where it departs from flashbax on purpose."""

import copy
import functools
import inspect
import pickle
import re
import subprocess
import sys

import flashbax
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxreplay
import jaxreplay.flashbax as fbx
from tests.flashbax_layer.twins import EXAMPLE, assert_same_fields, make, numbered
from tests.support.checks import assert_close
from tests.support.draws import KEY, keys, row
from tests.support.hlo import CAPACITY, compiled, large_copies

slow = pytest.mark.slow
ITEMS = fbx.make_prioritised_item_buffer(8, 2, 8, add_batches=True, priority_exponent=1)
WINDOWS = fbx.make_trajectory_buffer(2, 4, 3, 2, 5, max_length_time_axis=9)


def bundles(size):
    """Each takes adds of `[2, 3]`, and can be sampled from the second."""
    return {
        "items": fbx.make_item_buffer(size, 7, 4, True, True),
        "pairs": fbx.make_flat_buffer(size, 7, 4, True, 2),
        "windows": fbx.make_trajectory_buffer(2, 4, 3, 2, 4, size),
        "prioritised items": fbx.make_prioritised_item_buffer(size, 7, 4, True, True),
        "prioritised pairs": fbx.make_prioritised_flat_buffer(size, 7, 4, True, 2),
        "prioritised windows": fbx.make_prioritised_trajectory_buffer(2, 4, 3, 2, 4, size),
    }


def every_bundle(quick):
    names = [x if x in quick else pytest.param(x, marks=slow) for x in bundles(16)]
    return pytest.mark.parametrize("name", names)


def learn(buffer, state, key):
    """The weights reach only the loss, which is what makes flashbax copy its tree."""
    sample = buffer.sample(state, key)
    error = sum(x.reshape(4, -1).sum(1) for x in jax.tree.leaves(sample.experience))
    if not hasattr(buffer, "set_priorities"):
        return state, error.sum()
    state = buffer.set_priorities(state, sample.indices, jnp.abs(error) + 1e-6)
    return state, (error / sample.probabilities).sum()


def train(buffer, state, key, learn_first=False, gated=True):
    def step(state, key):
        new = jax.tree.map(lambda x: x + jax.random.randint(key, (), 0, 9), numbered((2, 3)))
        state = state if learn_first else buffer.add(state, new)
        ready, learned = buffer.can_sample(state), lambda: learn(buffer, state, key)
        state, loss = lax.cond(ready, learned, lambda: (state, 0.0)) if gated else learned()
        return buffer.add(state, new) if learn_first else state, (ready, loss)

    return lax.scan(step, state, jax.random.split(key, 5))


def four_items(priorities):
    state = ITEMS.add(ITEMS.init(0), np.arange(4))
    return ITEMS.set_priorities(state, np.arange(4), np.float32(priorities))


def chances(state):
    return state.buffer.get(state.buffer.index_of(np.arange(8))).probability.tolist()


@pytest.mark.parametrize("order", [(False, True), (True, True), (True, False)], ids=str)
@pytest.mark.parametrize("name", bundles(16))
def test_can_sample_stays_unbatched(name, order):
    buffer = bundles(16)[name]

    def run(key):
        state, (ready, _) = train(buffer, buffer.init(EXAMPLE), key, *order)
        return ready, state.is_full

    assert jax.eval_shape(jax.vmap(run, out_axes=None), keys(3))[0].shape == (5,)


def test_the_gates_of_a_queue_stay_unbatched():
    queue = fbx.make_trajectory_queue(8, 2, 3, 2)

    def run(new):
        state = queue.add(queue.sample(queue.add(queue.init(0.0), new))[0], new)
        return queue.can_add(state), queue.can_sample(state)

    assert all(jax.jit(jax.vmap(run, out_axes=None))(jnp.ones((4, 2, 3))))


@pytest.mark.parametrize(
    "name", [pytest.param("prioritised windows", marks=pytest.mark.portable), "items", "pairs"]
)
@pytest.mark.slow
def test_a_replicated_state_under_pmap_and_vmap(name):
    buffer, all_keys = bundles(16)[name], jax.random.split(jax.random.PRNGKey(0), (2, 3))
    run = jax.jit(lambda state, key: train(buffer, state, key))
    empty = buffer.init(EXAMPLE)
    replicated = jax.tree.map(lambda x: jnp.broadcast_to(x, (2, 3, *x.shape)), empty)
    states, (ready, losses) = jax.pmap(jax.vmap(run))(replicated, all_keys)
    alone, (_, loss) = run(empty, all_keys[1, 2])
    assert ready[1, 2].tolist() == [False, True, True, True, True]
    assert_close(losses[1, 2], loss)
    assert buffer.can_sample(states).tolist() == [[True] * 3] * 2
    assert_close(row(jax.device_get(states.experience), (1, 2)), alone.experience)
    assert states.current_index.tolist() == [[int(alone.current_index)] * 3] * 2
    assert fbx.utils.get_timestep_count(states).tolist() == [[16] * 3] * 2


@pytest.mark.parametrize("learn_first", [False, pytest.param(True, marks=slow)])
@every_bundle(quick=["prioritised items", "pairs"])
@pytest.mark.first_is_quick
def test_nothing_large_is_copied(name, learn_first):
    buffer = bundles(CAPACITY)[name]
    state = jax.eval_shape(buffer.init, EXAMPLE)
    # An add cannot wait for a sample in an earlier `cond`: see "Add first" in the pitfalls.
    run = functools.partial(train, buffer, learn_first=learn_first, gated=not learn_first)
    program = compiled(run, state, KEY, donate_argnums=0)
    assert not large_copies(program, CAPACITY // 64)


def test_looking_at_the_shapes_of_experience_reads_nothing():
    buffer = bundles(CAPACITY)["items"]

    def add(state):
        return buffer.add(state, {name: numbered((2, 3))[name] for name in state.experience})

    program = compiled(add, jax.eval_shape(buffer.init, EXAMPLE), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < CAPACITY // 8


@pytest.mark.portable
def test_jitted_functions_with_keywords_and_donation(strict):
    buffer = WINDOWS.replace(
        init=jax.jit(WINDOWS.init),
        add=jax.jit(WINDOWS.add, donate_argnums=0),
        sample=jax.jit(WINDOWS.sample),
        can_sample=jax.jit(WINDOWS.can_sample),
    )
    state = buffer.add(buffer.init(experience=EXAMPLE), batch=numbered((2, 3)))
    index, experience = state.current_index, state.experience
    state = buffer.add(state, numbered((2, 3)))
    assert (index, state.current_index, experience["id"][1, 2]) == (3, 6, 6)
    assert buffer.can_sample(state=state)
    assert buffer.sample(state=state, rng_key=KEY)["experience"]["obs"].shape == (4, 3, 2)


def test_the_fields_follow_native_calls(tmp_path):
    state = four_items([1, 1, 1, 1])
    state = state.replace(buffer=state.buffer.add(np.arange(4, 6), priority=3.0))
    assert (state.current_index, state.experience.tolist()) == (6, [[0, 1, 2, 3, 4, 5, 0, 0]])
    assert ITEMS.sample(state, KEY).probabilities.max() == pytest.approx(0.3)
    jaxreplay.save(tmp_path, state.buffer)
    fresh = ITEMS.init(0)
    assert_same_fields(state, fresh.replace(buffer=jaxreplay.load(tmp_path, fresh.buffer)))
    assert not ITEMS.can_sample(state.replace(buffer=state.buffer.clear()))


def test_states_and_bundles_are_copied_and_serialized():
    state, buffer = four_items([1, 2, 3, 4]), pickle.loads(pickle.dumps(ITEMS))
    stored = flax.serialization.to_bytes(state)
    for again in (
        copy.deepcopy(state),
        pickle.loads(pickle.dumps(state)),
        flax.serialization.from_bytes(ITEMS.init(0), stored),
    ):
        assert_close(buffer.sample(again, KEY), ITEMS.sample(state, KEY))


def test_a_nan_is_ignored_and_the_default_priority_is_not_rounded():
    state = ITEMS.add(four_items([2.5, np.nan, 0.5, -1]), np.arange(4))
    assert chances(state) == pytest.approx(np.array([2.5, 1, 0.5, 1, *[2.5] * 4]) / 15)
    assert state.buffer.rejected_priorities == 1


def test_sums_do_not_drift_after_a_spike():
    state = ITEMS.set_priorities(four_items([1e12, 1, 1, 1]), np.arange(4), np.ones(4))
    assert chances(state)[:4] == [0.25] * 4


def test_zero_priorities():
    assert ITEMS.sample(four_items([0, 0, 1e-6, 0]), KEY).experience.tolist() == [2] * 8
    assert chances(four_items([0, 0, 0, 0]))[:4] == pytest.approx([0.25] * 4)


def test_of_two_priorities_the_larger_wins_and_empty_slots_stay_empty():
    state = ITEMS.set_priorities(four_items([1] * 4), [0, 0, 6, 99], [5.0, 2.0, 9.0, 9.0])
    assert chances(state) == [0.625, 0.125, 0.125, 0.125, 0, 0, 0, 0]


def test_sampling_too_early_gives_zeros():
    sample = ITEMS.sample(ITEMS.init(0), KEY)
    assert not sample.experience.any() and not sample.probabilities.any()
    assert sample.indices.tolist() == [-1] * 8


def test_a_queue_that_is_overfilled_or_overdrawn_stays_in_order():
    queue = fbx.make_trajectory_queue(4, 1, 3, 3)
    state = queue.add(queue.add(queue.init(0), [[1, 2, 3]]), [[4, 5, 6]])
    for wanted in [3, 4, 5], [6, 0, 0]:
        state, sample = queue.sample(state)
        assert sample.experience.tolist() == [wanted]
    assert state.read_index == state.write_index


@pytest.mark.parametrize(
    ("kind", "args", "fits", "too_long"),
    [
        ("trajectory_buffer", (2, 1, 2, 3, 2, None, 5), (2, 5), (2, 6)),
        ("prioritised_flat_buffer", (10, 2, 1, True, 2), (2, 5), (2, 6)),
        ("item_buffer", (6, 1, 1, True, True), (2, 3), (2, 4)),
        ("trajectory_queue", (5, 2, 1, 1), (2, 5), (2, 6)),
    ],
)
def test_an_add_longer_than_the_time_axis_is_refused_as_in_flashbax(kind, args, fits, too_long):
    ours, theirs = (make(library, kind, *args) for library in (fbx, flashbax))
    state, twin = (jax.eval_shape(x.init, EXAMPLE) for x in (ours, theirs))
    with pytest.raises(AssertionError):
        jax.eval_shape(theirs.add, twin, numbered(too_long))
    for x in [state, twin] if kind in ("trajectory_buffer", "item_buffer") else [state]:
        jax.eval_shape(ours.add, x, numbered(fits))
        with pytest.raises(ValueError, match="Add it in parts"):
            jax.eval_shape(ours.add, x, numbered(too_long))


def test_a_mixer_fills_blocks_of_any_size_without_bias():
    states = [four_items([1, 1, 1, 1]), four_items([1, 0, 0, 3])]
    mixer = fbx.make_mixer([ITEMS, ITEMS], 20, [1, 9])
    items = jax.jit(jax.vmap(mixer.sample, (None, 0)))(states, keys(400)).experience
    assert items.shape == (400, 20)
    assert items[:, :2].mean() == pytest.approx(1.5, abs=0.15)
    assert items[:, 2:].mean() == pytest.approx(2.25, abs=0.05)


def test_types_for_annotations():
    from jaxreplay.flashbax.buffers.flat_buffer import ExperiencePair, TrajectoryBuffer
    from jaxreplay.flashbax.buffers.trajectory_buffer import BufferState, TrajectoryBufferState

    assert TrajectoryBuffer[dict, BufferState, ExperiencePair[dict]] and TrajectoryBufferState[dict]
    assert isinstance(ITEMS, TrajectoryBuffer) and isinstance(ITEMS.init(0), TrajectoryBufferState)


@pytest.mark.parametrize("name", re.findall(r"make_(\w+_(?:buffer|queue))", " ".join(fbx.__all__)))
def test_every_class_in_a_module_of_flashbax_is_in_ours(name):
    theirs = inspect.getmembers(getattr(flashbax, name), inspect.isclass)
    wanted = {x for x, value in theirs if value.__module__.startswith("flashbax.buffers.")}
    assert set() < wanted - {"SumTreeState"} < set(getattr(fbx, name).__all__)


def test_flashbax_is_not_imported():
    code = "import sys, jaxreplay.flashbax; assert 'flashbax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("code", "error", "words"),
    [
        ("state.sum_tree_state", AttributeError, r"state\.buffer\.priorities"),
        ("state.replace(current_index=0)", TypeError, r"current_index cannot.*clear\(\)"),
        ("type(state)(experience=0, is_full=0, current_index=0)", TypeError, "from_state"),
        ("from jaxreplay.flashbax.buffers.sum_tree import get", ImportError, "set_priorities"),
        ("fbx.trajectory_buffer.sample", ImportError, "make_ constructor"),
        ("fbx.trajectory_buffer.misspelt", AttributeError, "misspelt"),
        ("ITEMS.add(state, 1)", ValueError, r"axes \[\], but this buffer adds \[batch\]"),
        ("WINDOWS.add(WINDOWS.init(0), np.ones((3, 2), int))", ValueError, r"adds \[2, time\]"),
        ("ITEMS.set_priorities(state, [0, 1], np.ones((2, 1)))", ValueError, "priorities"),
        ("WINDOWS.sample(state, KEY)", ValueError, "length 3 and period 2.*from_state"),
        ("fbx.make_item_buffer(8, 1, 1).sample(state, KEY)", ValueError, "from_state"),
        ("ITEMS.sample(state.buffer, KEY)", TypeError, r"replace\(buffer="),
        ("fbx.make_trajectory_buffer(1, 1, 1, 1, 1)", ValueError, "exactly one of max_size"),
        ("fbx.make_prioritised_trajectory_buffer(1, 1, 5, 3, 1, 5)", ValueError, "of period"),
        ("fbx.make_prioritised_item_buffer(8, 1, 1, priority_exponent=2)", ValueError, "exponent"),
        ("fbx.make_trajectory_queue(4, 1, 5, 1)", ValueError, "add_sequence_length"),
        ("fbx.make_mixer([ITEMS, WINDOWS], 4, [1, 1])", TypeError, "all prioritised"),
        ("fbx.make_mixer([ITEMS], 4, [1, 1])", ValueError, "one for each buffer"),
        ("fbx.make_mixer([ITEMS], 4, [1]).sample(state, KEY)", ValueError, "a list of 1"),
        (
            "fbx.make_mixer([ITEMS] * 2, 4, [1, 1]).sample([state, ITEMS.init([0])], KEY)",
            ValueError,
            "cannot be joined",
        ),
    ],
)
def test_errors_name_the_alternative(code, error, words):
    with pytest.raises(error, match=words):
        exec(code, globals() | {"state": ITEMS.init(0)})


def test_a_mixer_gives_each_sample_a_key_of_its_own():
    buffer = fbx.make_item_buffer(1000, 1, 8, add_batches=True)
    state = buffer.add(buffer.init(0), np.arange(1000))
    sample = fbx.make_mixer([buffer, buffer], 32, [1, 1]).sample([state, state], KEY)
    assert len({tuple(part) for part in sample.experience.reshape(4, 8).tolist()}) == 4
