"""One of two processes that save through one `CheckpointManager`."""

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.sharding import PartitionSpec as P

import jaxreplay as jr
from jaxreplay.orbax import Restore, Save
from tests.saving.processes import join


def main(folder, process):
    by_device = jax.NamedSharding(jax.make_mesh((4,), ("data",)), P("data"))

    def make():
        return jr.sharded(jr.item_buffer, 0, 8, mesh=by_device.mesh)

    items = jax.make_array_from_process_local_data(by_device, 100 * process + np.arange(4))
    memory = jr.ReplayMemory(jr.item_buffer, 0, 5)
    memory.add(process)
    sources = {"shared": make().add(items), "own": memory.snapshot(), "memory": memory}
    options = ocp.CheckpointManagerOptions(max_to_keep=2)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in range(3):
            saves = {name: Save(x) for name, x in sources.items()}
            manager.save(step, args=ocp.args.Composite(p=ocp.args.StandardSave([items]), **saves))
        manager.wait_until_finished()
        memory.clear()
        likes = {"shared": Restore(make), "own": Restore(), "memory": Restore(memory)}
        restored = manager.restore(2, args=ocp.args.Composite(**likes))
        held = restored.shared.contents()[0].addressable_shards
        return {
            "steps": sorted(manager.all_steps()),
            "shared": sorted(np.concatenate([x.data for x in held]).tolist()),
            "own": restored.own.peek(1).data.tolist(),
            "memory": memory.peek(1).data.tolist(),
        }


if __name__ == "__main__":
    join(main)
