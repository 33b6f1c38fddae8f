"""Buffers inside users' train states, through flax, Orbax and pickle, and across releases."""

import copy
import io
import os
import pickle
import pickletools
import re
import subprocess
import sys
import tarfile
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.serialization import from_bytes, from_state_dict, msgpack_restore, to_bytes, to_state_dict

import jaxreplay as jr
from jaxreplay._src import state
from jaxreplay._src.storage import packing
from jaxreplay._src.xla.dtypes import key_bits
from tests.saving import train_state_cases as cases
from tests.saving.checkpoint_cases import FIXTURES, Exotic
from tests.saving.test_checkpoint import WRAPPERS, bits
from tests.support.checks import assert_close
from tests.support.draws import KEY
from tests.support.kinds import KINDS, SAMPLERS, filled
from tests.support.meshes import make_mesh
from tests.support.pages import ROOT


def packed(obs=18, action=6, capacity=8, **options):
    step = jr.Step(np.zeros(obs, np.float32), np.zeros(action, np.float32), 0.0, False, False)
    return jr.transition_buffer(step, capacity, num_envs=1, autoreset="next_step", **options)


def pools(*names):
    return jr.mixture({name: packed() for name in names}, dict.fromkeys(names, 1))


def key_of(make):
    (key,) = to_state_dict(jax.eval_shape(make))
    return key


def through_orbax(saved, like, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, saved, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, like)


# The key


def test_the_key_has_the_settings_that_differ_from_the_defaults():
    blend = jr.Blend([(1, jr.Proportional(epsilon=1e-5)), (1, jr.Uniform())])
    item = {"é/.": np.zeros(3)}
    mixed = {"a.b": jr.item_buffer(item, 4), "é": jr.item_buffer(item, 4, sampler=jr.RankBased())}
    for make, words in (
        (lambda: jr.item_buffer(0, 5), "items_capacity_5"),
        (
            lambda: packed(n_step=3, frame_stack=2, sampler=blend),
            "transitions_autoreset_next_step_capacity_8_frame_stack_2_n_step_3_num_envs_1_"
            "Blend_epsilon_1em05_Proportional_Uniform",
        ),
        (
            lambda: jr.mixture(mixed, dict.fromkeys(mixed, 1)),
            "mixture_items_capacity_4_pool_a_b_pool_RankBased",
        ),
    ):
        assert re.fullmatch(rf"{words}_?_[0-9a-f]{{12}}", key_of(make))


def test_a_template_that_is_a_bare_array_has_the_key_of_0_4():
    assert key_of(lambda: jr.item_buffer(0, 5)) == "items_capacity_5__11f045835e3e"


def test_long_keys_are_cut_and_still_differ():
    keys = {key_of(lambda x=x: pools("a" * 300, x)) for x in "bc"}
    assert len(keys) == 2 and all(re.fullmatch(r"[A-Za-z0-9_]{1,200}", key) for key in keys)


def test_an_option_at_its_default_leaves_the_key_alone(monkeypatch):
    """The sequences' `autoreset` stands for a new option, and without it for an older release."""

    def make():
        return jr.sequence_buffer(0, 4, num_envs=1, length=2)

    (config,), key = state.config_of(make()).pools, key_of(make)
    older = [x for x in config.option_fields() if x.name != "autoreset"]
    monkeypatch.setattr(type(config), "option_fields", staticmethod(lambda: older))
    assert key_of(lambda: make()) == key


@pytest.mark.first_is_quick
@pytest.mark.portable
@pytest.mark.parametrize(
    ("saved", "other", "words"),
    [
        (lambda: packed(n_step=3), lambda: packed(n_step=5), ["n_step_3", "n_step_5"]),
        (packed, lambda: packed(capacity=9), ["capacity_8", "capacity_9"]),
        (lambda: pools("a", "b"), lambda: pools("b", "a"), ["pool_a_pool_b", "pool_b_pool_a"]),
        (packed, lambda: packed(obs=20, action=4), ["capacity_8"]),
    ],
    ids=["n_step", "capacity", "pools", "shape"],
)
def test_other_settings_are_refused_and_can_be_read_in_the_error(saved, other, words, tmp_path):
    saved, other = saved(), other()
    with pytest.raises(ValueError, match=".*".join(words)):
        from_bytes(other, to_bytes(saved))
    with pytest.raises((ValueError, KeyError)) as caught:
        through_orbax(saved, other, tmp_path / "state")
    assert words[-1] in str(caught.value)


