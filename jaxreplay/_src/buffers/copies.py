"""Warns of a Python loop whose every call copies a large buffer."""

import jax

from jaxreplay._src.buffers.core import Core
from jaxreplay._src.inputs.arguments import warn
from jaxreplay._src.records import PyTree

_LARGE, _PATIENCE = 2**24, 8  # So many eager copies of so many bytes draw a warning.


def count_copy(old: Core, new: Core, changed: PyTree) -> None:
    """Count a write that made `new` from `old`, with the `changed` arrays as copies.

    The count passes from a core to its successor as an attribute, outside the pytree.
    """
    leaves = jax.tree.leaves(changed)
    if any(isinstance(x, jax.core.Tracer) for x in leaves):
        return
    size = sum(x.nbytes for x in leaves)
    copies = vars(new)["_copies"] = vars(old).get("_copies", 0) + (size >= _LARGE)
    if size >= _LARGE and copies == _PATIENCE:
        warn(
            f"each of these calls copies {size / 1e6:,.0f} MB, to leave the old buffer intact. In "
            f"a Python loop, use jaxreplay.ReplayMemory, or donate the buffer: "
            f"jax.jit(jaxreplay.add, donate_argnums=0), with copies of any NumPy arrays."
        )
