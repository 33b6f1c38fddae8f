"""States that are made from arrays, or whose fields are replaced, behave as flashbax's do."""

import pickle
from pathlib import Path

import chex
import flashbax
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flashbax.buffers.trajectory_buffer import TrajectoryBufferState as TheirState

import jaxreplay.flashbax as fbx
from jaxreplay.flashbax.buffers.trajectory_buffer import TrajectoryBufferState
from tests.support.checks import assert_frequencies
from tests.support.draws import KEY
from tests.support.hlo import compiled

pytestmark = [pytest.mark.filterwarnings("ignore:::flashbax"), pytest.mark.portable]
DATA = {"x": jnp.arange(1, 15).reshape(2, 7)}
BUNDLES = {
    "windows": lambda x: x.make_trajectory_buffer(2, 600, 3, 2, 3, max_length_time_axis=7),
    "pairs": lambda x: x.make_flat_buffer(700, 2, 600, True, 2),
}


def jitted(bundle):
    """For flashbax's bundles, whose eager calls would compile each of their operations."""
    options = "batch_size", "sequence_length", "period"
    sample = jax.jit(lambda *args, **own: bundle.sample(*args, **own), static_argnames=options)
    return bundle.replace(add=jax.jit(bundle.add), sample=sample)


def fields(state):
    return jax.tree.map(
        lambda x: x.tolist(), (state.experience, state.current_index, state.is_full)
    )


def drawn(buffer, state, **options):
    """The examples that came, each of which must be equally likely."""
    rows = np.column_stack(jax.tree.leaves(buffer.sample(state, KEY, **options).experience))
    distinct, which = np.unique(rows, axis=0, return_inverse=True)
    assert_frequencies(which, np.full(len(distinct), 1 / len(distinct)))
    return distinct.tolist()


@pytest.mark.parametrize("state_type", [TrajectoryBufferState, TheirState], ids=["ours", "theirs"])
@pytest.mark.parametrize("name", BUNDLES)
def test_plain_arrays_are_sampled_and_added_to(name, state_type):
    ours, theirs = BUNDLES[name](fbx), jitted(BUNDLES[name](flashbax))
    given = {"experience": DATA, "current_index": jnp.array(1), "is_full": jnp.array(False)}
    state, twin, add = state_type(**given), TheirState(**given), jax.jit(ours.add)
    assert isinstance(state, state_type) and not ours.can_sample(state)
    for first in range(100, 140, 10):
        steps = {"x": first + jnp.arange(6).reshape(2, 3)}
        state, twin = add(state, steps), theirs.add(twin, steps)
        assert isinstance(state, state_type) and fields(state) == fields(twin)
        assert ours.can_sample(state) and drawn(ours, state) == drawn(theirs, twin)
        assert fbx.utils.get_timestep_count(state) == flashbax.utils.get_timestep_count(twin)


def test_items_from_numpy_arrays():
    buffer = fbx.make_item_buffer(600, 1, 600, add_batches=True)
    state = TrajectoryBufferState(experience=np.int32([[5, 6, 0]]), current_index=2, is_full=False)
    assert drawn(buffer, state) == [[5], [6]]
    assert fields(buffer.add(state, np.array([7, 8]))) == ([[8, 6, 7]], 1, True)


def test_sampling_plain_arrays_and_reading_rows_of_a_state_copy_nothing_large():
    buffer = fbx.make_trajectory_buffer(2, 32, 4, 1, 4, max_length_time_axis=2**20)
    state = jax.eval_shape(buffer.init, {"x": jnp.zeros(24), "done": False})
    plain = jax.eval_shape(
        lambda x: TrajectoryBufferState(experience=x.experience, current_index=0, is_full=True),
        state,
    )
    programs = [compiled(buffer.sample, plain, KEY)]
    programs += [compiled(lambda x, at: x.experience["x"][0, at], state, jnp.arange(32))]
    programs += [compiled(lambda x, key: buffer.sample(x, key, sequence_length=2), state, KEY)]
    assert max(x.memory_analysis().temp_size_in_bytes for x in programs) < 2**17