def test_another_layout_is_refused(monkeypatch):
    """A later release might swap two leaves of one size in their shared array."""
    item, real = {"discount": 0.5, "reward": 7.0}, packing.Block._runs
    stored = [dump(jr.item_buffer(item, 5)) for dump in (to_bytes, pickle.dumps)]
    monkeypatch.setattr(
        packing.Block, "_runs", lambda x: [(a, parts[::-1], b) for a, parts, b in real(x)]
    )
    with pytest.raises(ValueError, match="layout of its table"):
        from_bytes(jr.item_buffer(item, 5), stored[0])
    with pytest.raises(ValueError, match="layout of its table"):
        pickle.loads(stored[1])


def test_a_tpus_layout_is_refused(monkeypatch):
    def make():
        return jr.item_buffer({"x": np.zeros((8, 128), np.uint8), "y": np.zeros(100)}, 5)

    here = make()
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with pytest.raises(ValueError, match="as a TPU's"):
        from_bytes(make(), to_bytes(here))


# flax and Orbax


@pytest.mark.first_is_quick
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_flax_refuses_another_gamma_unless_it_is_abstract(wrapper):
    make = WRAPPERS[wrapper]
    stored = to_bytes(saved := make(0.9))
    with pytest.raises(ValueError, match=r"0\.9 ?]? in the checkpoint but .*0\.999.*transfer"):
        from_bytes(make(0.999), stored)
    for like in (saved, jax.eval_shape(lambda: make(0.999))):
        assert bits(from_bytes(like, stored)) == bits(saved)


def test_a_single_buffer_restores_a_stack_with_its_gammas_but_not_the_reverse():
    single, stack = WRAPPERS["single"](0.9), WRAPPERS["vmapped"](0.75)
    assert from_bytes(single, to_bytes(stack)).gamma.tolist() == [0.5, 0.75]
    with pytest.raises(ValueError, match="stack of as many"):
        from_bytes(stack, to_bytes(single))


def test_a_missing_leaf_is_named():
    saved = to_state_dict(buffer := jr.item_buffer(0, 5))
    del next(iter(saved.values()))["cores"]["0"]["added"]
    with pytest.raises(ValueError, match=r"lacks the leaf cores\.0\.added"):
        from_state_dict(buffer, saved)


@pytest.mark.parametrize(
    ("kind", "sampler"),
    [(Exotic(), "stored"), (KINDS["transitions"], "custom"), (KINDS["mixture"], "rank")],
)
@pytest.mark.slow
def test_buffers_survive_in_a_users_train_state(kind, sampler, tmp_path):
    empty = {"step": 0, "replay": kind.make(SAMPLERS[sampler])}
    full = {"step": 3, "replay": filled(kind, empty["replay"])}
    chex.assert_trees_all_equal(from_bytes(empty, to_bytes(full)), full)
    chex.assert_trees_all_equal(through_orbax(full, empty, tmp_path / "state"), full)
    raw = through_orbax(full, None, tmp_path / "state")
    chex.assert_trees_all_equal(from_state_dict(empty, to_state_dict(raw)), full)

    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Agent(nnx.Module):
        def __init__(self):
            self.replay = nnx.Variable(empty["replay"])

    @nnx.jit
    def observe(agent):
        agent.replay.value = filled(kind, agent.replay.value)

    agent = Agent()
    observe(agent)
    assert_close(agent.replay.value.top(5).probability, full["replay"].top(5).probability)


# pickle


class Pair(NamedTuple):
    z: object
    a: object


def first_state(priority):
    return Pair(priority, jnp.int32(0))


def next_state(state, priority, count):
    return Pair(priority, state.a + count)


def mass(state, params):
    return state.z + params.a


def with_the_users_own_types():
    custom = jr.Custom(first_state, next_state, mass, Pair(np.zeros(2), 0.5))
    step = jr.Step(Pair(np.zeros(2), 0), 0, 0.0, False, False, extras=[jax.random.key(0)])
    options = {"frame_stack": {"z": 2}, "sampler": jr.Blend([(1, custom), (1, jr.Uniform())])}
    return jr.transition_buffer(step, 8, num_envs=1, autoreset="next_step", **options)


@pytest.mark.portable
def test_a_pickle_has_the_users_own_types_and_no_inner_class():
    buffer = with_the_users_own_types()
    stored = pickle.dumps(buffer)
    loaded = pickle.loads(stored)
    assert jax.tree.structure(loaded) == jax.tree.structure(buffer)
    assert bits(loaded) == bits(buffer)
    texts = {str(argument) for _, argument, _ in pickletools.genops(stored)}
    assert {x for x in texts if x.startswith(("jaxreplay.", "jaxlib."))} == {
        "jaxreplay._src.checkpoints.train_states",
        "jaxreplay._src.records",  # for `Step`
    }


