"""Pools sampled as one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.structures.shares import allot
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, many, row
from tests.support.items import LINEAR, contents, holding
from tests.support.kinds import Transitions, filled

DISTINCT = jr.Uniform(replace=False)


def uniform(size, first=0, sampler=jr.Uniform()):  # noqa: B008
    return jr.item_buffer(0, 100, sampler=sampler).add(np.arange(first, first + size))


def counts(batches, pools=2):
    return np.stack([((batches.index.pool == i) & batches.valid).sum(-1) for i in range(pools)], -1)


def test_counts_are_exact_when_shares_divide_the_batch_and_rows_are_shuffled():
    memory = jr.mixture({"b": uniform(10), "a": uniform(5, 100)}, {"a": 0.4, "b": 0.6})
    batches = many(memory, 10, 2000)
    assert memory.names == ("b", "a") and (memory.size, memory.capacity) == (15, 200)
    assert (counts(batches) == [6, 4]).all()
    assert ((batches.data >= 100) == batches.index.pool).all()
    assert_close(batches.probability, np.where(batches.index.pool, 0.4 / 5, 0.6 / 10))
    assert (batches.weight == 1).all()
    for pools in batches.index.pool.T:
        assert_frequencies(pools, [0.6, 0.4])


def test_counts_are_unbiased_when_they_do_not():
    shares = {"a": 0.45, "b": 0.3, "c": 0.25}
    batches = many(jr.mixture(dict.fromkeys(shares, uniform(4)), shares), 7, 5000)
    assert batches.valid.all()
    for rows, share in zip(counts(batches, 3).T, shares.values(), strict=True):
        assert_frequencies(rows - int(7 * share), [1 - 7 * share % 1, 7 * share % 1])
    realized = np.take_along_axis(counts(batches, 3), batches.index.pool, 1) / 7
    assert_close(batches.probability, realized / 4)


def test_rows_are_always_allotted_in_full_and_within_supply():
    rng = np.random.default_rng(0)
    shares = np.float32(rng.random((50_000, 4)) * (rng.random((50_000, 4)) < 0.7))
    shares[::2] = shares[::2].round(1)
    supply = rng.choice(np.int32([0, 1, 30, 333, 1000]), shares.shape)
    uniform = jax.random.uniform(KEY, (len(shares),))
    rows = jax.jit(jax.vmap(lambda *args: allot(*args, 1000)))(uniform, shares, supply)
    assert ((rows >= 0) & (rows <= supply)).all()
    np.testing.assert_array_equal(rows.sum(1), np.minimum(supply.sum(1), 1000))


@pytest.mark.parametrize(
    ("sampler", "sizes", "shares", "wanted"),
    [
        (jr.Uniform(), (2, 100), (0.5, 0.5), (5, 5)),
        (jr.Uniform(), (0, 100), (0.5, 0.5), (0, 10)),
        (jr.Uniform(), (2, 100), (1, 0), (10, 0)),
        (jr.Uniform(), (0, 100), (1, 0), (0, 10)),
        (jr.Uniform(), (0, 0), (0.5, 0.5), (0, 0)),
        (DISTINCT, (2, 100), (0.5, 0.5), (2, 8)),
        (DISTINCT, (2, 3), (0.5, 0.5), (2, 3)),
    ],
)
def test_short_and_empty_pools(sampler, sizes, shares, wanted):
    pools = {"a": uniform(sizes[0], 0, sampler), "b": uniform(sizes[1], 50, sampler)}
    batch = jr.mixture(pools, dict(zip(pools, shares, strict=True))).sample(KEY, 10)
    assert tuple(counts(batch)) == wanted
    assert (batch.weight == batch.valid).all()
    assert sampler.replace or len(set(batch.data[batch.valid].tolist())) == sum(wanted)


def test_shares_can_be_traced():
    memory = jr.mixture({"a": uniform(4), "b": uniform(4)}, {"a": 1, "b": 1})
    sample = jax.vmap(lambda s: memory.with_shares({"a": s, "b": 1 - s}).sample(KEY, 10))
    assert counts(sample(jnp.array([0, 0.3, 1]))).tolist() == [[0, 10], [3, 7], [10, 0]]


def test_a_prioritized_pool_is_stratified_over_its_whole_mass_and_weighted_within_itself():
    pools = {"per": holding([1, 2, 4, 8]), "plain": uniform(50, 100)}
    batches = many(jr.mixture(pools, {"per": 0.25, "plain": 0.75}), 60, 20, normalize="buffer")
    for batch in (row(batches, i) for i in range(20)):
        own = batch.index.pool == 0
        assert np.bincount(batch.data[own]).tolist() == [1, 2, 4, 8]
        assert_close(batch.weight, np.where(own, 0.5 ** (batch.data * own), 4 / 15))


def test_updates_go_home():
    memory = jr.mixture({"a": holding([1, 1]), "b": holding([1, 1])}, {"a": 1, "b": 1})
    batch = memory.sample(KEY, 4)
    errors = 2.0 + batch.data + 10 * batch.index.pool
    memory = memory.update_priorities(batch.index, errors)
    assert [p.priorities(contents(p).index).tolist() for p in memory.pools.values()] == [
        [2, 3],
        [12, 13],
    ]
    assert_close(memory.priorities(batch.index), errors)
    assert memory.priorities(memory.top(5).index).tolist() == [13, 12, 3, 2, 0]
    assert (
        memory.clear(pool="b").get(batch.index).valid.tolist() == (batch.index.pool == 0).tolist()
    )


def test_the_elite_recipe_in_one_donated_step():
    def finish_episode(memory, best, episode, length, score):
        taken = jnp.arange(4) < length
        memory = memory.add(episode, pool="all", mask=taken).clear(pool="elite", where=score > best)
        return memory.add(episode, pool="elite", mask=taken & (score >= best)), jnp.maximum(
            best, score
        )

    empty, best = jr.item_buffer(0, 20, sampler=LINEAR), 0.0
    memory = jr.mixture({"all": empty, "elite": empty}, {"all": 0.6, "elite": 0.4})
    step = jax.jit(finish_episode, donate_argnums=0)
    for i, (length, score) in enumerate([(3, 1.0), (2, 2.0), (4, 1.0), (1, 2.0)]):
        memory, best = step(memory, best, 10 * i + np.arange(4), length, score)
    assert contents(memory.pools["elite"]).data.tolist() == [10, 11, 30]
    assert memory.pools["all"].size == 10


def test_pools_of_different_storages():
    kind = Transitions()
    live = filled(kind, kind.make(jr.RankBased()))
    best = live.top(1).data
    demos = jr.item_buffer(row(best, 0), 4).add(best)
    batch = jr.mixture({"live": live, "demos": demos}, {"live": 1, "demos": 1}).sample(KEY, 8)
    from_live = row(batch, batch.index.pool == 0)
    assert_close(from_live.data, live.get(from_live.index.replace(pool=None)).data)
    assert_close(row(batch.data, batch.index.pool == 1), row(best, np.zeros(4, int)))


def test_pools_of_different_gammas_are_refused():
    def pool(**options):
        step = jr.Step(0, 0, 0.0, False, False)
        return jr.transition_buffer(step, 8, num_envs=1, autoreset="next_step", **options)

    shares = {"a": 1, "b": 1}
    with pytest.raises(ValueError, match=r"differ in gamma \(0.99 in 'a', 0.9 in 'b'\)"):
        jr.mixture({"a": pool(), "b": pool(gamma=0.9)}, shares)
    mixed = jr.mixture({"a": pool(), "b": pool(n_step=3)}, shares)
    jax.eval_shape(lambda x: jr.mixture({"a": pool(), "b": pool(gamma=x)}, shares), 0.5)
    with pytest.raises(ValueError, match="differ in gamma"):
        mixed.with_pool("a", pool(gamma=0.5))
