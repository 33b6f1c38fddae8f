"""A buffer's settings: as users read them, and as JSON."""

import json

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src import state
from jaxreplay._src.config import BufferConfig
from tests.support.kinds import ALL, SAMPLERS

CONSTRUCTORS = {
    "items": jr.item_buffer,
    "transitions": jr.transition_buffer,
    "sequences": jr.sequence_buffer,
}
PAIRS = [
    ("items", "custom_blend"),
    ("scored", "segments"),
    ("goals", "blend"),
    ("team", "stored"),
    ("dummies", "recent"),
    ("sequences", "distinct"),
]


@pytest.mark.parametrize(("kind", "sampler"), PAIRS)
def test_the_settings_make_the_same_buffer(kind, sampler):
    buffer = ALL[kind].make(SAMPLERS[sampler])
    arguments = dict(buffer.settings)
    again = CONSTRUCTORS[arguments.pop("kind")](**arguments)
    jax.tree.map(np.testing.assert_array_equal, again, buffer)
    with pytest.raises(TypeError):
        buffer.settings["capacity"] = 1


def test_the_settings_of_mixtures_shards_and_abstract_buffers():
    mixed = ALL["mixed_transitions"].make(jr.Proportional()).with_alpha(0.3)
    assert mixed.settings["shares"] == {"odd": 0.75, "even": 0.25}
    assert mixed.settings["pools"]["odd"]["sampler"] == jr.Proportional(0.3)
    assert jax.eval_shape(lambda: mixed).settings["pools"]["odd"]["gamma"] is None
    whole = ALL["sharded_transitions"].make(jr.Recent(3)).settings
    assert [whole[x] for x in ("shards", "num_envs", "capacity", "gamma")] == [2, 4, 36, 0.5]
    assert whole["sampler"] == jr.Recent(3)


@pytest.mark.parametrize(
    ("kind", "sampler"), [*PAIRS, ("mixed_goals", "rank"), ("sharded_sequences", "custom")]
)
def test_json_gives_a_buffer_of_the_same_arrays(kind, sampler):
    buffer = jax.eval_shape(lambda: ALL[kind].make(SAMPLERS[sampler]))
    config = state.config_of(buffer)
    read = BufferConfig.from_json(json.loads(json.dumps(config.to_json())))
    assert read.to_json() == config.to_json()
    assert read == config or "custom" in sampler
    own, again = (
        [(x.shape, x.dtype) for x in jax.tree.leaves(b)] for b in (buffer, state.abstract(read))
    )
    assert own == again


def test_an_option_at_its_default_is_not_stored():
    def config(**options):
        return state.config_of(jr.sequence_buffer(False, 8, num_envs=1, length=2, **options))

    stored = config(episode_end="").to_json()["settings"]
    assert "align" not in stored
    assert config(episode_end="", align="episode").differences(stored) == {
        "align": ("time", "episode")
    }
