"""Sharded buffers, and plain ones inside a user's own `shard_map` and `pmap`."""

import math
import re

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxreplay as jr
from tests.support.checks import assert_close, assert_frequencies
from tests.support.draws import KEY, keys, row
from tests.support.hlo import compiled, large_copies
from tests.support.items import LINEAR
from tests.support.kinds import ALL, ENVS, KINDS, SAMPLERS, Items, Sequences
from tests.support.meshes import make_mesh, sharded
from tests.support.operations import study
from tests.support.spellings import shard_map


def unequal(sampler):
    """Shards of 0 to 64 items, whose values and priorities grow with the shard."""
    fills = np.array([0, 1, 2, 5, 9, 20, 40, 64])
    values = np.arange(8) * 10 + np.random.default_rng(0).uniform(0, 20, (64, 8))
    mask = np.arange(64)[:, None] < fills
    buffer = jr.sharded(jr.item_buffer, 0.0, 512, mesh=make_mesh(), sampler=sampler)
    return buffer.add(values, priority=values**2 + 10, mask=mask), values[mask]


@pytest.mark.parametrize("name", ["uniform", "distinct", "proportional", "rank"])
def test_weights_are_unbiased_over_very_unequal_shards(name):
    buffer, values = unequal(SAMPLERS[name])
    draw = jax.jit(lambda b, keys: lax.map(lambda key: b.sample(key, 32, normalize=None), keys))
    batches = jax.device_get(draw(buffer, keys(1500)))
    assert buffer.size == len(values) and not batches.valid[:, :4].any()
    estimates = (batches.weight * batches.data).mean(1)
    error = estimates.std() / math.sqrt(len(estimates))
    assert abs(estimates.mean() - values.mean()) < 4 * error < 0.02 * values.mean()
    valid = batches.valid
    assert_close(batches.weight[valid], 1 / (len(values) * batches.probability[valid]))


@pytest.mark.portable
def test_normalization_and_the_default_priority_are_global():
    buffer, values = unequal(LINEAR)
    raw = np.asarray(buffer.sample(KEY, 8, normalize=None).weight)
    everything = jax.device_get(buffer.get(buffer.epoch(KEY, 16)))
    assert_close(np.sort(everything.data[everything.valid]), np.sort(values))
    largest = 1 / (len(values) * everything.probability[everything.valid].min())
    assert_close(buffer.sample(KEY, 8).weight, raw / raw.max())
    assert_close(buffer.sample(KEY, 8, normalize="buffer").weight, raw / largest)
    for sampler in (LINEAR, LINEAR.replace(new_priority="stored")):
        buffer = unequal(sampler)[0].add(np.zeros(8))
        first_shard = buffer.priorities(buffer.sample(KEY, 8).index)[0]
        assert first_shard == pytest.approx(values.max() ** 2 + 10)


@pytest.mark.parametrize(
    ("kind", "mesh"),
    [
        ("items", lambda: make_mesh((2, 2), ("model", "data"), AxisType.Explicit)),
        pytest.param(
            "transitions",
            lambda: make_mesh((2,), kind=AxisType.Explicit),
            marks=pytest.mark.portable,
        ),
        ("sequences", lambda: make_mesh((2,))),
    ],
)
@pytest.mark.slow
def test_each_shard_is_a_plain_buffer_of_its_own_environments(kind, mesh):
    kind, mesh, rng = KINDS[kind], mesh(), np.random.default_rng(0)
    buffer, plain = sharded(kind, LINEAR, mesh), [kind.make(LINEAR)] * 2
    for leaf in jax.tree.leaves(buffer):
        assert {shard.data.shape[0] for shard in leaf.addressable_shards} == {1}

    def on_all(change):
        nonlocal buffer, plain
        buffer = change(buffer, np.s_[:])
        plain = [change(b, np.s_[2 * i : 2 * i + 2]) for i, b in enumerate(plain)]

    for _ in range(4):
        steps, priority = kind.inputs(rng, (3, 4)), rng.random((3, 4))
        on_all(lambda b, s: b.add(row(steps, np.s_[:, s]), priority=priority[:, s]))  # noqa: B023
    if not isinstance(kind, Items):
        on_all(lambda b, s: b.end_episodes(where=np.array([1, 0, 0, 1])[s]))
    on_all(lambda b, s: b.with_alpha(0.5).clear(where=False))
    assert buffer.size == sum(b.size for b in plain)

    batch = buffer.sample(KEY, 8)
    slots = plain[0].capacity // getattr(kind, "period", 1)
    buffer = buffer.update_priorities(batch.index, np.arange(8.0))
    if isinstance(kind, Sequences):
        buffer = buffer.update_data(batch.index, {"x": batch.data["x"]})
    got, priorities = jax.device_get((buffer.get(batch.index), buffer.priorities(batch.index)))
    for i, shard in enumerate(plain):
        rows = np.s_[4 * i : 4 * i + 4]
        index = row(got.index, rows).replace(slot=got.index.slot[rows] - i * slots)
        shard = shard.update_priorities(index, np.arange(8.0)[rows])
        assert_close(row(jax.device_get(batch.data), rows), shard.get(index).data)
        assert_close(priorities[rows], shard.priorities(index))
        assert_close(got.probability[rows], shard.get(index).probability / 2)


