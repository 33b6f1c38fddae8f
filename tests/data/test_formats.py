"""Random episodes in every layout and container; and no column or episode is lost silently."""

import collections
import itertools
import pickle
import types

import h5py
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr

import jaxreplay as jr
from jaxreplay._src.data import survey
from jaxreplay._src.moving import moves
from tests.data import formats
from tests.data.formats import FORMATS, advice, held, loaded, random_episodes, wanted
from tests.data.test_datasets import everything

EPISODES = random_episodes(0)


def in_group(group, data):
    for name, x in data.items():
        if isinstance(x, dict):
            in_group(group.create_group(name), x)
        else:
            group[name] = x
    return group


def by_name(data):
    """Names that sort wrongly as text."""
    return data if isinstance(data, dict) else {f"demo_{4 * i}": x for i, x in enumerate(data)}


def each(convert):
    """`convert` for every table whose columns have one length."""

    def one(table):
        return convert(table) if len(set(map(len, table.values()))) == 1 else table

    return lambda data, _: one(data) if isinstance(data, dict) else list(map(one, data))


def records(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def structured(table):
    dtype = [(name, x.dtype, x.shape[1:]) for name, x in table.items()]
    return np.array(list(zip(*table.values(), strict=True)), dtype)


def in_npz(data, folder):
    def one(i, table):
        np.savez(folder / f"{i}.npz", **table)
        return np.load(folder / f"{i}.npz")

    return one(0, data) if isinstance(data, dict) else list(itertools.starmap(one, enumerate(data)))


def in_npy(data, folder):
    np.save(folder / "data.npy", data)
    return np.load(folder / "data.npy", allow_pickle=True)


class Stream:
    """It can be iterated over again, as a `tf.data.Dataset` can, but not indexed."""

    def __init__(self, items):
        self.items, self.passes = items, 0

    def __iter__(self):
        self.passes += 1
        return iter(self.items)


def series(make):
    return lambda data, _: data if isinstance(data, dict) else make(data)


CONTAINERS = {
    "plain": lambda data, _: data,
    "lists": lambda data, _: jax.tree.map(np.ndarray.tolist, data),
    "pandas": each(lambda x: pd.DataFrame(records(x)).rename(index=lambda i: 9 - i)),
    "arrow": each(lambda x: pa.table({name: y.tolist() for name, y in x.items()})),
    "records": each(lambda x: pickle.loads(pickle.dumps(records(x)))),
    "structured": each(structured),
    "npz": in_npz,
    "npy": in_npy,
    "hdf5": lambda data, to: in_group(h5py.File(to / "data.h5", "w"), by_name(data)),
    "zarr": lambda data, _: in_group(zarr.group(), by_name(data)),
    "generator": series(iter),
    "stream": series(Stream),
    "objects": series(lambda data: by_name([types.SimpleNamespace(**x) for x in data])),
    "steps": series(lambda data: [{"steps": x, "episode_id": 1} for x in data]),
}


SLOW = "lists", "structured", "npy", "objects", "zarr"


@pytest.mark.parametrize(
    "container", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in CONTAINERS]
)
def test_every_layout_in_every_container(container, tmp_path, monkeypatch):
    for seed, (name, form) in enumerate(FORMATS.items(), 20 * list(CONTAINERS).index(container)):
        monkeypatch.setattr(survey, "_KEPT_BYTES", [0, 10**5, 10**9][seed % 3])
        (folder := tmp_path / name).mkdir()
        episodes = random_episodes(seed)
        data = CONTAINERS[container](form.write(episodes), folder)
        assert loaded(data, layout=form.layout) == wanted(episodes, form), name


def renamed(data, old, new):
    if isinstance(data, list):
        return [renamed(x, old, new) for x in data]
    return {new if name == old else name: x for name, x in data.items()}


