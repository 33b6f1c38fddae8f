"""`episodes` against a plain record of what each environment did, and back into a buffer."""

import collections
import itertools
import types
import warnings

import gymnasium
import h5py
import jax
import numpy as np
import pytest
from PIL import Image

import jaxreplay as jr
from jaxreplay._src.memory import host_table
from jaxreplay._src.moving import moves
from tests.data import formats
from tests.data.formats import FORMATS, held, loaded, wanted
from tests.support.pages import ROOT, python_blocks

ENVS, ROWS, TIME = 2, 20, 7  # TIME steps go into each add.
Kind = collections.namedtuple("Kind", "autoreset final_obs keep_final_obs frame_stack")
KINDS = [
    Kind("next_step", False, False, None),
    Kind("same_step", True, False, 2),
    Kind("manual", True, True, None),
    Kind("same_step", False, False, None),
    Kind("next_step", False, True, 2),
    Kind("manual", True, False, 2),
]
_add = jax.jit(jr.add)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_ROWS", 5)
    monkeypatch.setattr(host_table, "LARGE", 4)


def make(kind=KINDS[0], num_envs=ENVS, rows=ROWS):
    example = jr.Step(0, 0, 0.0, False, False, 0 if kind.final_obs else None, {"x": 0}, 1.0)
    options = {"num_envs": num_envs, "n_step": 2, "gamma": 0.5} | kind._asdict()
    del options["final_obs"]
    return jr.transition_buffer(example, num_envs * rows, **options)


def played(kind, rng, first):
    """An environment's endless steps, each with the rows that it leaves: (obs, flag, is_last)."""
    for start in itertools.count(first, 100):
        n, terminates = rng.integers(1, 9), rng.random() < 0.5
        for obs in range(start, start + n):
            ends = obs == start + n - 1
            flags = ends and terminates, ends and not terminates
            final = obs + 1 if kind.final_obs else None
            step = jr.Step(obs, -obs, obs / 2, *flags, final, {"x": 2 * obs}, obs % 3 / 2)
            has_row = ends and kind.final_obs and (kind.keep_final_obs or not terminates)
            is_last = ends and not has_row and kind.autoreset != "next_step"
            yield step, [(obs, flags[0], is_last)] + [(obs + 1, False, True)] * int(has_row)
        if kind.autoreset == "next_step":
            dummy = jr.Step(start + n, 0, 9.0, False, False, None, {"x": 0}, 1.0)
            yield dummy, [(start + n, False, True)]