@pytest.mark.portable
def test_shards_that_hold_the_same_draw_independently():
    buffer = jr.sharded(jr.item_buffer, 0, 6, mesh=make_mesh((2,))).add(np.arange(6) % 3)

    def draw(key):
        return buffer.sample(key, 2).data, buffer.get(buffer.epoch(key, 2)).data[0]

    for pairs in jax.device_get(jax.jit(lambda keys: lax.map(draw, keys))(keys(900))):
        assert_frequencies(3 * pairs[:, 0] + pairs[:, 1], np.full(9, 1 / 9))


@pytest.mark.portable
def test_a_row_moved_to_another_shard_is_counted_and_a_strided_split_is_fine():
    buffer = jr.sharded(jr.item_buffer, 0, 16, mesh=make_mesh(), sampler=LINEAR).add(np.arange(16))
    index = jax.device_get(buffer.sample(KEY, 16).index)
    assert buffer.update_priorities(row(index, np.s_[::2]), np.ones(8)).rejected_priorities == 0
    assert buffer.update_priorities(row(index, np.s_[:8]), np.ones(8)).rejected_priorities == 7


@pytest.mark.parametrize(
    ("kind", "sampler", "adds_first"),
    [
        ("items", "stored", False),
        pytest.param("transitions", "proportional", True, marks=pytest.mark.portable),
        pytest.param("sequences", "rank", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.first_is_quick
def test_only_scalars_cross_devices_and_nothing_is_copied(kind, sampler, adds_first):
    kind = KINDS[kind]

    def step(buffer, steps, key):
        buffer = buffer.add(steps) if adds_first else buffer
        batch = buffer.sample(key, 256, normalize="buffer")
        buffer = buffer if adds_first else buffer.add(steps)
        return buffer.update_priorities(batch.index, kind.ids(batch.data)), batch

    assert_stays_in_place(kind, sampler, step)


@pytest.mark.parametrize("kind", ["goals", "episodes", "lowest", "reservoir"])
@pytest.mark.slow
def test_reads_along_examples_and_rewrites_stay_on_their_devices(kind):
    def step(buffer, steps, key):
        return study(ALL[kind], buffer.add(steps), key, 256)

    assert_stays_in_place(ALL[kind], "proportional", step)


def assert_stays_in_place(kind, sampler, step):
    mesh = make_mesh()
    split = jax.NamedSharding(mesh, P("data"))
    shapes = (
        jax.eval_shape(lambda: sharded(kind, SAMPLERS[sampler], mesh, 2**20)),
        kind.inputs(np.random.default_rng(0), (8 * ENVS,)),
    )
    args = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=split), shapes)
    program = compiled(step, *args, KEY, donate_argnums=0)
    names = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    results = re.findall(rf"= (.*?) (?:{names})(?:-start)?\(", program.as_text())
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    assert shapes and all(shape in ("", "1", "2") for shape in shapes)
    assert not large_copies(program, 2**16)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("no top", lambda b: b.top(1)),
        ("no peek or pop", lambda b: b.pop(1)),
        ("must divide among 8", lambda b: b.add(0)),
        ("must divide among 8", lambda b: b.sample(KEY, 12)),
        ("must come from item_buffer", lambda b: jr.mixture({"a": b}, {"a": 1})),
        ("takes a constructor", lambda b: jr.sharded(b, 0, 8, mesh=make_mesh())),
        (
            "axis must be one of",
            lambda b: jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh(), axis="x"),
        ),
        (
            "num_envs=4 must divide",
            lambda b: jr.sharded(jr.sequence_buffer, 0, 80, mesh=make_mesh(), num_envs=4, length=2),
        ),
    ],
)
def test_what_has_no_sharded_meaning_is_refused(message, mistake):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(jr.sharded(jr.item_buffer, 0, 16, mesh=make_mesh()))


@pytest.mark.parametrize(
    ("kind", "sampler", "transform"),
    [
        ("items", "rank", "shard_map"),
        pytest.param("transitions", "proportional", "shard_map", marks=pytest.mark.portable),
        ("sequences", "uniform", "shard_map"),
        ("mixture", "stored", "shard_map"),
        pytest.param("items", "proportional", "pmap", marks=pytest.mark.portable),
    ],
)
@pytest.mark.slow
def test_plain_buffers_are_a_carry_of_scan_over_vmap_on_each_device(kind, sampler, transform):
    kind, sampler, mesh = KINDS[kind], SAMPLERS[sampler], make_mesh((2,))

    def step(buffer, steps):
        buffer = kind.add(buffer, steps)
        batch = buffer.sample(KEY, 4)
        buffer = buffer.update_priorities(batch.index, kind.ids(batch.data) % 5)
        return buffer.clear(where=False), batch

    def run(steps):
        buffers = jax.vmap(lambda: kind.make(sampler), axis_size=2)()
        return lax.scan(jax.vmap(step), buffers, steps)[1]

    steps = kind.inputs(np.random.default_rng(0), (2, 8, 2, ENVS))  # [device, time, vmap, env]
    if transform == "pmap":
        batches = jax.pmap(run, devices=list(mesh.devices))(steps)
    else:
        specs = {"mesh": mesh, "in_specs": P("data"), "out_specs": P("data")}
        batches = jax.jit(shard_map(lambda x: row(run(row(x, 0)), None), **specs))(steps)
    assert_close(row(jax.device_get(batches), 1), jax.jit(run)(row(steps, 1)))
