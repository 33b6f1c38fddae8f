"""Looking at what a buffer holds, and rewriting it."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from tests.support import rollouts
from tests.support.checks import assert_close
from tests.support.counters import with_counters
from tests.support.draws import KEY
from tests.support.items import LINEAR, holding
from tests.support.meshes import make_mesh


def mixture():
    return jr.mixture({"a": holding([1, 1]), "b": holding([1, 3])}, {"a": 1, "b": 1})


def test_added_counts_masked_rows_outlasts_clear_and_saturates():
    buffer = jr.item_buffer(0, 4).add(np.arange(6), mask=False).clear()
    assert (buffer.added, buffer.added.dtype) == (6, np.int32)
    buffer = with_counters(buffer, added=2**31 - 3).add(np.arange(6))
    assert buffer.added == buffer.add(np.arange(6)).added == 2**31 - 1
    assert jr.mixture({"a": buffer, "b": buffer}, {"a": 1, "b": 1}).added == 2**31 - 1


def test_stats():
    wanted = {
        "size": 4,
        "added": 4,
        "rejected_priorities": 1,
        "effective_size": 20**2 / (2**2 + 4**2 + 7**2 + 7**2),
        "drawn_age": (2 * 3 + 4 * 2 + 7 * 1) / 20,
        "default_priority": 7,
        "mean_priority": 5,
        "max_priority": 7,
    }
    assert_close(holding([2, -4, 7, np.nan]).stats(), wanted)  # the last gets the default, 7
    empty = jr.item_buffer(0, 4, sampler=LINEAR).stats()
    assert empty.pop("default_priority") == 1 and not any(empty.values())


def test_contents_age_and_index_of_after_a_wrap():
    buffer = holding([1] * 6, 4).pop(1)[0]
    items, mask = buffer.contents()
    assert items.shape == (4,) and items[mask].tolist() == [3, 4, 5]
    index = buffer.peek(4).index
    assert buffer.age(index).tolist() == [2, 1, 0, -1]
    assert_close(buffer.index_of(index.slot), index)
    assert buffer.index_of([-1, 4, 2**31 - 1]).slot.tolist() == [-1] * 3


def test_a_rewritten_reward_is_one_steps_and_enters_every_return_that_spans_it():
    buffer = rollouts.holding(rollouts.steps([1, 2, 3, 4], [1, 2, 4, 8]), n_step=2)
    second = rollouts.drawable(buffer).index[1:]
    reward = buffer.ahead(second, [0]).data.reward
    data = rollouts.drawable(buffer.update_data(second, {"reward": 10 * reward})).data
    assert data.reward.tolist() == [11, 22] and data.action.tolist() == [0, 1]


@pytest.mark.parametrize(
    "rows", [1, np.s_[::2], np.array([3, 0]), np.s_[:, None], np.arange(4) > 1]
)
def test_an_index_is_sliced_as_an_array_is(rows):
    memory = mixture()
    batch = memory.sample(KEY, 4)
    assert_close(batch.index[rows], jax.tree.map(lambda x: x[rows], batch.index))
    assert_close(memory.get(batch.index[rows]).data, batch.data[rows])


@pytest.mark.portable
def test_strides_of_a_sharded_index_stay_in_their_shards():
    buffer = jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh((2,))).add(np.arange(8))
    batch = buffer.sample(KEY, 8)
    assert buffer.get(batch.index[1::2]).data.tolist() == batch.data.tolist()[1::2]


def test_every_sampler_is_a_sampler():
    assert all(isinstance(x(), jr.Sampler) for x in (jr.Uniform, jr.Proportional, jr.RankBased))


def rewrite_transitions(values):
    buffer = rollouts.holding(rollouts.steps([1, 2]))
    return buffer.update_data(buffer.top(1).index, values)


MISTAKES = {
    "pools": lambda: mixture().contents(),
    "pool must be one of": lambda: mixture().index_of([0]),
    "slots": lambda: holding([1, 1]).index_of([0.5]),
    "iterate": lambda: list(mixture().top(2).index),
    "obs": lambda: rewrite_transitions({"obs": [5]}),
    "reward": lambda: rewrite_transitions({"reward": 5.0}),
    "mask": lambda: mixture().update_priorities(mixture().top(2).index, [1, 1], mask=[1, 0, 1]),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((TypeError, ValueError), match=message):
        MISTAKES[message]()
