"""A buffer or a memory as an item of Orbax's `CheckpointManager`."""

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxreplay as jr
from jaxreplay.orbax import Restore, Save
from tests.saving.processes import run_two

pytestmark = pytest.mark.portable


def make():
    return jr.item_buffer(0, 5)


@pytest.mark.first_is_quick
@pytest.mark.parametrize("mode", ["asynchronous folders", "asynchronous", "synchronous"])
def test_a_manager_keeps_the_last_steps_of_a_donated_buffer(mode, tmp_path):
    if "folders" in mode and not ocp.options.AsyncOptions().create_directories_asynchronously:
        pytest.skip("this Orbax does that only in a distributed run")
    options = ocp.CheckpointManagerOptions(
        max_to_keep=2,
        enable_async_checkpointing=mode != "synchronous",
        async_options=ocp.options.AsyncOptions(create_directories_asynchronously="folders" in mode),
    )
    add, buffer = jax.jit(jr.add, donate_argnums=0), make()
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        for step in range(4):
            buffer = add(buffer, step + 10)
            params = ocp.args.StandardSave({"w": np.full(2, step)})
            manager.save(step, args=ocp.args.Composite(params=params, replay=Save(buffer)))
    assert sorted(x.name for x in tmp_path.iterdir()) == ["2", "3"]

    with ocp.CheckpointManager(tmp_path) as manager:
        args = ocp.args.Composite(params=ocp.args.StandardRestore(), replay=Restore(make))
        restored = manager.restore(2, args=args)
        assert restored.params["w"].tolist() == [2, 2]
        assert restored.replay.peek(5).data.tolist() == [10, 11, 12, 0, 0]
        with pytest.raises(ValueError, match="capacity is 5 in the checkpoint but 6"):
            manager.restore(2, args=ocp.args.Composite(replay=Restore(jr.item_buffer(0, 6))))
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(3).replay.size == jr.load(tmp_path / "3" / "replay").size == 4


@pytest.mark.first_is_quick
@pytest.mark.parametrize("continues", [False, True])
def test_a_memory_is_saved_as_it_was_and_restored_in_place(continues, tmp_path):
    def step(obs):
        return jr.Step(obs, 0, 1.0, False, False)

    memory, resumed = (
        jr.ReplayMemory(jr.transition_buffer, step(0), 8, num_envs=1, autoreset="next_step")
        for _ in range(2)
    )
    with ocp.CheckpointManager(tmp_path) as manager:
        for obs in range(1, 20):
            memory.add(step(obs))
            if obs == 2:
                manager.save(0, args=ocp.args.Composite(replay=Save(memory)))
        manager.wait_until_finished()
        args = ocp.args.Composite(replay=Restore(resumed, continue_episodes=continues))
        assert manager.restore(0, args=args).replay is resumed
    resumed.add(step(101))
    batch = resumed.top(4)
    pairs = zip(batch.data.obs.tolist(), batch.data.next_obs.tolist(), strict=True)
    assert set(pairs) - {(0, 0)} == ({(1, 2), (2, 101)} if continues else {(1, 2)})


def test_a_whole_train_state_is_refused():
    with pytest.raises(TypeError, match=r"got dict.*StandardSave"):
        Save({"replay": make()})


@pytest.mark.slow
def test_two_processes_save_a_shared_buffer_and_one_of_their_own(tmp_path):
    results = run_two("tests.saving.orbax_worker", tmp_path)
    for process, result in enumerate(results):
        data = [100 * process + i for i in range(4)]
        assert result == {"steps": [1, 2], "shared": data, "own": [process], "memory": [process]}
    with ocp.CheckpointManager(tmp_path) as manager:
        assert manager.restore(2, args=ocp.args.Composite(shared=Restore())).shared.size == 8
        with pytest.raises(ValueError, match="each of 2 processes, but this run has 1"):
            manager.restore(2, args=ocp.args.Composite(own=Restore(make)))
