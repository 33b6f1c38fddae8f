"""Reading parts of a checkpoint, and what the rows that are not held cost."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxreplay as jr
from jaxreplay._src.checkpoints import tables
from jaxreplay._src.checkpoints.reader import Checkpoint
from jaxreplay._src.state import Members, config_of
from tests.saving.checkpoint_cases import FIXTURES, abstract
from tests.support.checks import assert_close


def test_exactly_the_chunks_with_a_held_row_are_moved():
    rng, (pool,) = np.random.default_rng(0), config_of(jr.item_buffer(0, 5)).pools
    for _ in range(300):
        members, lanes, length, chunk = rng.integers(1, [3, 4, 12, 15]).tolist()
        head, held = (rng.integers(0, n, (members, lanes)) for n in (length, length + 1))
        rows = {
            lane * length + (head[member, lane] - 1 - age) % length
            for member, lane in np.ndindex(members, lanes)
            for age in range(held[member, lane])
        }
        pool = dataclasses.replace(pool, capacity=lanes * length)
        files = tables.TableFiles(Members((members,), None, None), pool, head, held)
        assert files.starts(chunk, None) == sorted({row // chunk * chunk for row in rows})


def test_rows_that_are_not_held_cost_nothing(tmp_path, monkeypatch):
    def make():
        frame = np.zeros((84, 84), np.uint8)
        return jr.ReplayMemory(
            jr.sequence_buffer, frame, 100_000, num_envs=4, length=1, store="host"
        )

    frames = np.random.default_rng(0).integers(0, 256, (25, 4, 84, 84), np.uint8)
    memory, resumed = make(), make()
    memory.add(frames)
    memory.save(tmp_path)
    checkpoint = Checkpoint.open(tmp_path)
    moved = sum(x.nbytes for _, (x,) in checkpoint.chunks(checkpoint.rebuilt(), 0))
    assert frames.nbytes <= moved < 4 * frames.nbytes
    assert len(list(tmp_path.glob("*/rows-0/c.*"))) <= 8
    resumed.load(tmp_path)
    index = resumed.index_of(np.arange(25)[:, None] + 25_000 * np.arange(4))
    assert (resumed.get(index).data[:, :, 0] == frames).all()


@pytest.mark.parametrize("name", ["format1/sharded", "format2/sharded", "format2/items"])
def test_chosen_rows_are_those_of_the_loaded_table(name):
    checkpoint = Checkpoint.open(FIXTURES / name)
    loaded, chosen = jr.load(FIXTURES / name), np.array([5, 0, 5, 3])
    member = (1,) if "sharded" in name else ()
    whole = tables.table_reader(loaded)(0, 0, 6)
    checkpoint.verify()
    for found, wanted in zip(checkpoint.rows(0, chosen, member), whole, strict=True):
        wanted = found if wanted is None else np.asarray(wanted)[member][chosen]
        assert (len(found), found.dtype, found.tobytes()) == (4, wanted.dtype, wanted.tobytes())


@pytest.mark.first_is_quick
@pytest.mark.parametrize("name", ["custom_blend", "custom"])
def test_a_custom_samplers_arrays_can_be_read_without_its_functions(name):
    checkpoint = Checkpoint.open(FIXTURES / "format2" / name)
    inert, real = (checkpoint.load(x) for x in (checkpoint.rebuilt(inert=True), abstract(name)))
    assert_close(jax.tree.leaves(inert), jax.tree.leaves(real))


def test_verify_finds_a_damaged_chunk_of_any_array(tmp_path):
    jr.save(tmp_path, jr.item_buffer(0, 5).add(np.full(5, 1)))
    files = list(tmp_path.glob("*/*/c*"))
    assert len(files) > 3
    for file in files:
        file.write_bytes((intact := file.read_bytes())[::-1])
        with pytest.raises(ValueError, match=f"{file.parent.name} is damaged"):
            Checkpoint.open(tmp_path).verify()
        file.write_bytes(intact)
