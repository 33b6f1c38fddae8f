"""A refusal names a repair, and the repair works."""

import jax
import numpy as np
import pytest

import jaxreplay as jr

REFUSED = (TypeError, ValueError)
KEY = jax.random.key(0)


def steps(*shape, **fields):
    obs, flags = np.arange(np.prod(shape), dtype=np.float32).reshape(shape), np.zeros(shape, bool)
    return jr.Step(obs, obs, obs, flags, flags).replace(**fields)


def transitions(num_envs=2, autoreset="same_step", **fields):
    return jr.transition_buffer(steps(**fields), 16, num_envs=num_envs, autoreset=autoreset)


def refusal(call, *args, kinds=REFUSED, **kwargs):
    with pytest.raises(kinds) as raised:
        call(*args, **kwargs)
    return str(raised.value)


def test_a_scalar_flag_in_a_batch_is_pointed_to_none():
    assert "truncated=None" in refusal(transitions().add, steps(3, 2, truncated=False))
    assert transitions(truncated=None).add(steps(3, 2, truncated=None)).size == 4


@pytest.mark.parametrize(("example", "given"), [(None, np.ones(2, bool)), (False, None)])
def test_truncated_is_none_in_both_the_example_and_the_data_or_in_neither(example, given):
    message = refusal(transitions(truncated=example).add, steps(2, truncated=given))
    assert "truncated" in message and "template" in message


def test_flat_rows_of_one_environment_are_told_where_the_axis_goes():
    windows = jr.sequence_buffer(steps(), 16, num_envs=1, length=2)
    for buffer in transitions(num_envs=1), windows:
        assert "x[:, None]" in refusal(buffer.add, steps(7))
        assert buffer.add(jax.tree.map(lambda x: x[:, None], steps(7))).size == 6
        assert "x[None]" in refusal(buffer.add, steps())


@pytest.mark.parametrize("flags", [np.zeros(3, bool), {"a": False, "b": False}], ids=type)
@pytest.mark.parametrize("name", ["terminated", "truncated"])
def test_a_flag_for_each_agent_is_pointed_to_the_discount(name, flags):
    assert "Step.discount" in refusal(transitions, **{name: flags})


@pytest.mark.parametrize("obs", [np.asarray, np.ndarray.tolist], ids=["array", "list"])
@pytest.mark.parametrize("in_example", [True, False])
def test_final_obs_on_one_side_only_is_named(in_example, obs):
    one, two = obs(np.zeros(())), obs(np.zeros(2))
    buffer = transitions(obs=one, final_obs=one if in_example else None)
    message = refusal(buffer.add, steps(2, obs=two, final_obs=None if in_example else two))
    assert "final_obs" in message and "template" in message
    assert "numeric array" not in message and "lacks step.obs" not in message


def test_an_unknown_autoreset_mode_leads_to_manual():
    message = refusal(transitions, autoreset="none")
    assert "'manual'" in message and "gym.make" in message
    assert "final_obs" in refusal(transitions, autoreset="manual")


@pytest.mark.parametrize(
    ("theirs", "ours"), [("can_sample", "size >= n"), ("set_priorities", "update_priorities")]
)
def test_the_names_of_flashbax_lead_to_ours(theirs, ours):
    single = jr.item_buffer(0, 4)
    for buffer in single, jr.mixture({"a": single}, {"a": 1}):
        assert ours in refusal(getattr, buffer, theirs, kinds=AttributeError)
        assert not hasattr(buffer, theirs)


def test_experience_leads_to_data():
    batch = jr.item_buffer(0, 4).sample(KEY, 1)
    assert "data" in refusal(getattr, batch, "experience", kinds=AttributeError)


@pytest.mark.parametrize(
    "call",
    [
        lambda buffer: buffer.add(0, pool="a"),
        lambda buffer: jr.add(buffer, 0, pool="a"),
        lambda buffer: buffer.clear(pool="a"),
    ],
    ids=["method", "function", "clear"],
)
def test_a_pool_on_a_plain_buffer_leads_to_mixture(call):
    assert "mixture" in refusal(call, jr.item_buffer(0, 4))


@pytest.mark.parametrize("name", ["pop", "peek", "top"])
def test_a_count_past_any_use_is_refused(name):
    def rows(capacity, count):  # Nothing is allocated, whatever the answer.
        make = lambda: getattr(jr.item_buffer(0, capacity), name)(count)  # noqa: E731
        result = jax.eval_shape(make)
        return (result[1] if name == "pop" else result).valid.size

    assert rows(8, 2**20) == 2**20 and rows(2**22, 2**22) == 2**22
    assert "1,048,576" in refusal(rows, 8, 2**30)
    assert "4,194,304" in refusal(rows, 2**22, 2**22 + 1)
