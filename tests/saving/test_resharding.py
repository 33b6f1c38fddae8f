"""A checkpoint goes onto another number of shards, with its examples and priorities."""

import collections
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxreplay as jr
from jaxreplay._src.checkpoints import source
from jaxreplay._src.memory import host_table
from jaxreplay._src.moving import moves
from tests.saving.processes import run_two
from tests.support.checks import assert_close
from tests.support.draws import KEY, row
from tests.support.items import LINEAR
from tests.support.kinds import ALL, FOUR_USES, SAMPLERS, Items, filled
from tests.support.meshes import make_mesh
from tests.support.spellings import VERSION

ENVS = 16


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(moves, "CHUNK_ROWS", 8)
    monkeypatch.setattr(source, "_CACHED_BYTES", 0)


def make(kind, sampler, shards, axes=AxisType.Auto, **changes):
    """The same buffer on any number of shards. None gives a plain one."""
    constructor, example, capacity, options = kind.recipe()
    options |= {"sampler": sampler} | ({"num_envs": ENVS} if "num_envs" in options else {})
    options = {"capacity": 8 * capacity} | options | changes
    if shards is None:
        return constructor(example, **options)
    return jr.sharded(constructor, example, mesh=make_mesh((shards,), kind=axes), **options)


@jax.jit
def _everything(buffer):
    index = buffer.epoch(KEY, 8)
    states = buffer.sampler_state(index) if "Custom" in repr(buffer) else None
    batch = buffer.get(index)
    return batch.valid, (batch.data, batch.in_episode, buffer.priorities(index), states)


def examples(kind, buffer):
    """Every example with its priority and state, in the order of their ids."""
    valid, found = jax.device_get(_everything(buffer))
    found = row(found, valid)
    return row(found, np.argsort(kind.ids(found[0])))


def trained(kind, buffer):
    """`buffer` after it has wrapped, and the index of some updates."""
    buffer = filled(kind, buffer, adds=5, envs=ENVS)
    batch = buffer.sample(KEY, 32)
    return buffer.update_priorities(batch.index, kind.ids(batch.data) % 4), batch.index


@pytest.mark.parametrize(
    ("kind", "sampler", "old", "new"),
    [
        pytest.param("items", "custom", 4, 2, marks=pytest.mark.portable),
        ("items", "rank", 4, 8),
        ("transitions", "proportional", 4, 2),
        pytest.param("transitions", "custom_blend", 4, 8, marks=pytest.mark.portable),
        ("sequences", "blend", 4, 2),
        ("sequences", "custom", 4, 8),
        ("reservoir", "distinct", 4, 8),
        ("lowest", "stored", 4, 2),
        ("scored", "uniform", 4, None),
        ("team", "recent", None, 4),
        ("episodes", "segments", 4, 2),
        ("dummies", "stored", 4, 8),
    ],
)
@pytest.mark.first_is_quick
def test_examples_and_priorities_arrive_and_old_indices_are_stale(
    kind, sampler, old, new, tmp_path
):
    kind, sampler = ALL[kind], SAMPLERS[sampler]
    saved, index = trained(kind, make(kind, sampler, old))
    jr.save(tmp_path, saved)
    axes = AxisType.Explicit if new == 8 else AxisType.Auto
    loaded = jr.load(tmp_path, functools.partial(make, kind, sampler, new, axes))
    assert {len(x.addressable_shards) for x in jax.tree.leaves(loaded)} == {new or 1}
    assert_close(examples(kind, loaded), examples(kind, saved))
    assert_close(*((x.added, x.rejected_priorities) for x in (loaded, saved)))
    assert saved.get(index).valid.any() and not loaded.get(jax.device_get(index)).valid.any()
    if not isinstance(kind, Items):  # The running episodes go on.
        steps = kind.inputs(np.random.default_rng(1), (3, ENVS))
        assert_close(*(examples(kind, x.add(steps)) for x in (loaded, saved)))


def items(shards, capacity=32, sampler=LINEAR, **options):
    example = np.zeros(4, np.float32)
    if shards is None:
        return jr.item_buffer(example, capacity, sampler=sampler, **options)
    mesh = make_mesh((shards,))
    return jr.sharded(jr.item_buffer, example, capacity, mesh=mesh, sampler=sampler, **options)


def numbered(n):
    return np.arange(n, dtype=np.float32)[:, None].repeat(4, 1)


def held(buffer):
    data, mask = jax.device_get(buffer.contents())
    return sorted(data[mask, 0].tolist())


@pytest.mark.slow
def test_state_comes_from_the_file_and_other_settings_are_refused(tmp_path):
    saved = items(4, 30).add(numbered(31), priority=np.r_[np.nan, 1:31]).with_alpha(0.5)
    jr.save(tmp_path, saved)
    loaded = jr.load(tmp_path, lambda: items(2, 30))  # Four shards had rounded that up to 32.
    assert held(loaded) == list(range(1, 31)) and loaded.rejected_priorities == 1
    assert loaded.stats()["default_priority"] == 30
    batch = loaded.get(loaded.index_of([0, 1]))
    assert_close(
        batch.probability[0] / batch.probability[1], (batch.data[0, 0] / batch.data[1, 0]) ** 0.5
    )
    with pytest.raises(ValueError, match=r"buffer: capacity is 32 .* but 16 .*transfer\(path"):
        jr.load(tmp_path, lambda: items(2, 16))
    assert held(jr.transfer(tmp_path, items(2, 16))) == list(range(15, 31))


