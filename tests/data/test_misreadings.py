"""Tables that `from_dataset` could misread: shards, stacked episodes, NaN, and a CSV's columns."""

import re

import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.data import survey
from tests.data.test_datasets import d4rl, everything, transitions, wanted


def shards(data, size):
    rows = len(data["actions"])
    return [{name: x[i : i + size] for name, x in data.items()} for i in range(0, rows, size)]


def advised(data, start, end, **options):
    """What `from_dataset`'s error says to pass, between two patterns, as arguments."""
    with pytest.raises(ValueError) as caught:
        jr.from_dataset(data, **options)
    code = re.search(f"{start}, pass (.*?){end}", str(caught.value))[1]
    return eval(f"f({code})", {"f": lambda *args, **kwargs: (args, kwargs), "data": data})


@pytest.mark.parametrize("finals", [True, False])
@pytest.mark.parametrize("form", [list, iter])
def test_an_episode_goes_on_in_the_next_table(finals, form, monkeypatch):
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0 if finals or form is list else 2**17)
    data = d4rl(["timeouts"] + ["next_observations"] * (not finals))
    data["episode_ids"] = data["actions"] // 100
    assert transitions(form(shards(data, 3)), n_step=3, capacity=40) == wanted(3, finals)


def test_a_demonstration_does_not_terminate_where_its_table_ends(monkeypatch):
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)
    data = d4rl(["timeouts", "terminals", "next_observations"])
    data["episode_ids"] = data["actions"] // 100
    options = {"layout": "demos", "n_step": 3, "capacity": 40}
    assert transitions(shards(data, 3), **options) == transitions(data, **options)


def test_ids_that_may_start_anew_in_each_table():
    t = np.arange(12)
    data = {"observations": t, "actions": t, "rewards": t, "terminals": t == 11}
    tables = shards(data | {"episode_ids": t * 0}, 4)
    _, options = advised(tables, "concatenate.*two episodes", r"\.$")
    assert everything(jr.from_dataset(tables, **options)).obs.tolist() == [
        x for x in t if x not in (3, 7)
    ]
    ids = np.array([0, 0, 0, 0, 0, 0, 1, 1, 0, 0, 1, 1])
    with pytest.raises(ValueError, match="an id of its own"):
        jr.from_dataset(shards(data | {"episode_ids": ids}, 4))


@pytest.mark.parametrize("flags", [{}, {"terminals": np.arange(12).reshape(3, 4) % 4 == 3}])
def test_arrays_of_episodes_by_time_are_told_from_a_teams_steps(flags):
    t = np.arange(12).reshape(3, 4)
    data = {"observations": np.stack([t, t], -1), "actions": t, "rewards": t} | flags
    args, options = advised(data, r"\[episode, time\]", ", and cut", columns={"timeouts": None})
    rewards = everything(jr.from_dataset(*args, **options)).reward
    assert rewards.tolist() == [x for x in range(12) if flags or x % 4 < 3]
    with pytest.raises(ValueError, match=r"\[episode, time\]"):
        jr.from_dataset([data], layout="episodes")
    team = jr.from_dataset(data | {"terminals": [0, 0, 1], "timeouts": [0, 0, 0]})
    assert everything(team).reward.tolist() == t.tolist()


@pytest.mark.parametrize(
    ("name", "value"), [("rewards", np.nan), ("rewards", -np.inf), ("actions", np.nan)]
)
def test_only_a_row_that_is_no_step_may_hold_nan(name, value):
    t = np.arange(6.0)
    data = {"observations": t, "actions": t, "rewards": t, "episode_ids": t // 3}
    data[name] = np.where(t % 3 == 2, value, t)
    _, options = advised(data, "row 2 of.*only an observation", r"\. If", layout="demos")
    found = everything(jr.from_dataset(data, **options, n_step=3, gamma=1.0))
    assert found.reward.tolist() == [1, 1, 7, 4]
    with pytest.raises(ValueError, match=r"row 2 of.*NaN"):  # The next table makes it a step.
        jr.from_dataset(shards(data | {"episode_ids": np.sign(t)}, 3), **options)


def test_a_list_of_names_gives_one_vector():
    data = d4rl(["observations", "next_observations"])
    data |= {"x": data["actions"], "y": np.ones(len(data["actions"]))}
    columns = {"observations": {"state": ["x", "y"]}}
    assert transitions(data, n_step=3, columns=columns) == wanted(3, finals=False)
    obs = everything(jr.from_dataset(data, columns={"observations": ["y", "x"]})).obs
    assert obs[:2].tolist() == [[1, 0], [1, 1]]
