"""One of two processes that share a buffer. Arguments: the address, a folder, its number."""

import json
import sys

import jax
import numpy as np

import jaxreplay as jr


def main(address, folder, process):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    mesh = jax.make_mesh((4,), ("data",))

    def make():
        return jr.sharded(jr.item_buffer, 0, 16, mesh=mesh, sampler=jr.Proportional())

    def from_here(x):
        return jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("data")), x)

    def here(x):
        return sorted(np.concatenate([shard.data for shard in x.addressable_shards]).tolist())

    buffer = make().add(from_here(100 * process + np.arange(4)))
    batch = buffer.sample(jax.random.key(0), 8)
    buffer = buffer.update_priorities(batch.index, batch.data + 1)
    jr.save(folder, make())
    jr.save(folder, buffer)
    buffer = jr.load(folder, jax.eval_shape(make))
    grown = buffer.add(from_here(np.arange(4)))
    result = {
        "size": int(buffer.size),
        "data": here(buffer.get(batch.index).data),
        "priorities": here(buffer.priorities(batch.index)),
        "default": here(grown.priorities(grown.sample(jax.random.key(0), 16).index))[-1],
    }
    jax.distributed.shutdown()
    print(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
