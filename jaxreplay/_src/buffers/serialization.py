"""How a buffer shows to JAX's pytrees and to flax, and so in a stored train state."""

import hashlib
import json
from typing import Any

import jax
from flax import serialization

from jaxreplay._src.buffers.routing import Router


def fingerprint(router: Router) -> str:
    """A name that only buffers of the same settings, shapes and dtypes share, in any process."""
    settings = json.dumps(router.config.to_json()["settings"])
    return f"settings_{hashlib.sha256(settings.encode()).hexdigest()[:16]}"


def register(cls: Any) -> None:
    """Make `cls` a pytree whose one child, the router, has the fingerprint as its key.

    Small leaves are packed into shared arrays, so buffers of different settings can have leaves
    of the same shapes. Tools that go by keys, such as Orbax, then still tell them apart.
    """
    jax.tree_util.register_pytree_with_keys(
        cls,
        lambda x: ([(jax.tree_util.DictKey(x._fingerprint), x._router)], x._fingerprint),
        lambda known, children: cls(*children, known),
        lambda x: ([x._router], x._fingerprint),
    )

    def from_state_dict(buffer: Any, state: dict[str, Any]) -> Any:
        if (saved := state.get(buffer._fingerprint)) is not None:
            router = serialization.from_state_dict(buffer._router, saved)
            # flax checks no shapes. A stack of buffers has leading axes beyond the example's.
            pairs = zip(jax.tree.leaves(router), jax.tree.leaves(buffer), strict=True)
            if all(x.shape[x.ndim - like.ndim :] == like.shape for x, like in pairs):
                return buffer._with(router)
        raise ValueError(
            f"the saved buffer has other settings, shapes or dtypes than {buffer}, or it is from "
            f"another release or kind of device. Restore it where and as it was made. To move it "
            f"on, use jaxreplay.save and load, and to change its settings, jaxreplay.transfer."
        )

    serialization.register_serialization_state(
        cls, lambda x: {x._fingerprint: serialization.to_state_dict(x._router)}, from_state_dict
    )
