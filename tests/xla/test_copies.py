"""The compiled program copies nothing that grows with capacity, in any order of operations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxreplay as jr
from tests.support.hlo import CAPACITY, assert_no_copy, compiled, large_copies
from tests.support.kinds import ALL, ENVS, KINDS, MAIN_SAMPLERS, SAMPLERS, every, spread, these
from tests.support.operations import study


def learn(kind, buffer, key, batch_size=32, between=lambda buffer: buffer):
    """As in an agent, the errors come from the data alone, and the weights only reach the loss."""
    batch = buffer.sample(key, batch_size, beta=0.4)
    leaves = [x.reshape(batch_size, -1).astype(jnp.float32) for x in jax.tree.leaves(batch.data)]
    features = jnp.concatenate(leaves, 1)

    def loss(params):
        errors = jnp.tanh(features @ params).sum(1)
        return (batch.weight * errors**2).mean(), errors

    grads, errors = jax.grad(loss, has_aux=True)(jax.random.normal(key, (features.shape[1], 8)))
    return between(buffer).update_priorities(batch.index, errors), grads.sum()


def add_sample_update(kind, buffer, steps, key):
    return learn(kind, kind.add(buffer, steps), key)


def sample_add_update(kind, buffer, steps, key):
    return learn(kind, buffer, key, between=lambda buffer: kind.add(buffer, steps))


def sample_update_add(kind, buffer, steps, key):
    buffer, out = learn(kind, buffer, key)
    return kind.add(buffer, steps), out


def several_updates(kind, buffer, steps, key):
    buffer, first = learn(kind, kind.add(buffer, steps), key)
    buffer, rest = lax.scan(functools.partial(learn, kind), buffer, jax.random.split(key, 3))
    return buffer, first + rest.sum()


def inside_cond(kind, buffer, steps, key):
    buffer = kind.add(buffer, steps)
    skip = lambda buffer, _: (buffer, jnp.float32(0))  # noqa: E731
    return lax.cond(buffer.size > 100, functools.partial(learn, kind), skip, buffer, key)


def with_clear(kind, buffer, steps, key):
    buffer, out = add_sample_update(kind, buffer, steps, key)
    return buffer.clear(where=jax.random.bernoulli(key)), out


def single_rows(kind, buffer, steps, key):
    return learn(kind, kind.add(buffer, steps), key, batch_size=1)


def single_adds(kind, buffer, steps, key):
    return learn(kind, kind.add(buffer, jax.tree.map(lambda x: x[0], steps)), key)


def to_one_environment(kind, buffer, steps, key):
    envs = jax.random.randint(key, (1,), 0, ENVS)
    return learn(kind, kind.add(buffer, jax.tree.map(lambda x: x[:1], steps), envs=envs), key)


def with_reads(kind, buffer, steps, key):
    buffer = kind.add(buffer, steps)
    other = buffer.sample(jax.random.fold_in(key, 1), 8)
    logged = buffer.priorities(other.index).sum() + buffer.get(other.index).probability.sum()
    buffer, out = learn(kind, buffer, key)
    return buffer, out + logged


def with_pop(kind, buffer, steps, key):
    buffer, oldest = buffer.pop(4)
    return kind.add(buffer, steps), oldest.data["x"].sum() + oldest.probability.sum()


def with_write_back(kind, buffer, steps, key):
    buffer = kind.add(buffer, steps)
    batch = buffer.sample(key, 8)
    return buffer.update_data(batch.index, {"x": jnp.ones((8, 3, 2))}), batch.data["x"].sum()


def add_and_study(kind, buffer, steps, key):
    return study(kind, kind.add(buffer, steps), key, 32)


def study_and_add(kind, buffer, steps, key):
    buffer, seen = study(kind, buffer, key, 32)
    return kind.add(buffer, steps), seen


@every(samplers=[*MAIN_SAMPLERS, "custom_blend"], portable=True)
@pytest.mark.first_is_quick
def test_the_usual_order(kind, sampler):
    assert_no_copy(kind, sampler, add_sample_update)


@spread(samplers=[*MAIN_SAMPLERS, "custom_blend"], portable=True)
@pytest.mark.first_is_quick
def test_an_add_between_a_draw_and_its_update(kind, sampler):
    assert_no_copy(kind, sampler, sample_add_update)


@pytest.mark.parametrize(
    "order", [several_updates, pytest.param(inside_cond, marks=pytest.mark.portable)]
)
@these(
    ("items", "rank"),
    ("transitions", "proportional"),
    ("sequences", "uniform"),
    ("transitions", "custom_blend"),
)
@pytest.mark.slow
def test_learning_in_a_scan_or_a_cond(kind, sampler, order):
    assert_no_copy(kind, sampler, order)


@spread(samplers=[*MAIN_SAMPLERS, "custom_blend"], portable=True)
@pytest.mark.first_is_quick
def test_under_vmap(kind, sampler):
    assert_no_copy(kind, sampler, add_sample_update, members=(2,))


@pytest.mark.parametrize(
    "order", [sample_update_add, with_clear, single_rows, single_adds, with_reads, with_pop]
)
@every(["items"], ["proportional", "rank"])
@pytest.mark.slow
def test_other_operations(kind, sampler, order):
    assert_no_copy(kind, sampler, order)


@pytest.mark.parametrize(
    ("kind", "sampler", "order", "members"),
    [
        ("items", "stored", add_sample_update, ()),
        ("transitions", "distinct", with_clear, ()),
        ("transitions", "proportional", single_rows, ()),
        ("transitions", "proportional", sample_update_add, ()),
        ("sequences", "uniform", with_write_back, ()),
        ("transitions", "proportional", to_one_environment, ()),
        ("sequences", "recent", to_one_environment, (2,)),
        ("transitions", "custom", with_clear, ()),
        ("mixture", "proportional", sample_add_update, ()),
        ("mixture", "proportional", with_clear, (2,)),
        ("items", "proportional", sample_add_update, (2,)),
    ],
)
@pytest.mark.slow
def test_other_buffers(kind, sampler, order, members):
    assert_no_copy(KINDS[kind], SAMPLERS[sampler], order, members)


@these(
    ("goals", "proportional", True),
    ("episodes", "uniform"),
    ("lowest", "proportional", True),
    ("reservoir", "uniform"),
    ("items", "stored"),
    ("team", "uniform"),
    ("sequences", "rank"),
    ("mixed_goals", "uniform"),
    ("scored", "custom"),
    ("first", "blend"),
    ("last", "custom"),
)
@pytest.mark.slow
def test_reads_along_examples_and_rewrites(kind, sampler):
    assert_no_copy(kind, sampler, add_and_study)


@pytest.mark.parametrize(
    ("kind", "sampler", "order", "members"),
    [
        ("goals", "uniform", study_and_add, ()),
        ("goals", "uniform", sample_add_update, ()),
        ("episodes", "proportional", add_and_study, (2,)),
        ("episodes", "proportional", with_clear, ()),
        ("lowest", "proportional", study_and_add, ()),
        ("lowest", "proportional", sample_add_update, ()),
        ("reservoir", "proportional", add_and_study, (2,)),
        ("reservoir", "proportional", sample_add_update, ()),
        ("scored", "custom", add_and_study, (2,)),
        ("scored", "custom", with_clear, ()),
    ],
)
@pytest.mark.slow
def test_evictions_and_episodes_in_other_orders(kind, sampler, order, members):
    assert_no_copy(ALL[kind], SAMPLERS[sampler], order, members)


@pytest.mark.portable
def test_bfloat16_data_is_not_widened():
    buffer = jax.eval_shape(lambda: jr.item_buffer(jnp.zeros(4, jnp.bfloat16), CAPACITY))
    program = compiled(jr.add, buffer, jnp.ones((8, 4)), donate_argnums=0)
    assert program.memory_analysis().temp_size_in_bytes < 10_000


@pytest.mark.portable
def test_the_check_sees_a_copy():
    def unordered(array, i):
        return array.at[i].set(1), array[i + 1]

    array = jax.ShapeDtypeStruct((CAPACITY,), jnp.float32)
    assert large_copies(compiled(unordered, array, jnp.arange(4)), CAPACITY)


@pytest.mark.portable
def test_the_check_sees_scratch_in_a_cached_program_too():
    array = jax.ShapeDtypeStruct((CAPACITY,), jnp.float32)
    for _ in range(2):  # a new function each time, which only the cache on disk recognizes
        program = compiled(lambda x: jnp.sort(x)[5], array)
        assert program.memory_analysis().temp_size_in_bytes >= 4 * CAPACITY


@pytest.mark.portable
def test_ordering_leaks_no_tracer():
    kind = KINDS["items"]
    steps = kind.inputs(np.random.default_rng(0), (ENVS,))

    @jax.jit
    def inner_reads(buffer, keys):
        scanned = lax.map(lambda key: buffer.sample(key, 2).weight, keys)
        mapped = jax.vmap(lambda key: buffer.sample(key, 2).weight)(keys)
        buffer.sample(keys[0], 2)
        return buffer.add(steps).size, scanned + mapped

    with jax.checking_leaks():
        size, _ = inner_reads(kind.make(jr.Uniform()), jax.random.split(jax.random.key(0)))
    assert size == ENVS


@pytest.mark.parametrize(("sampler", "limit"), [("uniform", 0.01), ("stored", 16), ("rank", 24)])
def test_bookkeeping_bytes_for_each_slot(sampler, limit):
    buffer = jax.eval_shape(lambda: jr.item_buffer(np.int32(0), 2**20, sampler=SAMPLERS[sampler]))
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(buffer)) / 2**20 - 4 <= limit
