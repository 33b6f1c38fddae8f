"""Each of flashbax's constructors beside the native one that the manual maps it to."""

import flashbax as fbx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.draws import KEY, keys

pytestmark = pytest.mark.filterwarnings("ignore:::flashbax")
ROLLOUTS = np.arange(36, dtype=np.int32).reshape(3, 6, 2)  # [rollout, time, env]
ZERO, BATCH, ROWS = jnp.int32(0), 16, 1024
both_samplers = pytest.mark.parametrize("prioritized", [False, True])


def compare(fns, state, buffer, prioritized, theirs=lambda x: x, ours=lambda x: x):
    """The same examples can be drawn, with the same probabilities after the same updates."""

    @jax.jit
    def their_rows(state):
        samples = jax.vmap(fns.sample, (None, 0))(state, keys(ROWS // BATCH))
        return jax.tree.map(lambda x: x.reshape(ROWS, *x.shape[2:]), samples)

    def by_example(data, probabilities):
        return dict(zip(map(tuple, data.reshape(ROWS, -1).tolist()), probabilities, strict=True))

    sample, batch = jax.device_get((their_rows(state), buffer.sample(KEY, ROWS)))
    wanted = np.full(ROWS, 1 / int(buffer.size))
    if prioritized:
        errors = [
            x.reshape(ROWS, -1)[:, 0] - 20.5 for x in (theirs(sample.experience), ours(batch.data))
        ]
        state = jax.jit(fns.set_priorities)(state, sample.indices, abs(errors[0]) + 1e-6)
        buffer = buffer.update_priorities(batch.index, errors[1])
        sample, batch = jax.device_get((their_rows(state), buffer.sample(KEY, ROWS)))
        wanted = sample.probabilities.tolist()
    expected = by_example(theirs(sample.experience), wanted)
    assert by_example(ours(batch.data), batch.probability.tolist()) == pytest.approx(
        expected, rel=1e-4
    )


def sampler(prioritized):
    return jr.Proportional(alpha=0.6) if prioritized else jr.Uniform()


@both_samplers
def test_items(prioritized):
    make = fbx.make_prioritised_item_buffer if prioritized else fbx.make_item_buffer
    fns = make(max_length=20, min_length=1, sample_batch_size=BATCH, add_batches=True)
    state, buffer = fns.init(ZERO), jr.item_buffer(ZERO, 20, sampler=sampler(prioritized))
    for rollout in ROLLOUTS:
        state, buffer = jax.jit(fns.add)(state, rollout.ravel()), buffer.add(rollout)
    compare(fns, state, buffer, prioritized)


@both_samplers
def test_flat(prioritized):
    make = fbx.make_prioritised_flat_buffer if prioritized else fbx.make_flat_buffer
    fns = make(20, 4, BATCH, add_sequences=True, add_batch_size=2)
    options = {"num_envs": 2, "autoreset": "same_step", "sampler": sampler(prioritized)}
    state, buffer = fns.init(ZERO), jr.transition_buffer(jr.Step(0, 0, 0, 0, 0), 20, **options)
    for rollout in ROLLOUTS:
        state = jax.jit(fns.add)(state, rollout.T)
        buffer = buffer.add(jr.Step(rollout, *[0 * rollout] * 4))
    pairs = lambda x: np.stack([x.first, x.second], 1), lambda t: np.stack([t.obs, t.next_obs], 1)
    compare(fns, state, buffer, prioritized, *pairs)


@both_samplers
def test_trajectories(prioritized):
    make = fbx.make_prioritised_trajectory_buffer if prioritized else fbx.make_trajectory_buffer
    fns = make(2, BATCH, sample_sequence_length=4, period=2, min_length_time_axis=4, max_size=24)
    buffer = jr.sequence_buffer(0, 24, num_envs=2, length=4, period=2, sampler=sampler(prioritized))
    state = fns.init(ZERO)
    for rollout in ROLLOUTS:
        state, buffer = jax.jit(fns.add)(state, rollout.T), buffer.add(rollout)
    compare(fns, state, buffer, prioritized)


def test_queue():
    fns = fbx.make_trajectory_queue(8, 2, add_sequence_length=6, sample_sequence_length=4)
    state, buffer = fns.init(ZERO), jr.item_buffer(ROLLOUTS[0, 0], 8)
    for rollout in ROLLOUTS[:2]:
        assert fns.can_add(state) and buffer.size + 6 <= buffer.capacity
        state, sample = jax.jit(fns.sample)(jax.jit(fns.add)(state, rollout.T))
        buffer, batch = buffer.add(rollout).pop(4)
        assert batch.data.T.tolist() == sample.experience.tolist()


def test_mixer():
    fns = fbx.make_item_buffer(8, 1, 8)
    mixer = fbx.make_mixer([fns, fns], sample_batch_size=8, proportions=[3, 1])
    sample = mixer.sample([fns.add(fns.init(ZERO), ZERO + i) for i in range(2)], KEY)
    pools = {name: jr.item_buffer(0, 4).add(i) for i, name in enumerate("ab")}
    batch = jr.mixture(pools, {"a": 3, "b": 1}).sample(KEY, 8)
    assert sorted(batch.data.tolist()) == sorted(sample.experience.tolist()) == [0] * 6 + [1] * 2
