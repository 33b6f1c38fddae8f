"""Saving and loading."""

from pathlib import Path
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as jr
from jaxreplay._src import state
from jaxreplay._src.buffers.members import Members
from tests.saving.checkpoint_cases import (
    CASES,
    FIXTURES,
    SAVED,
    abstract,
    future,
    with_history,
)
from tests.saving.processes import run_two
from tests.support.checks import assert_close
from tests.support.draws import KEY, keys, row
from tests.support.items import LINEAR, holding
from tests.support.kinds import SAMPLERS, Transitions, filled
from tests.support.meshes import make_mesh
from tests.support.spellings import enable_x64


@pytest.mark.portable
@pytest.mark.parametrize("name", SAVED)
def test_the_files_of_every_format_still_load(name):
    """This test and its files are a promise to users."""
    path = FIXTURES / name
    seen = future(path.name, jr.load(path, abstract(path.name)))
    with np.load(path.with_suffix(".npz")) as wanted:
        assert_close({key: seen[key] for key in wanted}, dict(wanted))


def test_a_template_that_is_a_bare_array_still_loads():
    """Its one leaf has no path, so the manifest spells it in a way of its own."""
    for like in None, jr.item_buffer(0, 5):
        buffer = jr.load(FIXTURES / "format2_bare_array", like)
        assert buffer.peek(2).data.tolist() == [7, 8]


def test_format_1_counts_the_rows_ever_written_as_added():
    assert jr.load(FIXTURES / "format1" / "items").added == 4 * 3 * 2


def test_format_1_windows_of_one_step_learn_where_episodes_start():
    """Two environments of 4 rows. One took steps 0 to 5, the other 10 to 12; 3 and 12 are ends."""
    buffer = jr.load(FIXTURES / "format1_one_step")
    buffer = buffer.add({"id": np.array([6, 13]), "done": np.zeros(2, bool)})
    index = buffer.index_of(np.arange(8))
    starts = buffer.get(index).data["id"][buffer.episode_starts(index)]
    assert sorted(starts.tolist()) == [4, 10, 13]


# One case for each way in which `load` recomputes floats
RECOMPUTED = "transitions", "mixture", "vmapped", "sharded", "blend", "custom"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.rounding] * (x in RECOMPUTED)) for x in CASES]
)
@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(name, tmp_path):
    kind, _, envs = CASES[name]
    each = (lambda f: jax.vmap(f, (0, 0, None))) if name == "vmapped" else (lambda f: f)

    @jax.jit
    @each
    def learn(buffer, index, key):
        """Updates the batch of the step before, so that an index from before the save is used."""
        buffer = buffer.update_priorities(index, index.slot % 3 + 0.1)
        return buffer, buffer.sample(key, 4)

    def run(buffer, index, seed):
        batches = []
        for key in keys(4, seed):
            buffer, batch = learn(buffer, index, key)
            buffer, index = filled(kind, buffer, seed, adds=1, envs=envs), batch.index
            batches.append(batch)
        return buffer, batches

    buffer = with_history(name)
    first = each(lambda buffer, _, key: buffer.sample(key, 4))(buffer, None, KEY)
    buffer, batches = run(buffer, first.index, 1)
    jr.save(tmp_path, buffer)
    loaded = jr.load(tmp_path, abstract(name))
    assert jax.tree.map(jax.typeof, loaded) == jax.tree.map(jax.typeof, buffer)
    chex.assert_trees_all_equal(*(run(b, batches[-1].index, 2)[1] for b in (loaded, buffer)))


@pytest.mark.rounding
def test_a_deep_tree_is_rebuilt_to_the_bit(tmp_path):
    rng = np.random.default_rng(0)
    buffer = holding(rng.random(100_000), 100_003, jr.Proportional())
    buffer = buffer.update_priorities(buffer.sample(KEY, 999).index, rng.random(999))
    jr.save(tmp_path, buffer)
    chex.assert_trees_all_equal(jr.load(tmp_path, buffer.clear().with_alpha(0.1)), buffer)


def test_a_full_buffer_does_not_look_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = empty = jr.item_buffer(0, 5, sampler=LINEAR)
    for added in range(11):
        if added in (0, 3, 5, 6, 10):
            jr.save("relative/path", buffer)
            loaded = jr.load(Path("relative/path"), empty)
            views = [
                (b.size, b.peek(5), b.sample(KEY, 4), b.add(99).peek(5)) for b in (loaded, buffer)
            ]
            chex.assert_trees_all_equal(*views)
            assert loaded.size == min(added, 5)
        buffer = buffer.add(added, priority=added + 0.5)


def bits(tree):
    """Every leaf as bytes, so that NaNs and signed zeros count."""

    def of(x):
        x = np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x)
        return x.dtype, x.shape, x.tobytes()

    return [of(x) for x in jax.tree.leaves(tree)]