@pytest.mark.first_is_quick
@pytest.mark.parametrize("name", ["reservoir", "mixture", "vmapped", "aligned", "prioritised"])
def test_a_pickle_gives_the_same_buffer(name):
    buffer = cases.with_history(name)
    for other in pickle.loads(pickle.dumps(buffer)), copy.deepcopy(buffer), copy.copy(buffer):
        assert jax.tree.structure(other) == jax.tree.structure(buffer)
        assert bits(other) == bits(buffer)


def test_shards_are_unpickled_onto_the_first_devices_and_copied_in_place():
    buffer = jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh((2,), ("seeds",))).add(np.arange(4))
    loaded = pickle.loads(pickle.dumps(buffer))
    assert all(x.sharding.shard_shape(x.shape)[0] == 1 for x in jax.tree.leaves(loaded))
    assert bits(loaded.sample(KEY, 4)) == bits(buffer.sample(KEY, 4))
    assert jax.tree.structure(copy.deepcopy(buffer)) == jax.tree.structure(buffer)


# Earlier releases


def extracted(version, tmp_path_factory):
    """The folder that `train_state_cases` wrote under that release."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / f"train_state_{version}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return extracted("0.3.0", tmp_path_factory)


@pytest.fixture(scope="module")
def frozen(tmp_path_factory):
    return extracted("0.4.0", tmp_path_factory)


def in_flax(released, name):
    return msgpack_restore((released / "flax.msgpack").read_bytes())[name]


def assert_as_saved(restored, name, released):
    """The release also wrote each buffer with `save`, by its own reading of its leaves."""
    buffer = restored if isinstance(restored, jr.Buffer) else restored.buffer
    loaded = jr.load(released / "saved" / name, buffer)
    chex.assert_trees_all_equal_shapes_and_dtypes(buffer, loaded)
    assert bits(state.tables(buffer)) == bits(state.tables(loaded))
    assert bits(state.to_arrays(buffer)) == bits(state.to_arrays(loaded))
    assert (buffer.size == loaded.size).all() and buffer.size.min() > 0


QUICK = "rank", "custom_blend"


def test_the_leaves_have_the_paths_shapes_and_dtypes_of_0_4(frozen):
    """This test, the next two and their files are a promise to users."""

    def types(tree):
        return jax.tree.map(lambda x: (x.shape, x.dtype), tree)

    saved = msgpack_restore((frozen / "flax.msgpack").read_bytes())
    for name in saved.keys() - {"params", "plain"}:
        like = jax.eval_shape(lambda name=name: cases.empty(name))
        assert types(to_state_dict(like)) == types(saved[name]), name


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.portable if x in QUICK else pytest.mark.slow)
        for x in cases.CASES | cases.BUNDLES
    ],
)
def test_the_leaves_mean_what_they_did_in_0_4(name, frozen):
    """A checkpoint's trees, queues and counts are rebuilt by today's code, and those leaves not."""
    restored = from_state_dict(jax.eval_shape(lambda: cases.empty(name)), in_flax(frozen, name))
    assert bits(pickle.loads((frozen / f"{name}.pickle").read_bytes())) == bits(restored)
    assert_as_saved(restored, name, frozen)
    if name in cases.BUNDLES:
        return
    kind, _, envs = cases.CASES[name]
    steps = kind.inputs(np.random.default_rng(3), (2, envs))

    def go_on(buffer):
        index = buffer.epoch(KEY, 2)
        now = buffer.get(index), buffer.priorities(index), buffer.sample(KEY, 16)
        buffer = buffer.update_priorities(now[2].index, jnp.arange(16.0))
        buffer = (buffer.add if name == "vmapped" else partial(kind.add, buffer))(steps)
        return now, buffer.size, buffer.sample(KEY, 16)

    go_on = jax.jit(jax.vmap(go_on) if name == "vmapped" else go_on)
    loaded = jr.load(frozen / "saved" / name, restored)
    both = (go_on(jax.device_put(x, state.Members.of(loaded).sharding)) for x in (restored, loaded))
    assert_close(*jax.tree.map(key_bits, list(both)))


@pytest.mark.slow
def test_orbax_opens_the_train_state_of_0_4(frozen):
    like = {x: cases.empty(x) for x in cases.IN_ORBAX}
    like |= jax.device_put({"params": np.zeros(3, np.float32), "plain": cases.plain()})
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(frozen / "orbax", like)
    assert restored["params"].tolist() == [0, 1, 2]
    chex.assert_trees_all_equal(restored["plain"], cases.plain())
    for name in cases.IN_ORBAX:
        assert_as_saved(restored[name], name, frozen)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=pytest.mark.portable if x in QUICK else pytest.mark.slow)
        for x in cases.CASES | cases.BUNDLES
        if x != "dummies"
    ],
)
def test_flax_opens_the_train_states_of_0_3(name, released):
    """This test and its files are a promise to users."""
    like = jax.eval_shape(lambda: cases.empty(name))
    assert_as_saved(from_state_dict(like, in_flax(released, name)), name, released)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transitions", "sharded"])
def test_a_train_state_of_0_3_goes_on_as_its_checkpoint_does(name, released):
    (kind, _, envs), like = cases.CASES[name], cases.empty(name)
    both = from_state_dict(like, in_flax(released, name)), jr.load(released / "saved" / name, like)
    batches = (filled(kind, x, 2, adds=1, envs=envs).sample(KEY, 16) for x in both)
    chex.assert_trees_all_equal(*batches)


@pytest.mark.slow
def test_orbaxs_train_state_of_0_3_opens_through_flax(released):
    buffers = "custom_blend", "sharded", "queue"
    like = {x: cases.empty(x) for x in buffers} | {"params": np.zeros(3), "plain": cases.plain()}
    with ocp.StandardCheckpointer() as checkpointer:
        restored = from_state_dict(like, to_state_dict(checkpointer.restore(released / "orbax")))
    assert restored["params"].tolist() == [0, 1, 2]
    chex.assert_trees_all_equal(restored["plain"], cases.plain())
    for name in buffers:
        assert_as_saved(restored[name], name, released)


@pytest.mark.slow
def test_a_single_buffer_restores_a_stack_of_0_3(released):
    single = jax.tree.map(lambda x: x[0], cases.empty("vmapped"))
    assert_as_saved(from_state_dict(single, in_flax(released, "vmapped")), "vmapped", released)


def test_what_cannot_be_read_rightly_from_0_3_is_refused(released):
    def like(name, **changes):
        kind, sampler, _ = cases.CASES[name]
        constructor, example, capacity, options = kind.recipe()
        return constructor(example, capacity, sampler=sampler, **options | changes)

    for name, changes, message in (
        ("rank", {"n_step": 2}, "0.3.0, and has other settings"),
        ("sequences", {"autoreset": "next_step"}, "0.3.0, and has other settings"),
        ("rank", {"gamma": 0.9}, "gamma is 0.5 in the checkpoint but 0.9"),
    ):
        with pytest.raises(ValueError, match=message):
            from_state_dict(like(name, **changes), in_flax(released, name))
    (leaves,) = (saved := in_flax(released, "rank")).values()
    block = leaves["cores"]["0"]["table"]["arrays"]["0"]
    block["0"] = np.pad(block["0"], [(0, 0), (0, 1)])
    with pytest.raises(ValueError, match="another kind of device"):
        from_state_dict(like("rank"), saved)


IN_AN_OLDER_RELEASE = """
import pathlib, flax.serialization, jaxreplay, numpy as np
assert pathlib.Path(jaxreplay.__file__).is_relative_to(pathlib.Path.cwd())
like = {"step": 0, "replay": jaxreplay.item_buffer(0, 5, sampler=jaxreplay.Proportional())}
replay = like["replay"].add(np.array([7, 8]), priority=np.array([2.0, 3.0]))
pathlib.Path("state").write_bytes(flax.serialization.to_bytes({"step": 3, "replay": replay}))

restored = flax.serialization.from_bytes(like, pathlib.Path("state").read_bytes())
jaxreplay.save(pathlib.Path("replay").resolve(), restored["replay"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("commit", ["63c838a", "8749247"])
def test_the_changelogs_step_for_older_train_states(commit, tmp_path):
    source = subprocess.run(["git", "archive", commit, "jaxreplay"], cwd=ROOT, capture_output=True)
    if source.returncode:
        pytest.skip("this copy has no git history")
    with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
        archive.extractall(tmp_path, filter="data")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", IN_AN_OLDER_RELEASE], cwd=tmp_path, env=env, check=True)

    like = {"step": 0, "replay": jr.item_buffer(0, 5, sampler=jr.Proportional())}
    stored = (tmp_path / "state").read_bytes()
    with pytest.raises(
        ValueError, match=r"release that wrote it.*jaxreplay\.save.*jaxreplay\.load"
    ):
        from_bytes(like, stored)
    restored = from_bytes(like | {"replay": None}, stored)
    buffer = jr.load(tmp_path / "replay", like["replay"])
    best = buffer.top(2)
    assert (restored["step"], best.data.tolist()) == (3, [8, 7])
    assert buffer.priorities(best.index).tolist() == [3, 2]
