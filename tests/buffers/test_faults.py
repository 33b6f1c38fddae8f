"""The gate under `vmap`, the warning about copies, and explicit meshes."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay as jr

KEY = jax.random.key(0)
PRIORITIZED = pytest.mark.parametrize("sampler", [jr.Proportional(), jr.RankBased()], ids=type)


def steps(done):
    return jr.Step(1.0 * done, done, 1.0 * done, done, ~done, final_obs=1.0 * done)


EXAMPLE = steps(np.False_)
MAKE = {
    "items": lambda: jr.item_buffer(EXAMPLE, 16),
    "transitions": lambda: jr.transition_buffer(EXAMPLE, 16, num_envs=2, autoreset="same_step"),
    "windows": lambda: jr.sequence_buffer(EXAMPLE, 16, num_envs=2, length=2),
}


@pytest.mark.parametrize("kind", MAKE)
def test_added_counts_what_was_offered_and_is_not_batched(kind):
    def run(done):
        def step(buffer, done):
            buffer = buffer.add(steps(done), mask=done.any()).clear(where=done.all())
            return buffer, buffer.added

        return jax.lax.scan(step, MAKE[kind](), done)[1]

    done = jax.random.bernoulli(KEY, 0.5, (3, 10, 2))  # [seed, time, env]
    added = jax.jit(jax.vmap(run, out_axes=None))(done)
    assert added.dtype == np.int32 and added.tolist() == list(range(2, 22, 2))


@pytest.mark.parametrize("kind", MAKE)
@pytest.mark.portable
def test_a_gate_on_added_skips_the_learner_under_vmap(kind):
    learned = []

    def run(done):
        def step(buffer, inputs):
            t, done = inputs
            buffer = buffer.add(steps(done))
            due = (buffer.added >= 30) & (t % 10 == 0)
            jax.lax.cond(due, lambda: jax.debug.callback(learned.append, t), lambda: None)
            return buffer, None

        return jax.lax.scan(step, MAKE[kind](), (jnp.arange(40), done))[0].size

    jax.jit(jax.vmap(run))(jax.random.bernoulli(KEY, 0.5, (3, 40, 2)))
    jax.effects_barrier()
    assert sorted(map(int, learned)) == [20, 30]


def test_a_mixture_sums_what_its_pools_were_offered():
    memory = jr.mixture({name: jr.item_buffer(0, 4) for name in "ab"}, {"a": 1, "b": 1})
    assert memory.add(np.arange(6), pool="a").add(np.arange(3), pool="b", mask=False).added == 9


def warned_at(buffer, call):
    """The messages of 20 calls in a row, by the number of the call that gave them."""
    messages = {}
    for number in range(1, 21):
        with warnings.catch_warnings(record=True, action="always") as caught:
            buffer = call(buffer)
        if caught:
            messages[number] = caught[0]
    return messages


@pytest.mark.portable
def test_repeated_large_copies_are_warned_of_once():
    row = np.zeros(5, np.float32)
    for _ in range(2):  # Each buffer has its own count.
        messages = warned_at(jr.item_buffer(row, 2**20), lambda buffer: buffer.add(row))
        assert list(messages) == [8]
        assert "donate_argnums" in str(messages[8].message) and messages[8].filename == __file__


def test_small_copies_reads_and_donated_calls_are_not_warned_of():
    row, add = np.zeros(5, np.float32), jax.jit(jr.add, donate_argnums=0)
    assert not warned_at(jr.item_buffer(row, 1000), lambda buffer: buffer.add(row))
    assert not warned_at(jr.item_buffer(row, 2**20), lambda buffer: add(buffer, row))
    assert not warned_at(jr.item_buffer(row, 2**20), lambda b: (b, b.sample(KEY, 1))[0])


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("data",), axis_types=(AxisType.Explicit,))


def split(tree, mesh):
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec("data")))


def assert_same(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


@PRIORITIZED
@pytest.mark.parametrize("kind", ["items", "transitions"])
@pytest.mark.first_is_quick
def test_seeds_may_be_split_over_an_explicit_mesh(mesh, sampler, kind):
    def run(key):
        buffer = jr.item_buffer(EXAMPLE, 16, sampler=sampler)
        if kind == "transitions":
            options = {"num_envs": 2, "autoreset": "same_step", "n_step": 2, "sampler": sampler}
            buffer = jr.transition_buffer(EXAMPLE, 16, **options)

        def step(buffer, key):
            buffer = buffer.add(steps(jax.random.bernoulli(key, 0.5, (2,))))
            batch = buffer.sample(key, 4)
            return buffer.update_priorities(batch.index, 1 + batch.data.reward), batch.weight

        return jax.lax.scan(step, buffer, jax.random.split(key, 5))[1]

    sweep, keys = jax.jit(jax.vmap(run)), jax.random.split(KEY, 4)
    expected = sweep(keys)
    with jax.set_mesh(mesh):  # or JAX could not vmap any scan that starts from new arrays
        assert_same(sweep(split(keys, mesh)), expected)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("sampler", [jr.Uniform(), jr.Proportional(), jr.RankBased()], ids=type)
@pytest.mark.first_is_quick
def test_a_plain_buffer_takes_split_inputs(mesh, sampler, wrap):
    @wrap
    def run(items, priorities, mask, errors):
        buffer = jr.item_buffer(0.0, 16, sampler=sampler).add(items, priority=priorities, mask=mask)
        index = buffer.peek(4).index
        buffer = buffer.update_priorities(index, errors)
        return buffer.sample(KEY, 4).data, buffer.priorities(index)

    inputs = np.arange(8.0), np.arange(8.0) + 1, np.arange(8) != 2, np.arange(4.0) + 9
    assert_same(run(*split(inputs, mesh)), run(*inputs))


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.portable
def test_strides_of_an_index_work_on_an_explicit_mesh(mesh, wrap):
    buffer = jr.sharded(jr.item_buffer, 0.0, 16, mesh=mesh, sampler=jr.Proportional())
    buffer = buffer.add(np.arange(16.0))
    batch = buffer.sample(KEY, 8)

    @wrap
    def second_half(buffer, index):
        data = buffer.get(index[1::2]).data
        return data, buffer.update_priorities(index[1::2], data + 100).priorities(index[1::2])

    expected = np.asarray(batch.data)[1::2]
    assert_same(second_half(buffer, batch.index), (expected, expected + 100))


def test_a_buffer_has_no_fields_to_replace():
    buffer = jr.item_buffer(0, 4)
    assert "replace" not in dir(buffer)
    with pytest.raises(AttributeError, match="fields are private"):
        buffer.replace(capacity=8)
    with pytest.raises(AttributeError, match="cannot assign"):
        buffer.size = 3
