"""What holds for every storage with every sampler."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import AxisType

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import keys, many, row
from tests.support.kinds import (
    ALL,
    ENVS,
    KINDS,
    MAIN_SAMPLERS,
    SAMPLERS,
    Sequences,
    Transitions,
    every,
    filled,
    spread,
    these,
)
from tests.support.meshes import make_mesh, sharded
from tests.support.operations import study


def outcomes(index, everything):
    """Each row of `index` as a position in the index `everything`."""
    same = index.slot[..., None] == everything.slot
    if index.pool is not None:
        same &= index.pool[..., None] == everything.pool
    assert same.any(-1).all()
    return same.argmax(-1)


def check_frequencies(buffer, batch_size=4):
    everything = jax.device_get(buffer.top(int(buffer.size)))
    batches = many(buffer, batch_size, 6000)
    drawn = outcomes(batches.index, everything.index)
    assert_close(batches.probability, everything.probability[drawn])
    for rows in drawn.T:  # any one row of a batch is unbiased
        assert_frequencies(rows, everything.probability)


@spread(KINDS)
def test_frequencies_are_the_reported_probabilities(kind, sampler):
    check_frequencies(filled(kind, kind.make(sampler)))


@these(("reservoir", "uniform"), ("lowest", "rank"), ("episodes", "proportional"))
def test_frequencies_under_other_evictions_and_alignments(kind, sampler):
    check_frequencies(filled(kind, kind.make(sampler)))


def shuffled_square(x):
    """A batch of four rows in another order and shape."""
    return x[np.array([[2, 0], [3, 1]])]


def train_step(kind, buffer, inputs, beta=0.5):
    steps, key = inputs
    buffer = kind.add(buffer, steps)
    batch = jr.sample(buffer, key, 4, beta=beta, normalize="buffer")
    index, ids = jax.tree.map(shuffled_square, (batch.index, kind.ids(batch.data)))
    errors = (ids % 7).astype(jnp.bfloat16) - 3
    update = functools.partial(jr.update_priorities, index=index, priorities=errors)
    return lax.cond(buffer.size > 2, update, lambda same: same, buffer), batch


@spread(KINDS, [*MAIN_SAMPLERS, "custom_blend"], portable=True)
@pytest.mark.first_is_quick
def test_a_vmap_of_scans_matches_separate_donated_steps(kind, sampler, strict):
    """Buffers are built inside the vmap, with traced alpha and beta."""
    steps, alphas = kind.inputs(np.random.default_rng(0), (2, 14, ENVS)), np.float32([0.3, 0.9])

    def make(alpha):
        return kind.make(sampler.replace(alpha=alpha) if hasattr(sampler, "alpha") else sampler)

    def run(alpha, steps):
        step = functools.partial(train_step, kind, beta=alpha)
        return lax.scan(step, make(alpha), (steps, keys(14)))[1]

    together = jax.device_get(jax.jit(jax.vmap(run))(alphas, steps))
    assert together.valid[:, -1].all()

    chex.clear_trace_counter()

    @functools.partial(jax.jit, donate_argnums=0)
    @chex.assert_max_traces(n=1)
    def step(*args):
        return train_step(kind, *args)

    for member, alpha in enumerate(alphas):
        buffer = make(alpha)
        types = jax.tree.map(jax.typeof, buffer)
        for t, key in enumerate(keys(14)):
            buffer, batch = step(buffer, (row(steps, (member, t)), key), alpha)
            assert_close(batch, row(together, (member, t)))
        assert jax.tree.map(jax.typeof, buffer) == types


def assert_lowers(function, kind, sampler, *args):
    """`function` takes a buffer first, and returns one of the same types first."""
    buffer = jax.eval_shape(lambda: kind.make(sampler))
    exported = export.export(jax.jit(function), platforms=["cuda", "tpu"])(buffer, *args)
    leaves = len(jax.tree.leaves(buffer))
    assert exported.platforms == ("cuda", "tpu")
    assert exported.out_avals[:leaves] == exported.in_avals[:leaves]


@spread(KINDS, portable=True)
def test_lowers_for_gpu_and_tpu_and_keeps_its_types(kind, sampler):
    steps = kind.inputs(np.random.default_rng(0), (ENVS,))

    def everything(buffer, key, flag):
        buffer, batch = train_step(kind, buffer, (steps, key))
        has_alpha = "Custom" not in repr(sampler)
        buffer = (buffer.with_alpha(0.5) if has_alpha else buffer).clear(where=flag)
        return buffer, buffer.top(2), buffer.priorities(batch.index)

    assert_lowers(everything, kind, sampler, jax.random.key(0), True)


def study_step(kind, buffer, inputs):
    steps, key = inputs
    buffer, seen = study(kind, kind.add(buffer, steps), key, move=shuffled_square)
    pool = buffer if len(kind.pools) == 1 else buffer.pools[kind.pools[0]]
    return buffer, (seen, buffer.stats(), pool.contents())


@these(
    ("team", "distinct"),
    ("scored", "custom"),
    ("first", "blend"),
    ("sharded_goals", "recent"),
    ("mixed_lowest", "proportional"),
    ("sharded_reservoir", "uniform"),
)
def test_reads_and_rewrites_in_a_vmap_of_scans_match_separate_steps(kind, sampler, strict):
    steps = kind.inputs(np.random.default_rng(0), (2, 14, kind.envs))

    def step(buffer, inputs):
        return study_step(kind, buffer, inputs)

    def run(steps):
        buffer, seen = lax.scan(step, kind.make(sampler), (steps, keys(14)))
        return seen, buffer.added

    # `added` depends on no data, so it has no axis for the members.
    together, added = jax.device_get(jax.jit(jax.vmap(run, out_axes=(0, None)))(steps))
    assert together[0]["batch"].valid[:, -1].all()
    assert added == 14 * kind.envs * len(kind.pools)

    chex.clear_trace_counter()
    donating = jax.jit(chex.assert_max_traces(step, n=1), donate_argnums=0)
    for member in range(2):
        buffer = kind.make(sampler)
        for t, key in enumerate(keys(14)):
            buffer, seen = donating(buffer, (row(steps, (member, t)), key))
            assert_close(seen, row(together, (member, t)))


@these(("goals", "uniform"), ("lowest", "rank"), ("reservoir", "uniform"), ("episodes", "stored"))
def test_reads_and_rewrites_lower_for_gpu_and_tpu_and_keep_their_types(kind, sampler):
    steps = kind.inputs(np.random.default_rng(0), (ENVS,))
    assert_lowers(functools.partial(study_step, kind), kind, sampler, (steps, jax.random.key(0)))


@pytest.mark.parametrize(
    "kind",
    [
        KINDS["items"],
        ALL["team"],
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (
                ALL["reservoir"],
                ALL["sharded_items"],
                ALL["sharded_team"],
                Transitions(stack=None),
                Transitions(final_obs=False, stack=None),
                Transitions("manual", stack=None, keep_final_obs=True),
            )
        ),
    ],
    ids=str,
)
def test_contents_added_to_a_fresh_buffer_give_the_same_examples(kind):
    def examples(buffer):
        batch = jax.device_get(buffer.get(buffer.epoch(jax.random.key(0), 48)[0]))
        data = row(batch.data, batch.valid)
        return row(data, np.argsort(kind.ids(data)))

    for seed in range(5):
        buffer = filled(kind, kind.make(jr.Uniform()), seed, adds=2 + seed)
        items, mask = buffer.contents()
        assert buffer.size > 0
        assert_close(examples(kind.make(jr.Uniform()).add(items, mask=mask)), examples(buffer))


@spread(KINDS, ["uniform", "rank"])
def test_an_epoch_visits_every_example_once(kind, sampler):
    buffer = filled(kind, kind.make(sampler))
    size = int(buffer.size)

    @jax.jit
    def epoch(buffer, key):
        return lax.map(buffer.get, buffer.epoch(key, 3))

    wanted, orders = sorted(kind.ids(buffer.top(size).data).tolist()), set()
    for key in keys(5):
        batches = epoch(buffer, key)
        ids = kind.ids(batches.data).ravel()[:size].tolist()
        assert sorted(ids) == wanted
        assert batches.valid.sum() == size
        orders.add(tuple(ids))
    assert len(orders) == 5


@spread(samplers=["proportional", "rank"])
@pytest.mark.first_is_quick
def test_normalizations(kind, sampler):
    buffer = filled(kind, kind.make(sampler))
    size, least = int(buffer.size), buffer.top(int(buffer.size)).probability.min()
    key = next(key for key in keys(20) if buffer.sample(key, 2).probability.min() > 1.01 * least)
    raw = (size * buffer.sample(key, 2).probability) ** -0.4
    largest = (size * least) ** -0.4
    for normalize, divisor in [(None, 1), ("batch", raw.max()), ("buffer", largest)]:
        assert_close(buffer.sample(key, 2, beta=0.4, normalize=normalize).weight, raw / divisor)


@every(KINDS, ["proportional"])
def test_an_empty_buffer_gives_invalid_rows_whose_updates_are_ignored(kind, sampler):
    buffer = kind.make(sampler)
    for normalize in ("batch", "buffer"):
        batch = buffer.sample(jax.random.PRNGKey(0), 4, normalize=normalize)
        assert not any(x.any() for x in jax.tree.leaves(batch.replace(index=None)))
    buffer = filled(kind, buffer, adds=2)
    chex.assert_trees_all_equal(buffer.update_priorities(batch.index, jnp.full(4, 9.0)), buffer)


@spread(samplers=MAIN_SAMPLERS)
def test_masked_and_empty_adds_change_nothing(kind, sampler):
    buffer, rng = filled(kind, kind.make(sampler)), np.random.default_rng(1)
    new = buffer.add(kind.inputs(rng, (0, ENVS)))
    nan, never = np.full((3, ENVS), np.nan, np.float32), np.zeros((3, ENVS), bool)
    new = new.add(kind.inputs(rng, (3, ENVS)), priority=nan, mask=never)
    chex.assert_trees_all_equal(new.top(11), buffer.top(11))
    assert new.rejected_priorities == 0


def follow_and_rewrite(kind, buffer, index):
    """Reads along the examples with further axes of offsets, and writes to all that it finds."""
    seen = {"get": buffer.get(index), "age": buffer.age(index)}
    offsets = np.broadcast_to(np.arange(3), (*index.slot.shape, 3))
    if isinstance(kind, Transitions):
        seen |= {"around": buffer.around(index, 2), "ahead": buffer.ahead(index, offsets)}
        index = seen["ahead"].index
    elif isinstance(kind, Sequences):
        index = buffer.shift(index, offsets * kind.period)
    seen["later"] = later = buffer.get(index)
    if isinstance(kind, Transitions):
        values = {"action": later.data.action % 3}
    else:
        values = {"x": (later.data["x"] > 0).astype(np.float32)}
    buffer = buffer.update_data(index, values, combine="sum")
    buffer = buffer.update_priorities(index, kind.ids(later.data) % 5)
    seen |= {"priorities": buffer.priorities(index), "rewritten": buffer.get(index)}
    # A shard's probabilities are its own.
    return jax.tree.map(
        lambda x: x.replace(probability=None) if isinstance(x, jr.Batch) else x,
        seen,
        is_leaf=lambda x: isinstance(x, jr.Batch),
    )


@pytest.mark.parametrize(
    ("kind", "sampler", "axes", "shape"),
    [
        ("sequences", "proportional", AxisType.Auto, (3, 4)),
        ("transitions", "custom", AxisType.Explicit, (2, 3, 3)),
        ("sequences", "rank", AxisType.Explicit, None),
        ("team", "stored", AxisType.Auto, ()),
    ],
    ids=str,
)
@pytest.mark.portable
@pytest.mark.first_is_quick
def test_an_index_in_any_order_and_shape_gives_on_shards_what_one_buffer_gives(
    kind, sampler, axes, shape
):
    """Both have the same environments, and so the same slots. A shape of None is as drawn."""
    kind, sampler, rng = ALL[kind], SAMPLERS[sampler], np.random.default_rng(0)
    constructor, example, capacity, options = kind.recipe()
    one = constructor(example, 4 * capacity, sampler=sampler, **options | {"num_envs": 4 * ENVS})
    four = sharded(kind, sampler, make_mesh((4,), kind=axes))
    one, four = (filled(kind, x, envs=4 * ENVS) for x in (one, four))
    rows = None if shape is None else rng.integers(32, size=shape)

    @jax.jit
    def on_shards(buffer):
        index = buffer.sample(jax.random.key(0), 32).index
        index = index if rows is None else index[rows]
        return index, follow_and_rewrite(kind, buffer, index)

    index, seen = jax.device_get(on_shards(four))
    assert seen["get"].valid.all() and seen["later"].valid.any()
    assert_close(seen, jax.jit(functools.partial(follow_and_rewrite, kind))(one, index))