def outcomes(data, call, depth=3):
    """What the call gives, or else all that following its errors' advice can give."""
    try:
        return [loaded(data, **call)]
    except ValueError as error:
        calls = [x for x in advice(error).values() if "'...'" not in str(x)] if depth else []
        return [x for more in calls for x in outcomes(data, call | more, depth - 1)]


@pytest.mark.parametrize("name", FORMATS)
def test_a_renamed_column_gives_the_clean_result_or_advice_that_does(name):
    form = FORMATS[name]
    clean, right = form.write(EPISODES), wanted(EPISODES, form)
    for column in form.optional:
        data = renamed(clean, column, "mystery")
        try:
            assert loaded(data, layout=form.layout) == right, column
        except ValueError as error:
            calls = [
                x for x in advice(error).values() if "mystery" in x.get("columns", {}).values()
            ]
            assert any(right in outcomes(data, {"layout": form.layout} | x) for x in calls), error


@pytest.mark.parametrize("name", [x for x in FORMATS if FORMATS[x].layout != "d4rl"])
def test_the_default_layout_reads_other_formats_rightly_or_advises_theirs(name):
    form = FORMATS[name]
    data, right = form.write(EPISODES), wanted(EPISODES, form)
    try:
        assert loaded(data) == right
    except ValueError as error:
        calls = [x for x in advice(error).values() if x.get("layout") == form.layout]
        assert [loaded(data, **x) for x in calls] == [right], error


def refused(data, **options):
    with pytest.raises(ValueError) as error:
        loaded(data, **options)
    return advice(error.value)


def follow(data, condition, **options):
    """The arguments of the one piece of advice whose condition has these words."""
    calls = refused(data, **options)
    (call,) = [x for when, x in calls.items() if condition in when]
    return options | call


DEMOS = {"layout": "demos"}
AS_ADVISED = {"observations": "observation", "actions": "action", "rewards": "reward"}


def test_a_dummy_first_row():
    episode = {"observation": [10, 11, 12, 13], "action": [0, 1, 2, 3], "reward": [0, 1, 2, 4]}
    types = {"is_first": [1, 0, 0, 0], "is_last": [0, 0, 0, 1], "is_terminal": [0, 0, 0, 1]}
    right = [(10, 1, 1, 0.5, 11), (11, 2, 2, 0.5, 12), (12, 3, 4, 0, 12)]
    for more, columns in ({"discount": [1, 1, 1, 0]}, {}), (types, {"terminals": "is_terminal"}):
        data, options = [episode | more], {"layout": "episodes", "columns": AS_ADVISED | columns}
        assert loaded(data, **follow(data, "led to", n_step=1, **options)) == right
        assert loaded(data, **follow(data, "led to", n_step=1, **options | DEMOS)) == right
    dreamer = renamed([episode | types], "observation", "image")
    assert loaded(dreamer, **follow(dreamer, "led to", n_step=1)) == right
    with pytest.raises(ValueError, match="neither 'discount' nor 'is_terminal'"):
        loaded([episode], layout="drq")


@pytest.mark.parametrize("wrap", [dict, records, lambda x: Stream(records(x))])
def test_a_dummy_last_row(wrap):
    data = [{"steps": wrap(formats.rlds(e))} for e in EPISODES]
    calls = refused(data, layout="episodes", columns=AS_ADVISED | {"terminals": "is_terminal"})
    (call,) = [x for x in calls.values() if "layout" in x]
    assert loaded(data, **call) == wanted(EPISODES, FORMATS["rlds"])


def test_open_x_has_a_real_step_in_its_last_row():
    episodes = [e._replace(reward=np.float32(formats.last(e))) for e in EPISODES]

    def write(e):
        end, text = formats.last(e), [b"pick it up"] * len(e.action)
        own = {"observation": {"state": e.obs[:-1], "instruction": text}, "action": e.action}
        own |= {"reward": e.reward, "discount": e.reward * 0 + 1}
        return {"steps": own | {"is_first": end[::-1], "is_last": end, "is_terminal": end}}

    data, call = list(map(write, episodes)), {"layout": "rlds"}
    with pytest.raises(TypeError, match="instruction holds strings") as error:
        loaded(data, **call)
    call |= advice(str(error.value).replace("To keep the other leaves", "If so"))["so"]
    assert loaded(data, **follow(data, "Open X", **call)) == wanted(episodes, FORMATS["demos"])