@pytest.mark.parametrize("period", [1, 2])
@pytest.mark.first_is_quick
def test_replace_keeps_the_structure_under_jit_and_vmap(period):
    ours, theirs = (
        x.make_trajectory_buffer(2, 600, 2, period, 2, None, 7) for x in (fbx, flashbax)
    )
    theirs = jitted(theirs)
    state, twin = (x.add(x.init({"x": 0}), {"x": DATA["x"][:, :5]}) for x in (ours, theirs))
    for changes in (
        lambda x: {"experience": {"x": 2 * x.experience["x"]}},
        lambda x: {"current_index": 0, "is_full": False},
        lambda x: {"experience": DATA, "current_index": 3, "is_full": True},
    ):
        change = lambda x, changes=changes: x.replace(**changes(x))  # noqa: E731
        stack = jax.tree.map(lambda x: jnp.stack([x, x]), state)
        new, twin = jax.jit(change)(state), jax.jit(change)(twin)
        chex.assert_trees_all_equal_structs(new, state)
        assert (
            fields(new)
            == fields(twin)
            == fields(jax.tree.map(lambda x: x[1], jax.vmap(change)(stack)))
        )
        steps = {"x": -DATA["x"][:, :3]}
        state, twin = ours.add(new, steps), theirs.add(twin, steps)
        assert fields(state) == fields(twin)
        assert period > 1 or drawn(ours, state) == drawn(theirs, twin)
    other = {"experience": {"y": DATA["x"][:1] / 2}}
    assert drawn(ours, state.replace(**other)) == drawn(theirs, twin.replace(**other))


def test_priorities_allow_new_data_and_otherwise_show_from_state():
    buffer = fbx.make_prioritised_item_buffer(4, 1, 2)
    state = buffer.add(buffer.init(0), 1).replace(experience=jnp.full((1, 4), 7))
    assert buffer.sample(state, KEY).experience.tolist() == [7, 7]
    plain = TrajectoryBufferState(experience=state.experience, current_index=1, is_full=False)
    for mistake in lambda: state.replace(current_index=0), lambda: buffer.sample(plain, KEY):
        with pytest.raises(TypeError, match="from_state"):
            mistake()


def test_an_edit_in_place_is_an_error_that_shows_replace():
    buffer = fbx.make_item_buffer(4, 1, 2)
    state = buffer.add(buffer.init({"x": 0}), {"x": 1})

    def edit_and_sample(state, sample=buffer.sample):
        state.experience["x"] = jnp.full((1, 4), 7)
        return sample(state, KEY)

    for run in jax.jit(edit_and_sample), lambda x: edit_and_sample(x, jax.jit(buffer.sample)):
        with pytest.raises(Exception, match=r"replace\(experience=edited\)"):
            run(state)
    state = state.replace(experience=state.experience)
    assert buffer.sample(state, KEY).experience["x"].tolist() == [7, 7]

    jax.jit(lambda x: x, donate_argnums=0)(state.experience)
    with jax.checking_leaks():
        assert jax.jit(lambda: state.experience["x"].sum())() == state.experience["x"].sum() == 28


def test_a_plain_state_is_stored_as_its_three_fields():
    state = TrajectoryBufferState(is_full=False, current_index=2, experience=DATA)
    assert type(state) is type(BUNDLES["windows"](fbx).init({"x": 0})) is TrajectoryBufferState
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    assert paths == [".experience['x']", ".current_index", ".is_full"]
    released = (Path(__file__).parent / "plain_state_0_3_0.pickle").read_bytes()
    for again in (
        pickle.loads(released),
        pickle.loads(pickle.dumps(state)),
        flax.serialization.from_bytes(
            state.replace(current_index=0), flax.serialization.to_bytes(state)
        ),
    ):
        chex.assert_trees_all_equal(again, state)


def test_smaller_habits_of_flashbax():
    ours, theirs = (
        x.make_trajectory_buffer(2, 9, 2, 1, 100 / 32, None, 7) for x in (fbx, flashbax)
    )
    theirs = jitted(theirs)
    state, twin = ours.init({"x": 0}), theirs.init({"x": 0})
    for t in range(5):
        state, twin = (
            b.add(x, {"x": DATA["x"][:, t, None]}) for b, x in ((ours, state), (theirs, twin))
        )
        assert ours.can_sample(state) == theirs.can_sample(twin) == (t >= 3)
    for options in {"batch_size": 700}, {"batch_size": 700, "sequence_length": 3, "period": 2}:
        assert drawn(ours, state, **options) == drawn(theirs, twin, **options)
    sample = ours.sample(state, KEY)
    assert "experience" in sample and "experience" in state and "indices" not in sample
    assert type(jax.device_get(state).experience["x"]) is np.ndarray
    add = fbx.utils.add_dim_to_args(ours.add, axis=1, starting_arg_index=1, ending_arg_index=2)
    assert add(state, {"x": jnp.array([8, 9])}).experience["x"][:, 5].tolist() == [8, 9]

    class Counted(TrajectoryBufferState):
        episodes: int

    counted = ours.add(Counted(state.buffer, 7, episodes=3), {"x": DATA["x"][:, :1]})
    assert (counted.episodes, counted.replace(current_index=0).current_index) == (3, 0)
    plain = Counted(experience=DATA, current_index=0, is_full=True, episodes=4)
    assert ours.add(plain, {"x": DATA["x"][:, :1]}).episodes == 4
