"""`from_dataset`, on episodes that are written out in each layout."""

import warnings

import gymnasium
import h5py
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

import jaxreplay as jr
from jaxreplay._src.data import reader
from jaxreplay._src.moving import moves
from tests.support.draws import KEY

# Lengths, and how each episode ends. An observation's first number is its id.
EPISODES = [(5, "terminated"), (1, "truncated"), (7, "truncated"), (1, "terminated")]
EPISODES += [(4, "both"), (2, "truncated"), (6, "unfinished")]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_BYTES", 200)
    monkeypatch.setattr(reader, "_COMPARED_BYTES", 40)


def observed(ids):
    return np.stack([ids, np.ones_like(ids)], -1).astype(np.float32)


def d4rl(without=()):
    ids = np.concatenate([100 * i + np.arange(n) for i, (n, _) in enumerate(EPISODES)])
    ends = np.concatenate([[""] * (n - 1) + [end] for n, end in EPISODES])
    data = {
        "observations": observed(ids),
        "next_observations": observed(ids + 1),
        "actions": ids.astype(np.int32),
        "rewards": ids.astype(np.float32),
        "terminals": np.isin(ends, ["terminated", "both"]),
        "timeouts": np.isin(ends, ["truncated", "both"]),
    }
    return {name: x for name, x in data.items() if name not in without}


def wanted(n_step=1, finals=True, terminations=True, keep_final_obs=False):
    """(obs, reward, discount, next_obs) with gamma 0.5, from the episodes alone."""
    found = []
    for i, (n, end) in enumerate(EPISODES):
        terminates = terminations and end in ("terminated", "both")
        n -= not (finals or terminates)
        for t in range(n):
            m = min(n_step, n - t)
            over = terminates and t + m == n
            reward = sum(0.5**k * (100 * i + t + k) for k in range(m))
            after = 100 * i + t + m - (over and not keep_final_obs)
            found.append((100 * i + t, reward, 0 if over else 0.5**m, after))
    return found


def everything(buffer):
    batch = jax.device_get(buffer.get(buffer.index_of(np.arange(buffer.capacity))))
    return jax.tree.map(lambda x: x[batch.valid], batch.data)


def transitions(data, **options):
    t = everything(jr.from_dataset(data, gamma=0.5, **options))
    obs, next_obs = (jax.tree.leaves(x)[0][:, 0].tolist() for x in (t.obs, t.next_obs))
    assert t.action.tolist() == obs and t.reward.dtype == np.float32
    return list(zip(obs, t.reward.tolist(), t.discount.tolist(), next_obs, strict=True))


@pytest.mark.portable
@pytest.mark.parametrize("without", [(), ("timeouts",), ("next_observations",)])
def test_d4rl_gives_the_transitions_that_the_data_holds(without):
    finals = "next_observations" not in without
    assert transitions(d4rl(without), n_step=3) == wanted(3, finals)


def changed(change, *names):
    return lambda data: data | {name: change(data[name]) for name in names or data}


FLAGS, OBS = ("terminals", "timeouts"), ("observations", "next_observations")
FORMS = {
    "float64": changed(np.float64, *OBS, "rewards"),
    "float64 beside float32": changed(lambda x: np.float64(x) + 1e-9, "next_observations"),
    "int64": changed(np.int64, "actions", "rewards", *FLAGS),
    "float flags": changed(np.float32, *FLAGS),
    "columns": changed(lambda x: x[:, None], "rewards", *FLAGS),
    "lists": changed(np.ndarray.tolist),
    "jax": changed(jnp.asarray),
    "big-endian": changed(lambda x: x.astype(">f8"), *OBS, "rewards", *FLAGS),
    "fortran": changed(np.asfortranarray),
    "nan": changed(lambda x: x * [1, np.nan], *OBS),
    "dict": changed(lambda x: {"a": x, "b": {"c": x[:, 1]}}, *OBS),
    "a dict for each step": changed(lambda x: [{"a": y} for y in x], *OBS),
    "tuple": changed(lambda x: (x, x[:, 1]), *OBS),
    "further columns": lambda data: data | {"metadata/algorithm": "SAC", "infos": {"a": [1]}},
}


