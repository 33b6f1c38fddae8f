"""Reservoirs, and eviction by priority."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.checks import assert_frequencies
from tests.support.counters import wide, with_counters
from tests.support.draws import KEY, keys
from tests.support.items import LINEAR
from tests.support.meshes import make_mesh


def reservoir(capacity, key=KEY):
    return jr.item_buffer(0, capacity, evict="reservoir", key=key)


def strongest(priorities, capacity=3):
    buffer = jr.item_buffer(0, capacity, evict="lowest_priority", sampler=LINEAR)
    return buffer.add(np.arange(len(priorities)), priority=np.float32(priorities))


def held(buffer):
    items, mask = jax.device_get(buffer.contents())
    return items[mask].tolist()


def assert_every_subset_is_equally_likely(subsets, count):
    different, drawn = np.unique(np.sort(subsets), axis=0, return_inverse=True)
    assert len(different) == count
    assert_frequencies(drawn, np.full(count, 1 / count))


# Eight items, between which -1 marks those that are masked out.
OFFERS = np.array([0, -1, 1, 2, -1, -1, 3, 4, 5, -1, 6, 7])


@pytest.mark.parametrize(
    "shape", [(12,), pytest.param((3, 4), marks=pytest.mark.portable), (1, 6, 2)]
)
def test_a_reservoir_holds_every_subset_equally_often(shape):
    """One by one, in batches, and all in one rollout."""

    def run(key):
        add = lambda buffer, items: (buffer.add(items, mask=items >= 0), None)  # noqa: E731
        return jax.lax.scan(add, reservoir(3, key), OFFERS.reshape(shape))[0].contents()

    items, mask = jax.device_get(jax.jit(jax.vmap(run))(keys(20_000)))
    assert mask.all() and (items >= 0).all() and (np.diff(items) > 0).all()
    assert_every_subset_is_equally_likely(items, 56)


@pytest.mark.parametrize("capacity", [300, 5000])
def test_empty_slots_fill_in_order_however_deep_the_tree(capacity):
    buffer = jr.item_buffer(0, capacity, sampler=jr.Proportional(), evict="lowest_priority")
    for first in 0, 10_000:
        for part in np.split(first + np.arange(capacity), 10):
            buffer = buffer.add(part)
        held = buffer.get(buffer.index_of(np.arange(capacity))).data
        assert held.tolist() == list(range(first, first + capacity))
        buffer = buffer.clear()


def test_a_cleared_reservoir_starts_afresh():
    def run(key):
        buffer = reservoir(2, key).add(np.arange(100, 150)).clear()
        return buffer.add(np.arange(5)).contents()[0]

    items = np.asarray(jax.jit(jax.vmap(run))(keys(5000)))
    assert items.max() == 4
    assert_every_subset_is_equally_likely(items, 10)


def test_shards_keep_reservoirs_of_their_own():
    buffer = jr.sharded(jr.item_buffer, 0, 2000, mesh=make_mesh((2,)), evict="reservoir", key=KEY)
    first, second = np.reshape(held(buffer.add(np.arange(8000) % 4000)), (2, 1000))
    assert len(np.intersect1d(first, second)) == pytest.approx(250, abs=50)  # 4 standard errors


@pytest.mark.parametrize("offered", [2**31 - 2**19, 2**32 - 2**19, 3 * 2**32])
def test_a_reservoir_past_32_bits(offered):
    n = 2**20
    full = reservoir(n).add(np.full(n, -1))
    buffer = with_counters(full, offers=wide(offered), births=wide(offered)).add(np.arange(n))
    batch = jax.device_get(buffer.get(buffer.index_of(np.arange(n))))
    new = batch.data >= 0
    assert batch.valid.all()
    # Each of the new items is held with probability n / (offered + n), in any slot.
    expected = n * n / (offered + n)
    assert new.sum() == pytest.approx(expected, abs=4 * expected**0.5)
    for place in batch.data[new], np.flatnonzero(new):
        assert_frequencies(place * 4 // n, [0.25] * 4)
    assert (np.asarray(buffer.age(batch.index))[new] == n - 1 - batch.data[new]).all()


def test_the_highest_priorities_stay_and_a_new_item_may_be_the_one_to_go():
    buffer = strongest([5, 1, -4, 3, 2])
    assert held(buffer) == [0, 2, 3]
    assert held(buffer.add(9, priority=2.5)) == [0, 2, 3]
    assert held(buffer.add(9, priority=3.5)) == [0, 2, 9]


def test_among_equals_the_oldest_goes():
    buffer = strongest([1, 1, 2, 1, 1])
    assert held(buffer) == [2, 3, 4]
    assert held(buffer.add(9, priority=1.0)) == [2, 4, 9]


def test_eviction_follows_updates_and_leaves_a_stale_index():
    buffer = strongest([5, 1, 4, 3, 2])
    best = buffer.top(1).index
    buffer = buffer.update_priorities(best, [0.5]).add(9, priority=1.0)
    assert held(buffer) == [2, 3, 9]
    assert not buffer.get(best).valid.any() and buffer.age(best).tolist() == [-1]
    assert held(buffer.update_priorities(best, [99.0]).add(10, priority=2.0)) == [2, 3, 10]


MISTAKES = {
    "evict must be one of": lambda: jr.item_buffer(0, 3, evict="random"),
    "key": lambda: jr.item_buffer(0, 3, evict="reservoir"),
    r"Proportional\(alpha=0\)": lambda: jr.item_buffer(0, 3, evict="lowest_priority"),
    "pop": lambda: reservoir(3).pop(1),
    "peek": lambda: strongest([1] * 5).peek(1),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