@pytest.mark.parametrize("name", ["rew", "next.reward"])
def test_no_layout_is_advised_that_would_lose_the_rewards(name):
    data = renamed(formats.flat(formats.d4rl)(EPISODES), "rewards", name)
    del data["timeouts"]
    assert not any("layout" in x for x in refused(data).values())
    assert loaded(data, **follow(data, "rewards")) == wanted(EPISODES, FORMATS["d4rl"])
    assert repr(name) in str(refused(data, layout="ogbench"))


@pytest.mark.parametrize("name", ["Terminals", "next.done", "dones", "masks", "env/is_done"])
def test_a_flag_under_another_name(name):
    data = renamed(FORMATS["robomimic"].write(EPISODES), "terminals", name)
    if name == "masks":
        data = [x | {name: 1 - x[name]} for x in data]
    call = follow(data, "is 0 only" if name == "masks" else "true only", layout="episodes")
    assert loaded(data, **call) == wanted(EPISODES, FORMATS["robomimic"])
    truncated = wanted(EPISODES, FORMATS["robomimic"]._replace(terminates=False))
    for key in name, "terminals", "masks":
        if key == name or name != "masks":
            assert loaded(data, layout="episodes", columns={key: None}) == truncated


def test_rounded_next_observations_in_a_group_of_which_some_leaves_are_picked():
    def write(e):
        obs, after = ({"state": x, "image": x[:, :1] * 0} for x in (e.obs[:-1], e.obs[1:]))
        return formats.steps(e) | {"observations": obs, "new_obs": jax.tree.map(np.float16, after)}

    data, picks = list(map(write, EPISODES)), {"observations": {"state": "observations/state"}}
    call = follow(data, "next observations", layout="episodes", columns=picks)
    assert call["columns"]["next_observations"] == {"state": "new_obs/state"}
    assert loaded(data, **call) == wanted(EPISODES, FORMATS["robomimic"]._replace(terminates=False))


def test_columns_that_could_be_nothing_absent_are_dropped():
    def write(e):
        t, rng = np.arange(len(e.action)), np.random.default_rng(0)
        own = {"unset": t < 0, "infos": {"success": t >= 0}, "step": t, "probs": rng.random(len(t))}
        own |= {"goal": e.obs[:-1] * 0 + 5, "qpos": e.obs[:-1], "task": "lift", "seed": 1}
        return formats.steps(e) | own | {"ragged": [[0] * i for i in t], "chosen": t == 0}

    data, form = (
        list(map(write, EPISODES)),
        FORMATS["robomimic"]._replace(finals=False, terminates=False),
    )
    assert loaded(data, layout="episodes", extras="chosen") == wanted(EPISODES, form)
    assert loaded(data, layout="demos", columns={"chosen": None}) == wanted(
        EPISODES, FORMATS["demos"]
    )


@pytest.mark.parametrize("terminates", [None, True])
def test_shards_are_not_taken_for_episodes(terminates):
    episodes = [e._replace(terminates=terminates or e.terminates) for e in EPISODES]
    data = formats.sharded(formats.flat(formats.d4rl_without_next))(episodes)
    right = wanted(episodes, FORMATS["d4rl without next"])
    assert loaded(data, **follow(data, "D4RL", layout="episodes")) == right


