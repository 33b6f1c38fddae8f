"""Sharded buffers, and plain ones inside a user's own `shard_map` and `pmap`."""

import functools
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
from tests.support.spellings import VERSION, shard_map


def unequal(sampler):
    """Shards of 0 to 64 steps, whose values and priorities grow with the shard."""
    fills = np.array([0, 1, 2, 5, 9, 20, 40, 64])
    values = np.arange(8) * 10 + np.random.default_rng(0).uniform(0, 20, (64, 8))
    mask, options = np.arange(64)[:, None] < fills, {"num_envs": 8, "length": 1, "sampler": sampler}
    buffer = jr.sharded(jr.sequence_buffer, 0.0, 512, mesh=make_mesh(), **options)
    return buffer.add(values, priority=values**2 + 10, mask=mask), values[mask]


@pytest.mark.parametrize("name", ["uniform", "distinct", "proportional", "rank"])
def test_weights_are_unbiased_over_very_unequal_shards(name):
    buffer, values = unequal(SAMPLERS[name])
    draw = jax.jit(lambda b, keys: lax.map(lambda key: b.sample(key, 32, normalize=None), keys))
    batches = jax.device_get(draw(buffer, keys(1500)))
    assert buffer.size == len(values) and not batches.valid[:, :4].any()
    estimates = (batches.weight * batches.data[..., 0]).mean(1)
    error = estimates.std() / math.sqrt(len(estimates))
    assert abs(estimates.mean() - values.mean()) < 4 * error < 0.02 * values.mean()
    valid = batches.valid
    assert_close(batches.weight[valid], 1 / (len(values) * batches.probability[valid]))


@pytest.mark.portable
def test_normalization_and_the_default_priority_are_global():
    buffer, values = unequal(LINEAR)
    raw = np.asarray(buffer.sample(KEY, 8, normalize=None).weight)
    everything = jax.device_get(buffer.get(buffer.epoch(KEY, 16)))
    assert_close(np.sort(everything.data[everything.valid, 0]), np.sort(values))
    assert everything.valid.ravel().tolist() == [i < len(values) for i in range(512)]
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
        return buffer.sample(key, 2).data, buffer.epoch(key, 2).slot[0]

    drawn, first = jax.device_get(jax.jit(lambda keys: lax.map(draw, keys))(keys(900)))
    assert_frequencies(3 * drawn[:, 0] + drawn[:, 1], np.full(9, 1 / 9))
    # An epoch's first two are any two slots, whatever their shards.
    assert_frequencies(6 * first[:, 0] + first[:, 1], (1 - np.eye(6)).ravel() / 30)


def items_on(mesh, axis="data", capacity=64):
    return jr.sharded(jr.item_buffer, 0, capacity, mesh=mesh, axis=axis, sampler=LINEAR)


def assert_minibatches_update(buffer):
    """For a buffer of the items 0 to 63."""
    batch = buffer.sample(KEY, 64)
    minibatches = jax.tree.map(lambda x: x.reshape(4, 16), batch.index)
    data = np.asarray(batch.data).reshape(4, 16)
    assert_close(buffer.get(minibatches).data, data)
    for i in range(4):
        buffer = buffer.update_priorities(minibatches[i], data[i] + 2.0)
    assert buffer.rejected_priorities == 0
    assert_close(buffer.priorities(batch.index), data.ravel() + 2.0)
    assert buffer.get(batch.index[63]).data == data[-1, -1]
    assert buffer.get(jax.device_get(batch.index)[:0]).data.shape == (0,)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("kinds", "axis"),
    [
        ((AxisType.Explicit, AxisType.Explicit), ("a", "b")),
        ((AxisType.Auto, AxisType.Explicit), "a"),
        ((AxisType.Explicit, AxisType.Auto), "a"),
        ((AxisType.Auto, AxisType.Auto), ["b", "a"]),
    ],
    ids=str,
)
@pytest.mark.first_is_quick
def test_minibatches_of_a_batch_work_on_any_mesh(kinds, axis):
    buffer = items_on(jax.make_mesh((2, 2), ("a", "b"), axis_types=kinds), axis).add(np.arange(64))
    for leaf in jax.tree.leaves(buffer):
        assert {shard.data.shape[0] for shard in leaf.addressable_shards} == {1}
    assert_minibatches_update(buffer)


@pytest.mark.portable
def test_masked_items_and_odd_counts_go_to_the_shards_in_turn():
    def by_shard(buffer):
        items, mask = (np.asarray(x).reshape(4, -1) for x in buffer.contents())
        return [own[held].tolist() for own, held in zip(items, mask, strict=True)]

    buffer = empty = items_on(make_mesh((4,)))
    for i in range(20):
        items = 3 * i + np.arange(8)
        buffer = buffer.add(items, priority=items + 1.0, mask=np.arange(8) < 3)
    assert by_shard(buffer) == [list(range(shard, 60, 4)) for shard in range(4)]
    batch = buffer.sample(KEY, 64)
    assert buffer.added == 160 and batch.valid.all()
    assert_close(buffer.priorities(batch.index), batch.data + 1.0)
    assert by_shard(empty.add(0).add(np.arange(1, 7))) == [[0, 4], [1, 5], [2, 6], [3]]