def random_bits(dtype, shape, rng):
    size = np.dtype(dtype).itemsize * np.prod(shape)
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


@pytest.mark.portable
def test_every_dtype_comes_back_bit_for_bit(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_BYTES", 2**14)
    rng, n = np.random.default_rng(0), 301
    names = "int8 uint16 int32 int64 uint64 float16 bfloat16 float32 float64 complex64 complex128"
    items = {x: random_bits(jnp.dtype(x), (n, 3), rng) for x in names.split()}
    items |= {"bool": rng.random(n) < 0.5, "none": np.zeros((n, 2, 0), np.float32)}
    items["float8"] = random_bits(jnp.float8_e4m3fn, (n,), rng)
    with enable_x64():
        items |= {
            x: jax.random.split(jax.random.key(1, impl=x), n) for x in ("threefry2x32", "rbg")
        }
        buffer = jr.item_buffer(row(items, 0), n).add(items)
        jr.save(tmp_path, buffer)
        assert len(list(tmp_path.glob("*/rows-0/c.*"))) > 3
        for loaded in (jr.load(tmp_path, buffer), jr.load(tmp_path)):
            assert jax.tree.structure(loaded) == jax.tree.structure(buffer)
            assert bits(loaded) == bits(buffer)
    with pytest.raises(ValueError, match=r"complex128.*jax_enable_x64"):
        jr.load(tmp_path)


@pytest.mark.parametrize(
    "name", [x if x == "sharded" else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_chunks_of_any_size_give_the_same_buffer(name, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_BYTES", 100)
    buffer = with_history(name)
    jr.save(tmp_path, buffer)
    assert_close(future(name, jr.load(tmp_path, abstract(name))), future(name, buffer))


def test_stacked_shards_come_back_where_they_were(tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CHUNK_BYTES", 100)

    def make(first):
        return jr.sharded(jr.item_buffer, 0, 14, mesh=make_mesh((2,))).add(first + jnp.arange(12))

    buffers = jax.jit(jax.vmap(make))(jnp.array([100, 200, 300]))
    jr.save(tmp_path, buffers)
    for like in (buffers, jax.eval_shape(jax.vmap(make), jnp.arange(3)), None):
        loaded = jr.load(tmp_path, like)
        assert bits(loaded) == bits(buffers)
        assert all(x.sharding.shard_shape(x.shape)[:2] == (3, 1) for x in jax.tree.leaves(loaded))


@pytest.mark.portable
def test_a_loaded_buffer_works_wherever_a_fresh_one_did(tmp_path):
    everywhere = jax.NamedSharding(make_mesh((2,)), jax.sharding.PartitionSpec())
    learn = jax.jit(lambda buffer, weight: weight * buffer.peek(2).data)
    weight, buffer = jax.device_put(10, everywhere), holding([1, 2], 5)
    jr.save(tmp_path, buffer)
    for like in (buffer, jax.eval_shape(lambda: buffer), None):
        assert learn(jr.load(tmp_path, like), weight).tolist() == [0, 10]

    for place in (everywhere, jax.sharding.SingleDeviceSharding(jax.devices("cpu")[1])):
        jr.save(tmp_path, like := jax.device_put(buffer, place))
        loaded = jr.load(tmp_path, like)
        assert all(x.committed and x.sharding == place for x in jax.tree.leaves(loaded))
        assert bits(loaded) == bits(buffer)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_seeds_spread_over_a_mesh_stay_spread(kind, tmp_path):
    by_seed = jax.NamedSharding(make_mesh((2,), kind=kind), jax.sharding.PartitionSpec("data"))
    buffers = jax.device_put(jax.vmap(lambda x: holding([1, 2], 5).add(x))(jnp.arange(4)), by_seed)
    jr.save(tmp_path, buffers)
    loaded = jr.load(tmp_path, buffers)
    assert bits(loaded) == bits(buffers)
    assert all(x.sharding.is_equivalent_to(by_seed, x.ndim) for x in jax.tree.leaves(loaded))


def discounting(gamma, capacity=8):
    step = jr.Step(0, 0, 0.0, False, False)
    return jr.transition_buffer(step, capacity, num_envs=2, autoreset="next_step", gamma=gamma)


WRAPPERS = {
    "single": discounting,
    "vmapped": lambda gamma: jax.vmap(discounting)(jnp.array([0.5, gamma])),
    "mixed": lambda gamma: jr.mixture({x: discounting(gamma) for x in "ab"}, {"a": 1, "b": 1}),
    "sharded": lambda gamma: jr.sharded(
        lambda _, capacity: discounting(gamma, capacity), None, 16, mesh=make_mesh((2,))
    ),
}


@pytest.mark.first_is_quick
@pytest.mark.portable
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_another_gamma_is_refused_unless_it_is_abstract(wrapper, tmp_path):
    make = WRAPPERS[wrapper]
    jr.save(tmp_path, saved := make(0.9))
    for like in (make(0.999), lambda: make(0.999)):
        with pytest.raises(ValueError, match=r"0\.9 ?]? in the checkpoint but .*0\.999.*transfer"):
            jr.load(tmp_path, like)
    for like in (saved, lambda: make(np.float64(0.9)), jax.eval_shape(lambda: make(0.999))):
        assert bits(jr.load(tmp_path, like)) == bits(saved)


def test_another_gamma_is_refused_behind_a_pool_that_has_none(tmp_path):
    def make(gamma):
        demos = jr.item_buffer(jr.Transition(0, 0, 0.0, 0.0, 0, None), 4)
        return jr.mixture({"demos": demos, "live": discounting(gamma)}, {"demos": 1, "live": 1})

    jr.save(tmp_path, make(0.9))
    with pytest.raises(ValueError, match=r"gamma of pool 'live' is 0\.9 in the checkpoint"):
        jr.load(tmp_path, make(0.999))


def test_a_function_as_like_takes_no_memory(tmp_path):
    """A buffer of a terabyte could not be made."""
    step = jr.Step(jax.ShapeDtypeStruct((2**20,), np.uint8), 0, 0.0, False, False)
    jr.save(tmp_path, discounting(0.9))
    with pytest.raises(ValueError, match="capacity is 8 in the checkpoint but 1048576"):
        jr.load(
            tmp_path, lambda: jr.transition_buffer(step, 2**20, num_envs=2, autoreset="next_step")
        )


def test_a_function_as_like_may_need_real_values(tmp_path):
    def make():
        columns = {"observations": np.arange(4.0), "actions": np.zeros(4), "rewards": np.ones(4)}
        return jr.from_dataset(columns | {"terminals": np.arange(4) == 3, "timeouts": np.zeros(4)})

    jr.save(tmp_path, make().clear())
    assert jr.load(tmp_path, make).size == 0 < make().size


def test_a_donated_buffer_serves_as_like(tmp_path):
    jr.save(tmp_path, buffer := discounting(0.5))
    jax.tree.map(lambda x: x.delete(), buffer)
    assert jr.load(tmp_path, buffer).gamma == 0.5


def like(example=lambda step: step, capacity=18, **changes):
    step = Transitions(final_obs=False).inputs(np.random.default_rng(0), ())
    options = {"num_envs": 2, "autoreset": "next_step", "n_step": 3, "frame_stack": 3}
    options |= {"sampler": SAMPLERS["stored"], **changes}
    return jax.eval_shape(lambda: jr.transition_buffer(example(step), capacity, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capacity": 20}, "capacity is 18 in the checkpoint but 20"),
        ({"n_step": 2}, "n_step is 3 in the checkpoint but 2"),
        ({"num_envs": 1}, "num_envs is 2"),
        ({"sampler": jr.RankBased()}, "sampler is 'Proportional'"),
        ({"example": lambda s: s.replace(action=0.0)}, r"action: int32\[\].*action: float32"),
        ({"example": lambda s: s.replace(extras={"y": s.extras["x"]})}, "extras.x.*extras.y"),
    ],
)
def test_another_kind_of_buffer_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        jr.load(FIXTURES / "format1" / "transitions", like(**changes))


def test_misuse(tmp_path):
    buffer = jr.item_buffer(0, 5)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda b: jr.save(tmp_path, b))(buffer)
    with pytest.raises(TypeError, match="after the path, must be a buffer"):
        jr.save(buffer, tmp_path)
    with pytest.raises(TypeError, match=r"call memory\.save\(path\)"):
        jr.save(tmp_path, jr.ReplayMemory(lambda: buffer))
    with pytest.raises(TypeError, match="a buffer or a function that makes one, got int"):
        jr.load(tmp_path, lambda: 3)
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="a checkpoint is a folder"):
        jr.save(tmp_path / "file", buffer)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        jr.load(tmp_path / "nothing", buffer)


def test_a_buffer_on_some_of_the_processes_is_refused_at_once(tmp_path, monkeypatch):
    """Stands in for three processes, of which the first two hold the buffer."""
    devices = [SimpleNamespace(process_index=i) for i in range(2)]
    sharding = SimpleNamespace(is_fully_addressable=False, device_set=devices)
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(Members, "of", lambda _: Members((), None, sharding))
    with pytest.raises(ValueError, match=r"processes \[0, 1\].*all 3"):
        jr.save(tmp_path / "saved", jr.item_buffer(0, 4))
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_two_processes_add_sample_update_save_and_load(tmp_path):
    results = run_two("tests.saving.distributed_worker", tmp_path)
    for process, result in enumerate(results):
        data = [100 * process + i for i in range(4)]
        assert result == {
            "size": 8,
            "data": data,
            "priorities": [x + 1 for x in data],
            "default": 104,
            "own": [process],
            "damage": ["OSError", "ValueError"][process],
        }