class Run:
    def __init__(self, kind, seed, num_envs=ENVS):
        rng = np.random.default_rng(seed)
        self.kind, self.rows = kind, [[] for _ in range(num_envs)]
        self.envs = [played(kind, rng, 10_000 * i + 100) for i in range(num_envs)]

    def steps(self):
        steps = []
        for _, (env, rows) in itertools.product(
            range(TIME), zip(self.envs, self.rows, strict=True)
        ):
            step, new = next(env)
            steps.append(step), rows.extend(new)
        return jax.tree.map(lambda *x: np.reshape(x, (TIME, -1)), *steps)

    def episodes(self, whole_only):
        """(observations, whether it terminates) of each."""
        found, kind = [], self.kind
        for rows in self.rows:
            for i, (_, own) in enumerate(itertools.groupby(rows[-ROWS:], lambda x: x[0] // 100)):
                obs, flags, lasts = map(list, zip(*own, strict=True))
                if flags[-1] and (lasts[-1] or not kind.keep_final_obs):
                    obs, flags, lasts = [*obs, obs[-1]], [*flags, False], [True]
                has_start = obs[0] % 100 == 0
                if not kind.frame_stack and i == 0 and len(rows) > ROWS:
                    has_start = False  # That cannot be known without the depths of stacks.
                is_wanted = has_start and lasts[-1] if whole_only else True
                if len(obs) > 1 and is_wanted and (has_start or not kind.frame_stack):
                    found.append((obs, bool(flags[-2])))
        return found


def summary(episodes):
    found = []
    for episode in episodes:
        obs, ends = episode["observations"], episode["terminations"] | episode["truncations"]
        steps = obs[:-1]
        assert (episode["actions"] == -steps).all() and (episode["rewards"] == steps / 2).all()
        assert (episode["extras"]["x"] == 2 * steps).all()
        assert (episode["discounts"] == steps % 3 / 2).all()
        assert ends.tolist() == [False] * (len(steps) - 1) + [True]
        assert episode["terminations"][-1] != episode["truncations"][-1]
        found.append((obs.tolist(), bool(episode["terminations"][-1])))
    return found


@pytest.mark.portable
@pytest.mark.parametrize(
    "kind", [*KINDS[:2], *(pytest.param(x, marks=pytest.mark.slow) for x in KINDS[2:])]
)
def test_random_buffers_go_out_and_come_back(kind):
    options = {"layout": "episodes", "capacity": 64, "frame_stack": kind.frame_stack}
    options |= {"keep_final_obs": kind.keep_final_obs}
    for seed in range(4):
        run, buffer = Run(kind, seed), make(kind)
        assert list(jr.episodes(buffer)) == []
        for _ in range(8):
            buffer = _add(buffer, run.steps())
            for whole_only in False, True:
                assert summary(jr.episodes(buffer, whole_only=whole_only)) == run.episodes(
                    whole_only
                )
        whole = {obs[0] // 100 for obs, _ in run.episodes(True)}
        same = [x for x in held(buffer) if -x[1] // 100 in whole]
        back = loaded(jr.episodes(buffer, whole_only=True), **options)
        assert sorted(back) == sorted(same) and len(same) > 5


@pytest.mark.parametrize("store", ["host", "device", "compressed", "files"])
@pytest.mark.first_is_quick
def test_a_memory_its_pools_and_its_checkpoint(store, tmp_path):
    def pools():
        return jr.mixture({"a": make(), "b": make()}, {"a": 1, "b": 1})

    memory = jr.ReplayMemory(pools, store=tmp_path / "store" if store == "files" else store)
    run = Run(KINDS[0], 0)
    for _ in range(5):
        memory.add(run.steps(), pool="b")
    memory.save(tmp_path / "saved")
    for source in memory, tmp_path / "saved":
        assert summary(jr.episodes(source, pool="b")) == run.episodes(False)
        assert list(jr.episodes(source, pool="a")) == []
        with pytest.raises(ValueError, match="pool must be one of"):
            jr.episodes(source)

    # Steps that come meanwhile overwrite what was to come next.
    found = []
    for episode in jr.episodes(memory, pool="b"):
        found += summary([episode])
        for _ in range(2):
            memory.add(run.steps(), pool="b")
    assert len({obs[0] // 100 for obs, _ in found}) == len(found) >= 2
    assert all(np.diff(obs).tolist()[:-1] == [1] * (len(obs) - 2) for obs, _ in found)
    assert all(obs[-1] - obs[-2] in (0, 1) for obs, _ in found)
    begun = jr.episodes(memory, pool="b")
    next(begun), memory.load(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="changed the memory"):
        list(begun)


@pytest.mark.slow
def test_shards_and_their_checkpoint(tmp_path):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    example, options = jr.Step(0, 0, 0.0, False, False, None, {"x": 0}, 1.0), {"n_step": 2}
    buffer = jr.sharded(
        jr.transition_buffer, example, 80, mesh=mesh, num_envs=4, autoreset="next_step", **options
    )
    run = Run(KINDS[0], 1, 4)
    for _ in range(4):
        buffer = buffer.add(run.steps())
    jr.save(tmp_path, buffer)
    assert summary(jr.episodes(buffer)) == summary(jr.episodes(tmp_path)) == run.episodes(False)


@pytest.mark.parametrize("length", [3, 1])
@pytest.mark.first_is_quick
def test_sequences_come_as_the_users_own_steps(length):
    Own = collections.namedtuple("Own", "t done key")
    t, keys = np.arange(15)[:, None], jax.random.split(jax.random.key(0), (15, 1))
    example = Own(0, False, jax.random.key(0))
    buffer = jr.sequence_buffer(example, 12, num_envs=1, length=length, episode_end="done")
    buffer = buffer.add(Own(t, np.isin(t, [4, 5, 12]), keys))
    found = list(jr.episodes(buffer))
    assert [x.t.tolist() for x in found] == [[3, 4], [5], [*range(6, 13)], [13, 14]]
    assert all((x.key == keys[x.t, 0]).all() for x in found)
    assert [x.t[0] for x in jr.episodes(buffer, whole_only=True)] == [5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("path", ["format1/transitions", "format2/transitions"])
def test_checkpoints_of_earlier_releases(path):
    path = ROOT / "tests/checkpoints" / path
    saved, own = list(jr.episodes(path)), list(jr.episodes(jr.load(path)))
    assert saved
    jax.tree.map(np.testing.assert_array_equal, saved, own)


def test_any_pytree_comes_back():
    Obs = collections.namedtuple("Obs", "x parts")
    t = np.arange(1, 4)[:, None]
    team = np.stack([t, -t], -1) / 4
    steps = jr.Step(Obs(t, [t, 2 * t]), {"a": t}, team, t == 3, None, None, (t,), team)
    example = jax.tree.map(lambda x: x[0, 0], steps)
    options = {"num_envs": 1, "autoreset": "same_step"}
    memory, other = (jr.ReplayMemory(jr.transition_buffer, example, 8, **options) for _ in "ab")
    memory.add(steps)
    jr.from_dataset(jr.episodes(memory), layout="episodes", into=other)
    (episode,), (again,) = jr.episodes(memory), jr.episodes(other)
    assert episode["observations"].parts[1].tolist() == [2, 4, 6, 6]
    jax.tree.map(np.testing.assert_array_equal, episode, again)


def test_what_has_no_episodes_is_refused_at_the_call():
    for source, message in [
        (jr.item_buffer(0, 4), "contents"),
        (jr.sequence_buffer(0, 4, num_envs=1, length=2), "episode_end"),
        (jax.tree.map(lambda x: x[None], make()), "stack of buffers"),
        ({}, "got dict"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jr.episodes(source)


@pytest.mark.parametrize("store", ["host", None, "device", "compressed", "files"])
@pytest.mark.first_is_quick
def test_map_data_leaves_no_old_reward_in_any_later_return(store, tmp_path, caplog):
    def relabel(steps, shift):
        return {"reward": shift - steps.action, "extras": {"x": steps.obs[:, -1]}}

    kind = KINDS[1]
    own = jr.ReplayMemory(make, kind, store=tmp_path if store == "files" else store or "device")
    run, right = Run(kind, 0), make(kind)
    for turn in range(5):
        steps = run.steps()
        new = steps.replace(reward=1.0 - steps.action, extras={"x": steps.obs})
        own.add(steps if turn < 4 else new)
        right = _add(right, new)
        if turn == 3 and store:
            own.map_data(relabel, 7.0)
            with jax.log_compiles():
                own.map_data(relabel, 1.0)
            assert "Compiling" not in caplog.text
        elif turn == 3:
            own = jr.ReplayMemory(jax.jit(lambda x: x.map_data(relabel, 1.0)), own.snapshot())
    assert held(own.snapshot()) == held(right)
    jax.tree.map(np.testing.assert_array_equal, *(list(jr.episodes(x)) for x in (own, right)))


def manual(name):
    """A function that the manual defines."""
    names = {"np": np, "jaxreplay": jr}
    (block,) = [x for x in python_blocks(ROOT / "docs/load_data.md") if f"def {name}(" in x]
    exec(block, names)
    return names[name]


EPISODES = formats.random_episodes(0)


def test_the_manual_reads_d3rlpy_2(tmp_path):
    with h5py.File(tmp_path / "set.h5", "w") as file:
        file.update({"num_episodes": len(EPISODES), "version": "2.1"})
        for i, e in enumerate(EPISODES):
            own = formats.steps(e) | {"rewards": e.reward[:, None], "terminated": e.terminates}
            file.update({f"{name}_{i}": x for name, x in own.items()})
        found = loaded(manual("d3rlpy_episodes")(file), layout="episodes")
    assert found == wanted(EPISODES, FORMATS["d4rl without next"])


def test_the_manual_reads_lerobots_video():
    class Frames(list):
        pass

    camera, table = "observation.images.top", FORMATS["lerobot"].write(EPISODES)
    video = np.random.default_rng(0).integers(0, 256, (len(table["action"]), 3, 20, 20))
    table |= {camera: np.float32(video / 255), "task": ["lift"] * len(video)}
    dataset = Frames(dict(zip(table, x, strict=True)) for x in zip(*table.values(), strict=True))
    bounds = itertools.pairwise(np.cumsum([0, *(len(e.action) for e in EPISODES)]))
    listed = [{"dataset_from_index": a, "dataset_to_index": b} for a, b in bounds]
    dataset.meta = types.SimpleNamespace(episodes=listed, camera_keys=[camera])
    buffer = jr.from_dataset(manual("lerobot_episodes")(dataset), layout="lerobot", capacity=48)
    frames = [x["observations"]["images.top"][:-1] for x in jr.episodes(buffer)]
    assert len(frames) == len(EPISODES) and frames[0].dtype == np.uint8
    assert (np.concatenate(frames) == video.transpose(0, 2, 3, 1)).all()


def test_the_manual_exports_to_minari_and_as_a_gif(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    buffer = jr.from_dataset(FORMATS["d4rl"].write(EPISODES), capacity=48, n_step=2, gamma=0.5)
    with warnings.catch_warnings(action="ignore"):  # about absent metadata
        dataset = manual("to_minari")(buffer, "own-v0", gymnasium.make("MountainCar-v0"))
    assert loaded(dataset) == wanted(EPISODES, FORMATS["d4rl"])
    frames = np.uint8(np.arange(3)[:, None, None, None] * np.full((4, 4, 3), 100))
    manual("to_gif")({"observations": frames}, tmp_path / "episode.gif")
    assert Image.open(tmp_path / "episode.gif").n_frames == 3
