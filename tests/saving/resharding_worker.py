"""One of two processes that take a checkpoint from eight shards to four, and then to two."""

import jax
from jax.experimental import multihost_utils

import jaxreplay as jr
from tests.saving.processes import join


def main(folder, process):
    from tests.support.kinds import ALL, FOUR_USES  # It makes arrays, so JAX must have joined.

    constructor, example, capacity, options = ALL["transitions"].recipe()
    options |= {"num_envs": 16, "sampler": FOUR_USES}

    def load(name, devices):
        mesh = jax.sharding.Mesh(devices, ("data",))
        return jr.load(
            folder / name,
            lambda: jr.sharded(constructor, example, 8 * capacity, mesh=mesh, **options),
        )

    jr.save(folder / "four", load("eight", jax.devices()))
    buffer = load("four", jax.devices()[::2])
    jr.save(folder / "two", buffer)
    if process == 0:  # Damage what only the other process reads.
        (last,) = folder.glob("four/jaxreplay-*/rows-0/c.3.0")
        last.write_bytes(last.read_bytes()[::-1])
    multihost_utils.sync_global_devices("damaged")
    try:
        load("four", jax.devices()[::2])
    except (OSError, ValueError) as error:
        return {"size": int(buffer.size), "damage": type(error).__name__}
    return None


if __name__ == "__main__":
    join(main)
