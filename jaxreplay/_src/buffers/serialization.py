"""How a buffer shows to JAX's pytrees, and so to Orbax and other tools that store their leaves.

The leaves' paths, shapes, dtypes and meanings are a stored format, and so is the key made here.
"""

import copy
import hashlib
import json
import re
from typing import Any

import jax

from jaxreplay._src.buffers.routing import Router
from jaxreplay._src.config import BufferConfig, Config
from jaxreplay._src.storage.table import Table

_LONGEST_KEY = 180  # Orbax may name a file by a leaf's whole path, and names end at 255 bytes.
_HASH_DIGITS = 12
# A key leaves these out. Never change one. A config's JSON already leaves out the later options.
_DEFAULTS = {
    "n_step": 1,
    "padding": "zero",
    "period": 1,
    "episode_end": None,
    "within_episode": False,
    "sampler": "Uniform",
    "replace": True,
    "epsilon": 1e-6,
    "new_priority": "seen",
    "segments": None,
}


def fingerprint(router: Router) -> str:
    """A name that only buffers of the same settings, leaves and layout share, in any process.

    It starts with the settings in words, so that a person can read them in another tool's error.
    """
    names, pools = router.config.names, list(map(_settings, router.config.pools))
    layouts = [_layout(core.table) for core in router.cores]
    digest = hashlib.sha256(json.dumps([names, pools, layouts], sort_keys=True).encode())
    common = {key: x for key, x in pools[0].items() if all(own.get(key) == x for own in pools)}
    words = ["mixture"] * bool(names) + _words(common)
    for name, own in zip(names, pools, strict=False):
        words += ["pool", name, *_words({key: own[key] for key in own.keys() - common.keys()})]
    text = re.sub(r"[^A-Za-z0-9]+", "_", "_".join(words))[: _LONGEST_KEY - _HASH_DIGITS - 1]
    return f"{text}_{digest.hexdigest()[:_HASH_DIGITS]}"


def _settings(pool: Config) -> dict[str, Any]:
    return _without_defaults(BufferConfig((pool,)).to_json()["settings"])


def _without_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    own = {key: x for key, x in settings.items() if (key, x) not in _DEFAULTS.items()}
    if not any(own.get("frame_stack", ())):
        own.pop("frame_stack", None)
    if "members" in own:
        own["members"] = list(map(_without_defaults, own["members"]))
    return own


def _words(value: Any) -> list[str]:
    """Settings in words. Those that describe leaves would be too long, and only enter the hash."""
    if isinstance(value, list):
        return [word for x in value for word in _words(x)]
    if isinstance(value, float):  # 0.01 is "0p01", and 1e-05 is "1em05".
        return [str(value).replace(".", "p").replace("-", "m")]
    if not isinstance(value, dict):
        return [str(value)]
    words = [value.get("storage", "")]
    for key in sorted(value.keys() - {"storage", "state", "params", "sampler", "members"}):
        words += [] if key.startswith("leaf ") else [key, *_words(value[key])]
    members = [{"sampler": "Uniform"} | x for x in value.get("members", ())]
    return [*words, value.get("sampler", ""), *_words(members)]


def _layout(table: Any) -> Any:
    """Where each leaf lies in the table's arrays. A TPU lays them out otherwise."""
    if not isinstance(table, Table):  # A stand-in for a table is never stored.
        return None
    return [
        [x.carrier.name, x.pieces, [[part.leaf for part in parts] for _, parts, _ in x._runs()]]
        for x in table.blocks
    ]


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
    # `copy` would otherwise go through a pickle, which forgets the mesh.
    cls.__copy__ = lambda x: jax.tree.map(lambda leaf: leaf, x)
    cls.__deepcopy__ = lambda x, memo: jax.tree.map(lambda leaf: copy.deepcopy(leaf, memo), x)