@pytest.mark.slow
def test_environments_and_gamma_must_be_the_saved_ones(tmp_path):
    kind = ALL["transitions"]
    jr.save(tmp_path, make(kind, LINEAR, 4))
    with pytest.raises(ValueError, match="num_envs is 16 in the checkpoint but 8"):
        jr.load(tmp_path, lambda: make(kind, LINEAR, 2, num_envs=8))
    with pytest.raises(ValueError, match=r"gamma is 0\.5"):
        jr.load(tmp_path, lambda: make(kind, LINEAR, 2, gamma=0.25))


@pytest.mark.slow
def test_transfer_reads_a_checkpoint_of_any_sampler_and_pools(tmp_path):
    kind = ALL["mixed_sequences"]
    saved = filled(kind, kind.make(FOUR_USES))
    jr.save(tmp_path, saved)
    assert_close(
        examples(kind, jr.transfer(tmp_path, kind.make(FOUR_USES, 40))), examples(kind, saved)
    )


@pytest.mark.slow
def test_a_stack_of_sharded_buffers_moves_member_by_member(tmp_path):
    def stack(shards):
        return jax.vmap(lambda: items(shards), axis_size=2)()

    data = np.stack([numbered(12), numbered(12) + 100])
    jr.save(tmp_path, jax.vmap(jr.add)(stack(4), data))
    loaded = jr.load(tmp_path, lambda: stack(2))
    assert [held(row(loaded, i)) for i in range(2)] == data[..., 0].tolist()


@pytest.mark.parametrize("store", ["device", "host"])
@pytest.mark.first_is_quick
def test_a_memory_loads_any_number_of_shards(store, tmp_path, monkeypatch):
    monkeypatch.setattr(host_table, "LARGE", 8)
    jr.save(tmp_path, items(4).add(numbered(31), priority=np.arange(31) + 1.0))
    memory = jr.ReplayMemory(items, 2 if store == "device" else None, store=store)
    memory.add(numbered(3) - 9)
    memory.load(tmp_path)
    assert held(memory) == list(range(31)) and memory.added == 31
    batch = memory.sample(8)
    assert_close(memory.priorities(batch.index), batch.data[:, 0] + 1)


@pytest.mark.skipif(VERSION < (0, 7), reason="JAX had no set_mesh.")
@pytest.mark.parametrize("shards", [2, 4])
@pytest.mark.slow
def test_without_like_the_shards_are_those_of_the_current_mesh(shards, tmp_path):
    jr.save(tmp_path, items(4).add(numbered(31)))
    mesh = jax.make_mesh((shards,), ("x",), devices=jax.devices()[-shards:])
    with jax.set_mesh(mesh):
        loaded = jr.load(tmp_path)
        assert held(loaded) == list(range(31)) and loaded.sample(KEY, 8).valid.all()
    assert jax.tree.leaves(loaded)[0].devices() == set(mesh.devices)
    with jax.set_mesh(make_mesh((2, 2), ("a", "b"))), pytest.raises(ValueError, match="no axis"):
        jr.load(tmp_path)


@pytest.mark.slow
def test_no_device_holds_much_more_than_its_own_part(tmp_path, monkeypatch):
    def by_device():
        held = collections.Counter()
        for part in (x for array in jax.live_arrays() for x in array.addressable_shards):
            held[part.device, part.data.unsafe_buffer_pointer()] = part.data.nbytes
        return [sum(n for (at, _), n in held.items() if at == device) for device in jax.devices()]

    def large(shards):
        return jr.sharded(jr.item_buffer, np.zeros(2**13), 2**9, mesh=make_mesh((shards,)))

    def watched(sink, change):
        placed = sink.members.spread(change)
        peaks.append(max(np.subtract(by_device(), before)))
        del placed
        write(sink, change)

    jr.save(tmp_path, large(4).add(np.ones((2**9, 2**13))))
    peaks, before, write = [], by_device(), moves.BufferSink.write
    monkeypatch.setattr(moves.BufferSink, "write", watched)
    assert jr.load(tmp_path, lambda: large(8)).size == 2**9
    assert len(peaks) > 4 and 2**21 < max(peaks) < 1.3 * 2**21  # an eighth of the 16 MB


@pytest.mark.slow
def test_two_processes_move_between_numbers_of_shards(tmp_path):
    kind = ALL["transitions"]
    saved, _ = trained(kind, make(kind, FOUR_USES, 8))
    jr.save(tmp_path / "eight", saved)
    results = run_two("tests.saving.resharding_worker", tmp_path)
    assert [x["size"] for x in results] == [saved.size] * 2
    assert [x["damage"] for x in results] == ["OSError", "ValueError"]
    back = jr.load(tmp_path / "two", lambda: make(kind, FOUR_USES, 8))
    assert_close(examples(kind, back), examples(kind, saved))
