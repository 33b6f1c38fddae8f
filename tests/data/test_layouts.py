"""Each layout, in files as its library writes them, against a plain loop over the episodes."""

import pickle
import types
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import jaxreplay as jr
from jaxreplay._src.data import survey
from jaxreplay._src.moving import moves
from tests.data.test_datasets import EPISODES, d4rl, everything, observed, transitions, wanted


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_BYTES", 200)
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)


def jaxrl(done="dones"):
    data = d4rl()
    terminals, timeouts = data.pop("terminals"), data.pop("timeouts")
    return data | {"masks": 1.0 - terminals, done: np.float32(terminals | timeouts)}


def episodes(spare=1, next_obs=False):
    for i, (n, end) in enumerate(EPISODES):
        ids = 100 * i + np.arange(n)
        episode = {"observations": observed(100 * i + np.arange(n + spare)), "actions": ids}
        episode |= {"rewards": ids, "terminals": (ids == ids[-1]) & (end in ("terminated", "both"))}
        yield episode | ({"next_observations": observed(ids + 1)} if next_obs else {})


@pytest.mark.parametrize("done", ["dones", "dones_float"])
def test_jaxrl(done):
    data = pickle.loads(pickle.dumps(jaxrl(done)))  # The user unpickles it, and we never do.
    assert transitions(data, layout="jaxrl", n_step=3) == wanted(3)
    for layout in "d4rl", "ogbench":
        with pytest.raises(ValueError, match="layout='jaxrl'"):
            jr.from_dataset(data, layout=layout)


def test_jaxrl_by_hand():
    obs = np.array([1, 2, 11, 12])
    data = {"observations": obs, "next_observations": obs + 1, "actions": obs}
    data |= {"rewards": [1, 2, 4, 8], "masks": [1, 0, 1, 1], "dones": [0, 1, 0, 1]}
    t = everything(jr.from_dataset(data, layout="jaxrl", n_step=2, gamma=0.5))
    assert (t.reward.tolist(), t.discount.tolist()) == ([2, 2, 8, 8], [0, 0, 0.25, 0.5])


def test_d3rlpy(tmp_path):
    data = d4rl(["next_observations"])
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file["episode_terminals"] = np.float32(data.pop("timeouts") | data["terminals"])
        file.update(data | {"discrete_action": True, "version": "1.0"})
        with pytest.raises(ValueError) as error:
            jr.from_dataset(file)
        assert error.match(
            r"Its columns are .*'version'.*columns={'timeouts': 'episode_terminals'}"
        )
        assert "ogbench" not in str(error.value) and "all false" not in str(error.value)
        columns = {"timeouts": "episode_terminals"}
        assert transitions(file, columns=columns, n_step=3) == wanted(3, finals=False)

    def as_object(episode):
        return types.SimpleNamespace(terminated=episode.pop("terminals")[-1], **episode)

    objects = list(map(as_object, episodes(spare=0)))
    options = {"layout": "episodes", "columns": {"terminals": "terminated"}}
    assert transitions(objects, **options) == wanted(finals=False)


@pytest.mark.parametrize(("spare", "next_obs"), [(1, False), (0, True), (0, False)])
def test_episodes_in_a_list_or_a_file(spare, next_obs, tmp_path):
    own, right = list(episodes(spare, next_obs)), wanted(3, finals=spare or next_obs)
    empty = {name: x[: spare * (name == "observations")] for name, x in own[0].items()}
    assert transitions([empty, *own], layout="episodes", n_step=3) == right
    with h5py.File(tmp_path / "set.h5", "w") as file:
        for i, episode in enumerate(own):  # HDF5 lists "demo_10" before "demo_5".
            file.create_group(f"demo_{5 * i}").update(episode)
        assert transitions(file, layout="episodes", n_step=3) == right


def test_robomimic(tmp_path):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        file["mask/train"] = [b"demo_0"]
        for name, obs in ("demo_0", np.arange(1.0, 5)), ("demo_1", np.arange(11.0, 14)):
            own = {"obs/x": obs, "next_obs/x": obs + 1, "dones": np.int64(obs >= obs[-2])}
            file.create_group(f"data/{name}").update(own | {"actions": obs, "rewards": obs})
        with pytest.raises(ValueError, match=r"'data' holds the episodes.*layout='episodes'"):
            jr.from_dataset(file)
        with pytest.raises(ValueError, match=r"columns={'observations': 'obs'}"):
            jr.from_dataset(file["data"], layout="episodes")
        options = {"layout": "episodes", "columns": {"observations": "obs"}, "frame_stack": 2}
        with pytest.raises(ValueError, match="'terminals': 'dones'"):
            jr.from_dataset(file["data"], **options)
        options["columns"] |= {"next_observations": "next_obs", "terminals": "dones"}
        t = everything(jr.from_dataset(file["data"], gamma=0.5, **options))
    assert t.obs["x"].tolist() == [[0, 1], [1, 2], [2, 3], [3, 4], [0, 11], [11, 12], [12, 13]]
    assert t.discount.tolist() == [0.5, 0.5, 0, 0, 0.5, 0, 0]


def test_timeouts_show_that_terminals_are_not_ogbenchs():
    with pytest.raises(ValueError, match=r"has 'timeouts'.*layout='d4rl'"):
        jr.from_dataset(d4rl(), layout="ogbench")


def test_columns_picks_the_leaves_of_a_minari_set_that_are_no_text(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    spaces = gymnasium.spaces

    def buffer(episode):
        n, ends = len(episode["rewards"]), episode["terminals"]
        obs = {"image": episode["observations"], "mission": ["go"] * (n + 1)}
        own = {name: episode[name] for name in ("actions", "rewards")}
        return EpisodeBuffer(observations=obs, terminations=ends, truncations=ends & False, **own)

    with warnings.catch_warnings(action="ignore"):
        data = minari.create_dataset_from_buffers(
            "grid-v0",
            list(map(buffer, episodes())),
            observation_space=spaces.Dict(image=spaces.Box(0, 999, (2,)), mission=spaces.Text(9)),
            action_space=spaces.Discrete(999),
        )
    with pytest.raises(TypeError, match=r"observations.mission holds strings.*columns="):
        jr.from_dataset(data)
    assert transitions(data, columns={"observations": {"image": "observations/image"}}) == wanted()


def spoiled(name, change):
    own = list(episodes())
    own[2][name] = change(own[2][name])
    return own


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (d4rl(), {"columns": {"timeouts": "limits"}}, "no 'limits'.*Its columns are"),
        (d4rl(), {"columns": {"obs": "observations"}}, "'obs' is none of"),
        (d4rl(), {"columns": {"timeouts": np.ones(26)}}, "must name columns"),
        (d4rl(), {"layout": "episodes"}, "is a single table.*layout='d4rl'"),
        (d4rl(), {"pool": "demos"}, "into="),
        (list(episodes()), {}, "layout='episodes'"),
        ([], {"layout": "episodes"}, "no steps"),
        (
            spoiled("actions", lambda x: x[1:]),
            {"layout": "episodes"},
            "episode 2 has 8 rows of obs",
        ),
        (spoiled("observations", lambda x: x[:, :1]), {"layout": "episodes"}, "episodes before it"),
    ],
)
def test_faulty_arguments_and_episodes_are_refused(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jr.from_dataset(data, **options)
