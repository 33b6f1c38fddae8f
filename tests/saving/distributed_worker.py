"""One of two processes that share a buffer."""

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P

import jaxreplay as jr
from tests.saving.processes import join


def main(folder, process):
    mesh = jax.make_mesh((4,), ("data",))

    def make():
        return jr.sharded(jr.item_buffer, 0, 16, mesh=mesh, sampler=jr.Proportional())

    def from_here(x):
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, P("data")), x)

    def here(x):
        return sorted(np.concatenate([shard.data for shard in x.addressable_shards]).tolist())

    buffer = make().add(from_here(100 * process + np.arange(4)))
    batch = buffer.sample(jax.random.key(0), 8)
    buffer = buffer.update_priorities(batch.index, batch.data + 1)
    jr.save(folder, make())
    jr.save(folder, buffer)
    buffer = jr.load(folder, make)
    assert jr.load(folder).size == buffer.size
    jr.save(folder / f"own-{process}", jr.item_buffer(0, 1).add(process))
    grown = buffer.add(from_here(np.arange(4)))
    result = {
        "size": int(buffer.size),
        "data": here(buffer.get(batch.index).data),
        "priorities": here(buffer.priorities(batch.index)),
        "default": here(grown.priorities(grown.sample(jax.random.key(0), 16).index))[-1],
        "own": jr.load(folder / f"own-{process}").peek(1).data.tolist(),
    }
    if process == 0:  # damage what only the other process reads
        (last,) = folder.glob("jaxreplay-*/rows-0/c.3.0")
        last.write_bytes(last.read_bytes()[::-1])
    multihost_utils.sync_global_devices("damaged")
    try:
        jr.load(folder, buffer)
    except (OSError, ValueError) as error:
        result["damage"] = type(error).__name__
    return result


if __name__ == "__main__":
    join(main)