@pytest.mark.parametrize("form", FORMS)
def test_data_as_people_have_it_gives_the_same(form):
    assert transitions(FORMS[form](d4rl()), n_step=3) == wanted(3)


def test_files_and_their_groups(tmp_path):
    data = {f"{k}/x" if k in OBS else k: x for k, x in d4rl().items()}
    data |= {"infos/qpos": data["rewards"] + 0.5, "metadata/algorithm": "SAC"}
    np.savez(tmp_path / "data.npz", **data)
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.update(data)
    with h5py.File(tmp_path / "data.hdf5") as file, np.load(tmp_path / "data.npz") as archive:
        for opened in (data, file, archive):
            assert transitions(opened) == wanted()
            t = everything(jr.from_dataset(opened, extras=["infos/qpos", "infos"]))
            assert t.extras.keys() == {"infos/qpos", "infos"}
            assert (t.extras["infos/qpos"] == t.obs["x"][:, 0] + 0.5).all()
            assert (t.extras["infos"]["qpos"] == t.extras["infos/qpos"]).all()


def test_a_jump_ends_an_episode_without_any_flag():
    data = {"observations": [0, 1, 10, 11], "next_observations": [1, 2, 11, 12]}
    data |= dict.fromkeys(["actions", "rewards", "terminals"], (np.zeros(4, int)))
    for flags in ({}, {"timeouts": np.zeros(4)}):
        t = everything(jr.from_dataset(data | flags))
        assert (t.obs.tolist(), t.next_obs.tolist()) == ([0, 1, 10, 11], [1, 2, 11, 12])


def test_a_data_set_that_just_fits_is_kept_whole_or_refused():
    t = np.arange(873)
    data = {"observations": t, "next_observations": t + 1, "actions": t, "rewards": t}
    data |= {"terminals": t == 872, "timeouts": t % 80 == 79}
    with pytest.raises(ValueError, match=r"capacity 873 is too small.*at least 883"):
        jr.from_dataset(data, capacity=873)
    buffer = jr.from_dataset(data, capacity=883)
    assert (buffer.size, buffer.added) == (873, 873)


def test_options_reach_the_buffer_and_it_mixes_with_an_online_one():
    assert transitions(d4rl(), keep_final_obs=True) == wanted(keep_final_obs=True)
    one = {name: x[:1] for name, x in d4rl().items()}
    offline = jr.from_dataset(one, n_step=5, frame_stack=4, sampler=jr.Proportional())
    example = jr.Step(np.zeros(2), 0, 0.0, False, False)
    online = jr.transition_buffer(example, 40, num_envs=4, autoreset="next_step", frame_stack=4)
    batch = jr.mixture({"a": offline, "b": online}, {"a": 1, "b": 1}).sample(KEY, 2)
    assert batch.valid.all() and batch.data.next_obs[0, 1].tolist() == [0, 0, 1, 1]


def ogbench(form):
    """A trajectory of the files has a last row that holds only an observation."""
    ids = np.concatenate([100 * i + np.arange(n + 1) for i, (n, _) in enumerate(EPISODES)])
    last = np.append(np.diff(ids) != 1, True)
    data = {"observations": observed(ids), "actions": ids, "rewards": ids, "terminals": last}
    before_last = np.append(last[1:], True)
    if form == "compact":
        return data | {"terminals": np.float32(last | before_last), "valids": np.float32(~last)}
    if form == "regular":
        data |= {"terminals": np.float32(before_last), "next_observations": observed(ids + 1)}
        return {name: x[~last] for name, x in data.items()}
    return data


