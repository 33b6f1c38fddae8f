"""flashbax 0.1.3's interface over jaxreplay: `import jaxreplay.flashbax as fbx`.

The submodules have flashbax's names, so that an agent's other imports need only the prefix.
"""

from jaxreplay._src.flashbax.constructors import (
    make_flat_buffer,
    make_item_buffer,
    make_prioritised_flat_buffer,
    make_prioritised_item_buffer,
    make_prioritised_trajectory_buffer,
    make_trajectory_buffer,
    make_trajectory_queue,
)
from jaxreplay._src.flashbax.convert import from_state
from jaxreplay._src.flashbax.mixer import make_mixer
from jaxreplay.flashbax import buffers, utils, vault
from jaxreplay.flashbax.buffers import (
    flat_buffer,
    item_buffer,
    mixer,
    prioritised_flat_buffer,
    prioritised_item_buffer,
    prioritised_trajectory_buffer,
    trajectory_buffer,
    trajectory_queue,
)

__all__ = [
    "buffers",
    "flat_buffer",
    "from_state",
    "item_buffer",
    "make_flat_buffer",
    "make_item_buffer",
    "make_mixer",
    "make_prioritised_flat_buffer",
    "make_prioritised_item_buffer",
    "make_prioritised_trajectory_buffer",
    "make_trajectory_buffer",
    "make_trajectory_queue",
    "mixer",
    "prioritised_flat_buffer",
    "prioritised_item_buffer",
    "prioritised_trajectory_buffer",
    "trajectory_buffer",
    "trajectory_queue",
    "utils",
    "vault",
]
