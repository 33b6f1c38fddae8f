"""The code that is meant for a GPU or a TPU, run on the CPU, obeys the same model."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.xla import compat
from jaxreplay._src.xla.fusion import by_platform
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import many
from tests.support.driver import follow_the_model
from tests.support.kinds import ENVS, SAMPLERS, Sequences, Transitions, these
from tests.support.model import power_law

accelerators = pytest.mark.parametrize("platform", ["cuda", "tpu"], indirect=True)


@jax.jit
def form():
    return by_platform(cpu=lambda: 0, cuda=lambda: 1, default=lambda: 2)


def test_the_fixture_changes_the_form_even_of_what_was_traced_before(platform, request):
    assert form() == ["cpu", "cuda", "tpu"].index(request.node.callspec.params["platform"])


@accelerators
@these(("transitions", "rank"), ("sequences", "stored"), ("items", "distinct"))
@pytest.mark.slow
def test_the_model(kind, sampler, platform):
    follow_the_model(kind, sampler)


@pytest.mark.parametrize("sampler", [jr.Proportional(1.0, epsilon=0), jr.RankBased(0.7)], ids=str)
@pytest.mark.slow
def test_frequencies_in_a_deep_tree(sampler, platform):
    """Forty items, far apart, have all of the mass or the first forty ranks."""
    size, rng = 40_000, np.random.default_rng(0)
    ids, priorities = rng.choice(size, 40, replace=False), np.arange(40, 0, -1, dtype=np.float32)

    @jax.jit
    def make(ids, priorities):
        zeros = jax.numpy.zeros(size)
        buffer = jr.item_buffer(0, size, sampler=sampler).add(np.arange(size), priority=zeros)
        return buffer.update_priorities(buffer.peek(size).index[ids], priorities)

    batches = many(make(ids, priorities), 100, 3000)
    wanted = priorities / priorities.sum()
    if isinstance(sampler, jr.RankBased):
        wanted = power_law(size, 0.7)[:40]
    outcome = np.full(size, 40)
    outcome[ids] = np.arange(40)
    drawn, wanted = outcome[batches.data], np.append(wanted, max(1 - wanted.sum(), 0))
    assert_close(batches.probability[drawn < 40], wanted[drawn[drawn < 40]])
    for column in drawn.T[::33]:
        assert_frequencies(column, wanted)


@pytest.mark.parametrize("platform", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("kind", "sampler", "time"),
    [
        (Transitions(final_obs=False, n_step=1, stack=None), "proportional", 1),
        (Sequences(3, 2, rows=12), "custom", 6),
    ],
    ids=["a terminal step", "a rollout of windows"],
)
def test_a_slot_that_one_add_closes_and_opens_keeps_its_mass(kind, sampler, time, platform):
    rng, buffer = np.random.default_rng(0), kind.make(SAMPLERS[sampler])
    for _ in range(100):
        buffer = buffer.add(kind.inputs(rng, (time, ENVS)))
        held = jax.device_get(buffer.get(buffer.index_of(np.arange(buffer.capacity))))
        assert_close(held.probability, held.valid / max(held.valid.sum(), 1))


@pytest.mark.parametrize("dtype", [np.float32, np.uint32])
def test_a_large_table_gives_the_rows_asked_for(dtype, platform):
    size, rng = 2**16, np.random.default_rng(0)
    items = (rng.integers(2, size=(size, 1)) * rng.integers(99, size=(size, 24))).astype(dtype)
    buffer, slots = jr.item_buffer(items[0], size).add(items), rng.integers(size, size=64)
    np.testing.assert_array_equal(buffer.get(buffer.index_of(slots)).data, items[slots])


@pytest.mark.portable
def test_this_jax_knows_a_chained_schedule_and_an_unknown_name_is_passed_over(monkeypatch):
    options = compat.one_thread_options()
    assert any(x.items() <= options.items() for x in compat._CHAINED)
    monkeypatch.setattr(compat, "_CHAINED", ({"xla_cpu_renamed": True}, *compat._CHAINED))
    assert compat.one_thread_options.__wrapped__() == options
