"""Faults that replay buffers have had with items, weights and priorities."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, keys, many, row
from tests.support.items import LINEAR, contents, holding, priorities, set_priorities
from tests.support.kinds import MAIN_SAMPLERS, SAMPLERS

each_sampler = pytest.mark.parametrize("sampler", [SAMPLERS[n] for n in MAIN_SAMPLERS], ids=repr)


def test_no_drift():
    buffer = set_priorities(set_priorities(holding([1, 1, 1, 1]), [0], [1e8]), [0], [1.0])
    assert contents(buffer).probability.tolist() == [0.25] * 4


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf, 1e300])
def test_poison_is_ignored_and_counted(poison):
    buffer = set_priorities(holding([2, 1, 1, 1]), [0], [poison])
    assert priorities(buffer) == [2, 1, 1, 1]
    buffer = set_priorities(buffer, [0], [1.0])
    assert contents(buffer).probability.tolist() == [0.25] * 4
    assert buffer.rejected_priorities == 1
    assert priorities(buffer.add(9, priority=poison))[-1] == 2


@pytest.mark.portable
def test_poison_fails_under_checkify_even_inside_scan_and_vmap():
    buffer = holding([1, 1])
    index = contents(buffer).index

    def update(errors):
        step = lambda buffer, _: (buffer.update_priorities(index, errors), None)  # noqa: E731
        return jax.lax.scan(step, buffer, length=2)[0]

    for function, shape in [(update, (2,)), (jax.vmap(update), (3, 2))]:
        checked = jax.jit(checkify.checkify(function))
        assert checked(jnp.ones(shape))[0].get() is None
        assert "NaN or infinite priority" in checked(jnp.ones(shape).at[1].set(jnp.nan))[0].get()
    error, _ = checkify.checkify(lambda p: buffer.add(0, priority=p))(jnp.inf)
    assert "NaN or infinite priority" in error.get()


@pytest.mark.portable
def test_checks_leave_no_effect_that_would_slow_dispatch():
    buffer = holding([1, 1])
    assert not jax.make_jaxpr(jr.update_priorities)(
        buffer, buffer.top(2).index, jnp.ones(2)
    ).effects


def test_default_priority_is_not_rounded():
    assert priorities(set_priorities(holding([1], 4), [0], [2.7]).add(1)) == [np.float32(2.7)] * 2


def test_the_exponent_is_applied_once():
    buffer = set_priorities(holding([1], 4, LINEAR.replace(alpha=0.5)), [0], [16.0]).add(1)
    assert contents(buffer).probability.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(("new_priority", "wanted"), [("seen", 50), ("stored", 0.5)])
def test_a_spike_is_remembered_only_if_seen(new_priority, wanted):
    sampler = LINEAR.replace(new_priority=new_priority)
    buffer = set_priorities(holding([50, 0.5], 70_000, sampler), [0], [0.25])
    assert priorities(buffer.add(2))[-1] == wanted
    assert priorities(buffer.clear().add(2)) == [1]


@pytest.mark.parametrize(("alpha", "given"), [(0.0, [0, 5, 9]), (1.0, [0, 0, 0])])
def test_zero_exponent_or_zero_priorities_are_uniform_over_filled_slots(alpha, given):
    batches = many(holding(given, 8, LINEAR.replace(alpha=alpha)), 1, 3000)
    assert_frequencies(batches.index.slot, [1 / 3] * 3 + [0] * 5)
    assert_close(batches.probability, np.full((3000, 1), 1 / 3))


@pytest.mark.parametrize("sampler", [LINEAR, LINEAR.replace(alpha=4.0), jr.RankBased(200.0)])
def test_extreme_priorities_keep_weights_finite(sampler):
    buffer = holding([3e38, 3e38, 1e-38, 0], sampler=sampler)
    for normalize in ("batch", "buffer", None):
        batch = buffer.sample(KEY, 8, normalize=normalize)
        assert np.isfinite(batch.weight).all() and (batch.weight > 0).all()
    assert (contents(buffer).probability > 0).all()


def test_a_stale_update_leaves_new_items_untouched():
    buffer = holding([1, 1, 1, 1])
    index = buffer.sample(KEY, 4).index
    buffer = buffer.add(np.arange(4, 8)).update_priorities(index, jnp.full(4, 9.0))
    assert priorities(buffer.add(8)) == [1] * 4
    assert not buffer.get(index).valid.any()


def test_the_larger_of_duplicates_wins():
    assert priorities(set_priorities(holding([9] * 3), [1, 2, 1], [-3.0, 4.0, 2.0])) == [9, 3, 4]


@pytest.mark.parametrize("capacity", [4, 8])
def test_weights(capacity):
    batch = holding([1, 2, 4, 8], capacity).sample(KEY, 15, normalize="buffer")
    assert_close(batch.weight, np.float32([1, 1 / 2, 1 / 4, 1 / 8])[batch.data])
    assert np.bincount(batch.data).tolist() == [1, 2, 4, 8]  # one draw from each stratum


@each_sampler
@pytest.mark.parametrize(("capacity", "added"), [(1, 1), (1, 3), (4, 0), (4, 4), (4, 11)])
def test_edge_sizes(sampler, capacity, added):
    buffer = jr.item_buffer(0, capacity, sampler=sampler).add(-1).add(np.arange(added))
    wanted = list(range(-1, added))[-capacity:]
    assert contents(buffer).data.tolist() == wanted
    assert buffer.sample(KEY, 1).data.item() in wanted


def test_a_scalar_mask_takes_all_or_nothing():
    buffer = holding([1, 2, 3])
    assert contents(buffer.add([7, 8], mask=False)).data.tolist() == [0, 1, 2]
    assert contents(buffer.add([7, 8], mask=1)).data.tolist() == [2, 7, 8]


@each_sampler
def test_counters_past_32_bits(sampler):
    """Starts where 3 * (2**32 - 1) adds would have left the counters, and runs past their wrap."""
    buffer, last = jr.item_buffer(0, 3, sampler=sampler), jnp.uint32(2**32 - 1)
    (core,) = buffer._router.cores
    core = core.replace(layout=core.layout.replace(ring=core.layout.ring.replace(laps=last)))
    if isinstance(sampler, jr.RankBased):
        core = core.replace(selector=core.selector.replace(births=jnp.stack([last // 9, last - 2])))
    buffer = buffer._with(buffer._router.replace(cores=(core,)))
    buffer = buffer.add([0, 1])
    old = contents(buffer).index
    buffer = buffer.add([2, 3])
    assert contents(buffer).data.tolist() == [1, 2, 3]
    assert buffer.get(old).valid.tolist() == [False, True]
    if isinstance(sampler, jr.RankBased):
        assert buffer.top(3).data.tolist() == [3, 2, 1]
    if not isinstance(sampler, jr.Uniform):
        assert priorities(buffer.update_priorities(old, [5.0, 6.0])) == [6, 1, 1]


def test_a_deep_tree_of_awkward_size_follows_its_priorities():
    rng, n = np.random.default_rng(0), 70_001
    given = rng.exponential(size=n) * (rng.random(n) < 0.7)
    buffer = holding(np.ones(n))
    buffer = buffer.update_priorities(contents(buffer).index, given)
    drawn = many(buffer, 1, 200_000)
    assert_close(drawn.probability, (given / given.sum())[drawn.data])
    for groups in (np.arange(n) % 101, np.arange(n) // 700):
        assert_frequencies(groups[drawn.data], np.bincount(groups, given) / given.sum())


@pytest.mark.parametrize(
    "sampler", [pytest.param(LINEAR, marks=pytest.mark.slow), jr.Uniform()], ids=repr
)
def test_no_slot_is_favoured_by_the_resolution_of_float32(sampler):
    """With one float32 a draw, some of these slots would get two of its values and some three."""
    n = 3 * 2**20 + 7
    slots = many(holding(np.ones(n), sampler=sampler), 1, n).index.slot.ravel()
    counts = np.bincount(slots, minlength=n)
    assert counts.var() == pytest.approx(1, abs=0.005)  # Poisson; the standard error is 0.001


def test_large_batches_stay_stratified():
    n = 8192
    assert np.bincount(holding(np.ones(n)).sample(KEY, n).data).max() == 1


@each_sampler
def test_a_queue_keeps_its_order_across_the_wrap(sampler):
    buffer = jr.item_buffer(0, 5, sampler=sampler).add(np.arange(4))
    buffer, first = buffer.pop(3)
    buffer = buffer.add(np.arange(4, 8))
    assert first.data.tolist() == [0, 1, 2] and first.weight.tolist() == [1] * 3
    assert buffer.peek(2).data.tolist() == [3, 4]
    assert not buffer.get(first.index).valid.any()
    buffer, rest = jax.jit(lambda b: b.pop(12))(buffer)
    assert rest.data[rest.valid].tolist() == [3, 4, 5, 6, 7]
    assert buffer.size == 0 and not buffer.sample(KEY, 1).valid.any()


@pytest.mark.parametrize("batch_size", [3, 5, 7])
def test_without_replacement_every_ordered_subset_is_equally_likely(batch_size):
    buffer = jr.item_buffer(0, 8, sampler=jr.Uniform(replace=False)).add(np.arange(5))
    batches, k = many(buffer, batch_size, 24_000), min(batch_size, 5)
    assert (batches.valid == (np.arange(batch_size) < k)).all()
    assert (batches.weight == batches.valid).all()
    rows = batches.data[:, :k]
    assert (np.diff(np.sort(rows), axis=1) > 0).all()
    orders, drawn = np.unique(rows, axis=0, return_inverse=True)
    assert len(orders) == {3: 60, 5: 120}[k]
    assert_frequencies(drawn, np.full(len(orders), 1 / len(orders)))


def test_without_replacement_a_large_batch_has_no_duplicates():
    buffer = jr.item_buffer(0, 4100, sampler=jr.Uniform(replace=False)).add(np.arange(4100))
    assert all(len(set(buffer.sample(key, 4096).data.tolist())) == 4096 for key in keys(3))


def test_uniform_draws_cover_a_large_population_with_holes():
    buffer = jr.sequence_buffer(
        {"i": 0, "end": False}, 40_000, num_envs=1, length=2, episode_end="end", within_episode=True
    )
    i = np.arange(50_000)[:, None]
    buffer = buffer.add(row({"i": i, "end": i % 3 == 0}, np.s_[:25_000]))
    buffer = buffer.add(row({"i": i, "end": i % 3 == 0}, np.s_[25_000:]))
    starts = buffer.top(int(buffer.size)).data["i"][:, 0]
    assert sorted(starts.tolist()) == [i for i in range(10_000, 49_999) if i % 3]


@pytest.mark.portable
def test_what_was_read_outlives_a_donated_buffer():
    alpha = jnp.float32(0.5)
    buffer = jr.item_buffer(0, 4, sampler=jr.Proportional(alpha)).add(1)
    size, rejected = buffer.size, buffer.rejected_priorities
    jax.jit(jr.add, donate_argnums=0)(buffer, 2)
    assert (size, rejected, alpha) == (1, 0, 0.5)
