"""Windows that follow episodes, and what is written back to them."""

import jax
import numpy as np
import pytest

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import many, row
from tests.support.items import LINEAR


def rollout(values, ends=()):
    x = np.array(values)[:, None]
    return {"x": x, "state": 0.0 * x, "done": np.isin(x, ends)}


def windows(values, ends=(), priority=None, **options):
    example, options = row(rollout([0]), (0, 0)), {"episode_end": "done", **options}
    buffer = jr.sequence_buffer(example, 20, num_envs=1, **options)
    return buffer.add(rollout(values, ends), priority=priority)


def in_order(buffer):
    top = jax.device_get(buffer.top(int(buffer.size)))
    return row(top, np.argsort(top.data["x"][:, 0]))


def whole_episodes(values, ends, **options):
    return windows(values, ends, length=5, period=5, align="episode", **options)


@pytest.mark.portable
def test_whole_episodes_of_2_and_5_steps():
    batch = in_order(whole_episodes(range(1, 9), ends=[2, 7]))
    assert batch.in_episode.tolist() == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 1]]
    assert batch.data["x"].tolist() == [[1, 2, 0, 0, 0], [3, 4, 5, 6, 7]]


def test_an_open_episode_is_drawn_once_it_is_ended():
    buffer = whole_episodes(range(1, 9), ends=[2, 7]).end_episodes()
    assert in_order(buffer).data["x"][2:].tolist() == [[8, 0, 0, 0, 0]]


def test_no_window_is_only_padding_and_each_has_its_own_probability():
    priority = np.float32([1, 0, 0, 2, 0, 4, 0, 0])[:, None]
    options = {"length": 3, "period": 2, "align": "episode", "sampler": LINEAR}
    buffer = windows(range(1, 9), [4, 7], priority, **options)
    assert in_order(buffer).data["x"].tolist() == [[1, 2, 3], [3, 4, 0], [5, 6, 7], [7, 0, 0]]
    batches, law = many(buffer, 1, 3000, normalize=None), np.array([0, 1, 0, 2, 0, 4, 0, 0]) / 7
    first = batches.data["x"][..., 0]
    assert_frequencies(first, law)
    assert_close((batches.probability, batches.weight), (law[first], 1 / (4 * law[first])))


def test_nothing_is_written_back_to_padding():
    buffer = whole_episodes(range(1, 9), ends=[2, 7])
    buffer = buffer.update_data(in_order(buffer).index[:1], {"state": np.ones((1, 5))})
    assert in_order(buffer).data["state"].tolist() == [[1, 1, 0, 0, 0], [0] * 5]


def test_an_end_without_a_flag_shows_in_episode_starts():
    buffer = windows([1, 2, 3], ends=[1], length=4).end_episodes().add(rollout([11]))
    assert buffer.episode_starts(buffer.top(1).index).tolist() == [[1, 1, 0, 1]]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_burn_in_does_not_overwrite_a_refresh(order):
    buffer = windows(range(6), length=4, period=2)
    index, refreshed = in_order(buffer).index[np.array(order)], np.tile(np.arange(4) >= 2, (2, 1))
    buffer = buffer.update_data(index, {"state": np.float32(refreshed)}, mask=refreshed)
    steps, mask = buffer.contents()
    assert steps["state"][mask].tolist() == [0, 0, 1, 1, 1, 1]


def test_a_mask_may_be_for_whole_windows():
    buffer = windows(range(6), length=4, period=2)
    index = in_order(buffer).index
    steps, mask = buffer.update_data(index, {"state": np.ones((2, 4))}, mask=[0, 1]).contents()
    assert steps["state"][mask].tolist() == [0, 0, 1, 1, 1, 1]


def test_mistakes():
    with pytest.raises(ValueError, match="align must be one of"):
        windows([1], length=2, align="start")
    with pytest.raises(ValueError, match="episode_end"):
        windows([1], length=2, align="episode", episode_end=None)
    buffer = windows([1], length=2, episode_end=None)
    with pytest.raises((TypeError, ValueError), match="episode_end"):
        buffer.episode_starts(buffer.top(1).index)
