"""What the naive model does not show of Recent, Blend, Custom and reading by time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxreplay as jr
from tests.support.checks import assert_frequencies
from tests.support.draws import KEY, many
from tests.support.kinds import ALL, FOUR_USES

AS_GIVEN = jr.Custom(lambda priority: priority, lambda _, priority, n: priority, lambda x, _: x)


def items(sampler, priority=None, **options):
    return jr.item_buffer(0, 4, sampler=sampler, **options).add(jnp.arange(4), priority=priority)


def test_counts_shares_and_params_may_differ_along_a_vmap():
    def chances(count, share, params):
        blend = jr.Blend([(share, jr.Recent(count)), (1 - share, FOUR_USES.replace(params=params))])
        buffer = items(blend, jnp.arange(4.0))
        changed = buffer.with_sampler(count=count + 1, shares=[share, 0.0])
        return buffer.peek(4).probability, changed.peek(4).probability

    given = jnp.array([1, 2]), jnp.array([0.5, 0.25]), jnp.array([0.0, 1.0])
    first, changed = jax.jit(jax.vmap(chances))(*given)
    np.testing.assert_allclose(
        first, [[0, 1 / 12, 2 / 12, 9 / 12], [0.075, 0.15, 0.35, 0.425]], 1e-6
    )
    np.testing.assert_allclose(changed, [[0, 0, 1 / 2, 1 / 2], [0, 1 / 3, 1 / 3, 1 / 3]], 1e-6)


def test_a_mass_of_zero_is_never_drawn_and_other_members_take_its_share():
    batch = items(AS_GIVEN, 0.0).sample(KEY, 4)
    assert not batch.valid.any() and not batch.weight.any()
    blended = items(jr.Blend([(9, AS_GIVEN), (1, jr.Recent(2))]), 0.0)
    assert_frequencies(many(blended, 4, 1000).data, [0, 0, 0.5, 0.5])
    extreme = items(AS_GIVEN, jnp.array([0, 1e-30, 1e30, 0]))
    assert extreme.priorities(extreme.peek(4).index).tolist() == pytest.approx([0, 1e-14, 1e14, 0])


def test_zeros_stay_undrawn_at_the_edges_of_a_deep_tree():
    size, rng = 5000, np.random.default_rng(0)
    masses = np.float32(rng.random(size) < 0.01) * 10 ** rng.uniform(-7, 7, size)
    buffer = jr.item_buffer(0, size, sampler=AS_GIVEN).add(np.arange(size), priority=masses)
    assert (masses[many(buffer, 4096, 100).data] > 0).all()


def test_a_faulty_mass_fails_under_checkify():
    error, buffer = checkify.checkify(lambda x: items(AS_GIVEN, x))(jnp.array([1.0, -1, 2, 3]))
    assert "negative" in error.get() and buffer.rejected_priorities == 1


def test_the_lowest_mass_is_evicted():
    negated = AS_GIVEN.replace(mass=lambda x, _: jnp.exp(-x))
    buffer = items(negated, jnp.array([-2.0, 3, 0, 1]), evict="lowest_priority")
    assert buffer.add(9, priority=-1.0).contents()[0].tolist() == [0, 2, 3, 9]


@pytest.mark.parametrize("dtype", [jnp.int8, jnp.uint32, jnp.bfloat16, bool])
def test_the_best_by_a_leaf_of_any_dtype_stay(dtype):
    scores = np.random.default_rng(0).integers(-100, 100, 40).astype(dtype)
    example = {"id": 0, "score": scores[0]}
    buffer = jr.item_buffer(example, 5, evict="lowest", by="score")
    kept = buffer.add({"id": np.arange(40), "score": scores}).contents()[0]["id"]
    assert kept.tolist() == sorted(np.argsort(np.float64(scores), stable=True)[-5:])


def test_wrong_environments_that_are_traced_are_dropped():
    empty = jr.sequence_buffer(0, 6, num_envs=3, length=1)
    add = jax.jit(checkify.checkify(lambda envs: empty.add(jnp.array([7, 8]), envs=envs)))
    for envs, sizes in (
        ([2, 0], [1, 0, 1]),
        ([3, 1], [0, 1, 0]),
        ([2, 3], [0, 0, 1]),
        ([-1, 0], [1, 0, 0]),
    ):
        error, buffer = add(jnp.array(envs))
        assert buffer.contents()[1].sum(0).tolist() == sizes and buffer.added == 2
        assert (error.get() is None) == (sum(sizes) == 2)


def test_a_checkpoint_of_a_custom_sampler_needs_like(tmp_path):
    jr.save(tmp_path, items(FOUR_USES).with_sampler(params=3.0))
    with pytest.raises(ValueError, match=r"like.*Custom"):
        jr.load(tmp_path)
    with pytest.raises(ValueError, match="state"):
        jr.load(tmp_path, items(AS_GIVEN))
    loaded = jr.load(tmp_path, items(FOUR_USES))
    assert loaded.add(5).priorities(loaded.peek(2).index).tolist() == [0, 4]


def test_a_memory_changes_its_sampler():
    memory = jr.ReplayMemory(items, jr.Blend([(1, jr.Recent(4)), (0, FOUR_USES)]))
    assert memory.with_sampler(count=1) is None
    batch = memory.sample(3)
    memory.update_priorities(batch.index, [1.0, -2, 2])
    assert batch.data.tolist() == [3] * 3
    assert memory.sampler_state(memory.index_at(0)) == {"uses": 3, "error": 2}


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("items(jr.Recent(0))", "count"),
        ("items(jr.Recent(2), evict='reservoir', key=KEY)", "Recent"),
        ("items(jr.Blend([(1, jr.Recent(2))]), evict='lowest', by='')", "Recent"),
        ("items(jr.Uniform(), evict='reservoir', key=KEY).index_at(0)", "oldest"),
        ("items(jr.Uniform(), evict='lowest')", "by"),
        ("items(jr.Uniform(), by='')", "lowest"),
        ("jr.item_buffer({'x': np.zeros(2)}, 4, evict='lowest', by='x')", "scalar"),
        ("items(jr.Blend([jr.Uniform()]))", "pairs"),
        ("items(jr.Blend([(-1, jr.Uniform())]))", "share"),
        ("items(jr.Blend([(1, jr.Uniform(replace=False))]))", "replace=False"),
        ("items(jr.Blend([(1, jr.Blend([(1, jr.Uniform())]))]))", "hold a Blend"),
        ("items(jr.Blend([(1, jr.Recent(1)), (1, jr.Recent(2))]))", "one Recent"),
        ("items(jr.Blend([(1, AS_GIVEN), (1, jr.RankBased())]))", "keeps priorities"),
        ("items(AS_GIVEN.replace(init=lambda _: 0))", "update must return"),
        ("items(AS_GIVEN.replace(mass=lambda x, _: x[None]))", "real scalar"),
        ("items(AS_GIVEN).with_alpha(1.0)", "no alpha"),
        ("items(AS_GIVEN).with_sampler(count=1)", "no count"),
        ("items(FOUR_USES).with_sampler(params=np.ones(2))", "params"),
        ("items(jr.Blend([(1, jr.Uniform())])).with_sampler(shares=[1, 1])", "list of 1"),
        ("(b := items(jr.Proportional())).sampler_state(b.index_at(0))", "Custom"),
        ("(b := items(jr.Uniform())).shift(b.index_at(0), 1)", "sequence"),
        ("(b := items(jr.Uniform())).around(b.index_at(0), 1)", "transition"),
        ("(b := items(jr.Uniform())).update_data(b.index_at(0), 1, combine='max')", "combine"),
        ("items(jr.Uniform()).add([1], envs=[0])", "envs"),
        ("ALL['sharded_items'].make(jr.Uniform()).index_at(0)", "shard"),
        ("jr.sequence_buffer(0, 6, num_envs=3, length=1).add([1, 2], envs=[1, 1])", "distinct"),
        ("jr.sequence_buffer(0, 6, num_envs=3, length=1).add([1], envs=[3])", "envs"),
        ("jr.sequence_buffer(0, 6, num_envs=3, length=1, priority_from='mean')", "priority_from"),
    ],
)
def test_mistakes(code, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(code, globals() | {"ALL": ALL})