@pytest.mark.parametrize("form", ["file", "compact", "regular"])
def test_ogbench_trajectories_are_truncated_and_masks_stop_returns(form):
    data, truncated = ogbench(form), wanted(2, terminations=False)
    assert transitions(data, layout="ogbench", n_step=2) == truncated
    masked = data | {"masks": np.float32(data["actions"] != 202)}
    truncated[7:9] = (201, 201 + 101, 0, 203), (202, 202, 0, 204)
    assert transitions(masked, layout="ogbench", n_step=2) == truncated
    del data["rewards"]
    assert not everything(jr.from_dataset(data, layout="ogbench")).reward.any()


@pytest.fixture
def minari_set(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = []
    for i, (n, end) in enumerate(EPISODES):
        ids, last = 100 * i + np.arange(n + 1), np.arange(n) == n - 1
        episodes.append(
            EpisodeBuffer(
                observations={"x": np.float64(observed(ids))},
                actions=ids[:-1],
                rewards=ids[:-1].astype(np.float64),
                terminations=last & (end in ("terminated", "both")),
                truncations=last & (end in ("truncated", "both")),
                infos={"reached": ids},
            )
        )
    spaces = gymnasium.spaces
    with warnings.catch_warnings(action="ignore"):  # about absent metadata
        return minari.create_dataset_from_buffers(
            "test/episodes-v0",
            episodes,
            observation_space=spaces.Dict(x=spaces.Box(0, 999, (2,), np.float64)),
            action_space=spaces.Discrete(999),
        )


@pytest.mark.portable
def test_minari(minari_set):
    assert transitions(minari_set, n_step=3) == wanted(3)
    assert transitions(minari_set, keep_final_obs=True) == wanted(keep_final_obs=True)
    t = everything(jr.from_dataset(minari_set, extras="reached", capacity=30))
    assert (t.extras["reached"] == t.action + 1).all() and len(t.action) == 26
    assert jr.from_dataset(minari_set.filter_episodes(lambda x: len(x) == 1)).size == 2
    with pytest.raises(ValueError, match="at least 30"):
        jr.from_dataset(minari_set, capacity=29)
    with pytest.raises(ValueError, match=r"no 'qpos'.*\['reached'\]"):
        jr.from_dataset(minari_set, extras=["qpos"])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (d4rl(["timeouts", "next_observations"]), {}, "neither 'timeouts' nor 'next_observations'"),
        (d4rl(["rewards"]), {}, "no 'rewards'. Its columns are"),
        (d4rl(), {"extras": ["infos"]}, "no 'infos'"),
        (d4rl(["next_observations"]), {"keep_final_obs": True}, "no 'next_observations'"),
        (d4rl(), {"num_envs": 2}, "num_envs=1.*transfer"),
        (d4rl(), {"layout": "csv"}, "layout"),
        (ogbench("compact"), {}, "layout='ogbench'"),
        ({k: v for k, v in ogbench("file").items() if k != "rewards"}, {}, "layout='ogbench'"),
        (changed(lambda x: x[1:], "actions")(d4rl()), {}, "26 rows of obs.*for 25"),
        (changed(lambda x: x[:0])(d4rl()), {}, "no steps"),
        (changed(lambda x: x * 0.5, "terminals")(d4rl()), {}, "terminals: expected flags.*0.5"),
        (changed(lambda x: np.stack([x, x], 1), "timeouts")(d4rl()), {}, "one flag for each step"),
        (changed(lambda x: x[:, :1], OBS[1])(d4rl()), {}, "next_observations has shape"),
        (changed(lambda x: {"a": x}, OBS[0])(d4rl()), {}, "lacks next_observations.a"),
        (changed(lambda x: x.astype(str), "actions")(d4rl()), {}, "actions holds strings"),
        (changed(lambda x: np.int64(x) << 40, "actions")(d4rl()), {}, "action.*fit int32"),
        ("hopper.hdf5", {}, "h5py.File"),
    ],
)
def test_unclear_data_is_refused(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jr.from_dataset(data, **options)