def test_the_shards_keep_their_turns_as_they_wrap():
    buffer = jr.sharded(jr.item_buffer, 0, 6, mesh=make_mesh((2,)))
    for item in range(11):
        buffer = buffer.add(item)
    assert buffer.contents()[0].tolist() == [6, 8, 10, 5, 7, 9]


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


@pytest.mark.parametrize("kind", ["items", "transitions"])
@pytest.mark.slow
def test_a_shuffled_index_and_masked_items_cost_only_collectives_of_a_batch(kind):
    def step(buffer, steps, key):
        buffer = buffer.add(steps, mask=ALL[kind].input_ids(steps) % 2 == 0)
        return study(ALL[kind], buffer, key, 256, lambda x: x[::-1].reshape(16, 16, *x.shape[1:]))

    # The largest leaf is that of `around`: 3 steps of 3 frames.
    assert_stays_in_place(ALL[kind], "proportional", step, most=256 * 9)


@pytest.mark.parametrize("kind", ["goals", "episodes", "lowest", "reservoir"])
@pytest.mark.slow
def test_reads_along_examples_and_rewrites_stay_on_their_devices(kind):
    def step(buffer, steps, key):
        return study(ALL[kind], buffer.add(steps), key, 256)

    assert_stays_in_place(ALL[kind], "proportional", step)


def assert_stays_in_place(kind, sampler, step, most=2):
    """No collective has more than `most` elements, and nothing large is copied."""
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
    assert shapes and max(math.prod(map(int, filter(None, x.split(",")))) for x in shapes) <= most
    assert not large_copies(program, 2**16)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("no top", lambda b: b.top(1)),
        ("items have no index_at", lambda b: b.index_at(0)),
        ("no peek or pop", lambda b: b.pop(1)),
        (
            "at most once",
            lambda b: jr.sharded(jr.item_buffer, 0, 8, mesh=make_mesh(), axis=["data"] * 2),
        ),
        (
            "all Explicit or all Auto",
            lambda b: items_on(
                jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Auto, AxisType.Explicit)),
                ("a", "b"),
            ),
        ),
        ("must divide among 8", lambda b: b.sample(KEY, 12)),
        ("cannot be sharded", lambda b: jr.mixture({"a": b}, {"a": 1})),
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


@pytest.mark.portable
@pytest.mark.parametrize("sampler", ["proportional", "custom_blend"])
@pytest.mark.first_is_quick
def test_a_replicated_buffer_takes_each_devices_own_writes_inside_shard_map(sampler):
    kind, mesh = KINDS["items"], make_mesh((2,))
    buffer = kind.make(SAMPLERS[sampler]).add(kind.inputs(np.random.default_rng(0), (6,)))

    def run(buffer, errors):
        buffer = buffer.update_priorities(buffer.index_of(np.arange(3)), errors)
        return buffer.sample(jax.random.key(errors[0].astype(int)), 3).probability

    errors = np.arange(6.0, dtype=np.float32)
    both = shard_map(run, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    assert_close(jax.jit(both)(buffer, errors)[3:], jax.jit(run)(buffer, errors[3:]))


@pytest.mark.skipif(VERSION < (0, 8), reason="JAX had no pcast.")
def test_a_replicated_buffer_is_a_carry_inside_shard_map_as_the_error_advises():
    def run(cast, buffer, items):
        return lax.scan(lambda b, x: (b.add(x), None), cast(buffer), items)[0].peek(2).data

    def on_devices(cast):
        specs = {"mesh": make_mesh((2,)), "in_specs": (P(), P("data")), "out_specs": P("data")}
        each = jax.jit(shard_map(functools.partial(run, cast), **specs))
        return each(jr.item_buffer(0, 4), np.arange(4)).tolist()

    with pytest.raises(TypeError, match="pcast"):
        on_devices(lambda buffer: buffer)
    assert on_devices(lambda buffer: lax.pcast(buffer, "data", to="varying")) == [0, 1, 2, 3]


@pytest.mark.skipif(VERSION < (0, 8), reason="JAX had no pcast.")
def test_a_buffer_made_inside_shard_map_may_vary_along_one_of_several_axes():
    def scanned(cast, items):
        buffer = cast(jr.item_buffer(0, 4))
        return lax.scan(lambda b, x: (b.add(x), None), buffer, items)[0].peek(2).data

    def on_devices(run):
        mesh = make_mesh((2, 2), ("data", "model"))
        each = shard_map(run, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
        return jax.jit(each)(np.arange(4)).tolist()

    assert on_devices(lambda items: jr.item_buffer(0, 4).add(items).peek(2).data) == [0, 1, 2, 3]
    with pytest.raises(TypeError, match="pcast"):
        on_devices(functools.partial(scanned, lambda buffer: buffer))
    cast = functools.partial(lax.pcast, axis_name="data", to="varying")
    assert on_devices(functools.partial(scanned, cast)) == [0, 1, 2, 3]