def test_rows_out_of_order():
    obs = np.array([10, 20, 11, 21, 12, 22]) + np.float32(0.1)
    data = {"observations": obs, "next_observations": obs + 1, "actions": [0] * 6}
    data |= {"rewards": [1] * 6, "terminals": [0] * 6}
    for options in {}, {"n_step": 1, "frame_stack": 2}:
        with pytest.raises(ValueError, match=r"5 of 6 rows.*take turns.*shuffled.*rounded"):
            loaded(data, **options)
    assert [x[4] for x in loaded(data, n_step=1)] == np.float32(obs + 1).tolist()
    with pytest.raises(ValueError, match="interleaved or shuffled"):
        loaded(data | {"episode_ids": list("ababab")}, layout="demos")

    episodes = [e._replace(obs=e.obs + np.float32(0.01)) for e in EPISODES]
    data = formats.flat(formats.d4rl)(episodes)
    data["next_observations"] = np.float16(data["next_observations"])
    right = wanted(episodes, FORMATS["d4rl without next"])
    assert loaded(data, **follow(data, "rounded")) == right


def test_single_steps_whose_vectors_have_one_length_are_no_episodes():
    episodes = [e._replace(action=e.obs[:-1], reward=e.reward * 0) for e in EPISODES]
    table = FORMATS["lerobot"].write(episodes)
    del table["next.reward"]
    buffer = jr.from_dataset(records(table), layout="lerobot")
    assert [x[1] for x in held(buffer)] == table["action"].tolist()


def test_large_cells_and_cells_of_several_axes():
    frames = np.random.default_rng(0).integers(0, 255, (3, 20, 20, 3))
    columns = {"observation.images.top": frames.tolist(), "action": [0, 1, 2]}
    table = pa.table(columns | {"episode_index": [0, 0, 1]})
    assert (everything(jr.from_dataset(table, layout="lerobot")).obs["images.top"] == frames).all()


def test_a_scalar_beside_a_files_episodes_and_whole_numbers_in_the_first(tmp_path):
    episodes = [e._replace(obs=e.obs + 0.5 * (i > 0)) for i, e in enumerate(EPISODES)]
    data = FORMATS["minari"].write(episodes)
    data[0]["observations"] = data[0]["observations"].astype(int)
    file = in_group(h5py.File(tmp_path / "data.h5", "w"), by_name(data) | {"total": 9, "env": "x"})
    assert loaded(file, layout="episodes") == wanted(episodes, FORMATS["minari"])
    in_group(file, {"metadata": {"seed": 1}})
    with pytest.raises(ValueError, match="episode 'metadata' has no 'observations'") as error:
        loaded(file, layout="episodes")
    (call,) = [x for when, x in advice(error.value).items() if "no episode" in when]
    assert loaded(file, layout="episodes", **call) == wanted(episodes, FORMATS["minari"])


def memory(capacity=96, num_envs=3, **example):
    step = jr.Step(np.zeros(2), 0, 0.0, False, False, **example)
    options = {"num_envs": num_envs, "autoreset": "next_step", "n_step": 2, "gamma": 0.5}
    return jr.ReplayMemory(jr.transition_buffer, step, capacity, **options)


class Decoded(collections.abc.Sequence):
    def __init__(self, items):
        self.items, self.counts = items, collections.Counter()

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        self.counts[i] += 1
        return self.items[i]


@pytest.mark.parametrize("name", ["robomimic", "d4rl in shards"])
def test_each_episode_is_decoded_at_most_twice(name, monkeypatch):
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)
    monkeypatch.setattr(moves, "CHUNK_ROWS", 3)
    form = FORMATS[name]
    data, stream = Decoded(form.write(EPISODES)), Stream(form.write(EPISODES))
    for source in data, stream:
        filled = jr.from_dataset(source, layout=form.layout, into=memory())
        assert sorted(held(filled.snapshot())) == sorted(wanted(EPISODES, form))
    assert max(data.counts.values()) == stream.passes == 2


def test_a_generator_may_reuse_its_arrays_and_never_overwrites_itself(monkeypatch):
    def episodes(count):
        episode = formats.robomimic(EPISODES[0])
        episode["actions"] = episode["actions"].copy()
        for i in range(count):
            episode["actions"][:] = i
            yield episode

    n = len(EPISODES[0].action)
    actions = [x[1] for x in loaded(episodes(3), layout="episodes")]
    assert actions == np.repeat(range(3), n).tolist()
    with pytest.raises(TypeError, match="capacity= or into="):
        jr.from_dataset(episodes(3), layout="episodes")
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)
    with pytest.raises(ValueError, match="keep_newest=True"):
        loaded(episodes(30), layout="episodes")
    assert max(x[1] for x in loaded(episodes(30), layout="episodes", keep_newest=True)) == 29
    target = memory()
    with pytest.raises(ValueError, match="keep_newest=True"):
        jr.from_dataset(
            Stream([formats.robomimic(EPISODES[0])] * 30), layout="episodes", into=target
        )
    assert target.added == 0


def test_a_memory_gets_zeros_for_absent_extras_and_needs_a_place_for_discounts():
    data = FORMATS["drq"].write(EPISODES)
    with pytest.raises(ValueError, match="discount=True"):
        jr.from_dataset(data, layout="drq", into=memory())
    plain = [e._replace(discount=e.discount * 0 + 1) for e in EPISODES]
    filled = jr.from_dataset(FORMATS["drq"].write(plain), layout="drq", into=memory())
    assert sorted(held(filled.snapshot())) == sorted(wanted(plain, FORMATS["drq"]))
    target = memory(discount=1.0, extras={"cost": 1.0, "action": 1})
    jr.from_dataset(data, layout="drq", extras="action", into=target)
    assert sorted(held(target.snapshot())) == sorted(wanted(EPISODES, FORMATS["drq"]))
    t = target.sample(16).data
    assert not t.extras["cost"].any() and (t.extras["action"] == t.action).all()


def test_a_memory_that_traces_its_constructor_loses_none_of_a_generator():
    data = iter(FORMATS["robomimic"].write(EPISODES))
    options = {"layout": "episodes", "capacity": 48, "n_step": 2, "gamma": 0.5}
    memory = jr.ReplayMemory(lambda: jr.from_dataset(data, **options), store="host")
    assert held(memory.snapshot()) == wanted(EPISODES, FORMATS["robomimic"])


def test_a_discount_that_a_generator_brings_late(monkeypatch):
    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)
    first, *others = FORMATS["minari"].write(EPISODES[::-1])
    first["discounts"] = first["discounts"] * 0 + 1
    assert len(loaded(iter([first, *others]), layout="episodes")) == 20
    del first["discounts"]
    with pytest.raises(ValueError, match="needs 'discounts' in its first episode"):
        loaded(iter([first, *others]), layout="episodes")


def test_an_episode_that_changes_between_two_readings(monkeypatch):
    class Shuffling(Decoded):
        def __getitem__(self, i):
            return super().__getitem__(i if not self.counts[i] else i - 1)

    monkeypatch.setattr(survey, "_KEPT_BYTES", 0)
    data = Shuffling(FORMATS["robomimic"].write(EPISODES))
    with pytest.raises(ValueError, match=r"changed between two readings.*iter\(data\)"):
        loaded(data, layout="episodes")


OFFSETS = formats.with_offsets(EPISODES)


@pytest.mark.parametrize(
    ("data", "layout", "message"),
    [
        (OFFSETS | {"episode_ends": OFFSETS["episode_ends"] - 1}, "demos", "add 1"),
        (formats.flat(formats.steps)(EPISODES), "demos", "where its episodes end.*episode_ids"),
        ([formats.flat(formats.rlds)(EPISODES)], "rlds", "several episodes, by its 'is_first'"),
        (formats.flat(formats.rlds)(EPISODES), "d4rl", "pass a list of their episodes"),
        (formats.drq(EPISODES[0]), "drq", r"such as \[data\]"),
        ([(1, 2, 3)], "jaxrl", "got tuple. Give its parts names"),
        (np.zeros((3, 2)), "d4rl", "must be a table.*got ndarray"),
    ],
)
def test_what_would_be_misread_is_refused(data, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loaded(data, layout=layout)
