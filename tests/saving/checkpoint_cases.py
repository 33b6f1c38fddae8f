"""A buffer of each kind, with a history.

`JAX_NUM_CPU_DEVICES=2 python -m tests.saving.checkpoint_cases` saves those that today's format has
no fixture of. A fixture is never written again: it stands for users' files.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay as jr
from jaxreplay._src.checkpoints.folders import FORMAT
from tests.support.kinds import KINDS, SAMPLERS, Items, Sequences, Transitions, filled
from tests.support.meshes import make_mesh, sharded

FIXTURES = Path(__file__).parents[1] / "checkpoints"
SAVED = [f"{x.parent.name}/{x.stem}" for x in sorted(FIXTURES.glob("format?/*.npz"))]


class Exotic(Items):
    """Leaves that serializers have trouble with."""

    def make(self, sampler):
        return jr.item_buffer(self.inputs(np.random.default_rng(0), ()), 7, sampler=sampler)

    def inputs(self, rng, shape):
        plain = super().inputs(rng, shape)
        key = jax.random.wrap_key_data(rng.integers(0, 9, (*shape, 2), np.uint32))
        return plain | {
            "x": plain["x"].astype(jnp.bfloat16),
            "key": key,
            "none": np.zeros((*shape, 0)),
        }


class Vmapped(Items):
    def make(self, sampler):
        return jax.vmap(lambda a: Items().make(sampler.replace(alpha=a)))(jnp.array([0.2, 0.9]))

    def add(self, buffer, steps, **options):
        return jax.vmap(lambda member: member.add(steps, **options))(buffer)


class Sharded(Transitions):
    def make(self, sampler):
        return sharded(Transitions(), sampler, make_mesh((2,)))


AGENTS = Transitions("manual", keep_final_obs=True, truncates=False, agents="tree")
CASES = {
    "items": (Exotic(), SAMPLERS["distinct"], 2),
    "transitions": (Transitions("next_step", final_obs=False), SAMPLERS["stored"], 2),
    "sequences": (KINDS["sequences"], SAMPLERS["uniform"], 2),
    "mixture": (KINDS["mixture"], SAMPLERS["segments"], 2),
    "vmapped": (Vmapped(), SAMPLERS["proportional"], 2),
    "sharded": (Sharded(), SAMPLERS["rank"], 4),
    "reservoir": (Items(evict="reservoir"), SAMPLERS["uniform"], 2),
    "lowest_priority": (Items(evict="lowest_priority"), SAMPLERS["proportional"], 2),
    "agents": (AGENTS, SAMPLERS["proportional"], 2),
    "aligned": (Sequences(align="episode"), SAMPLERS["proportional"], 2),
    "recent": (Transitions(), SAMPLERS["recent"], 2),
    "blend": (Items(), SAMPLERS["blend"], 2),
    "custom": (Transitions(), SAMPLERS["custom"], 2),
    "custom_blend": (Items(), SAMPLERS["custom_blend"], 2),
    "lowest": (Items(evict="lowest"), SAMPLERS["uniform"], 2),
    "priority_from": (Sequences(priority_from="last"), SAMPLERS["proportional"], 2),
    "dummies": (Sequences(autoreset="next_step"), SAMPLERS["proportional"], 2),
}


def abstract(name):
    kind, sampler, _ = CASES[name]
    return jax.eval_shape(lambda: kind.make(sampler))


def with_history(name):
    kind, sampler, envs = CASES[name]
    return filled(kind, kind.make(sampler), envs=envs)


def future(name, buffer):
    """What users can see of `buffer` now and after one more rollout, whatever the random draws."""
    kind, _, envs = CASES[name]

    def everything(buffer):
        index = buffer.epoch(jax.random.key(0), 2)
        states = [buffer.sampler_state(index)] if "custom" in name else []
        return buffer.get(index), buffer.priorities(index), *states

    seen = {}
    for time, state in (("now", buffer), ("later", filled(kind, buffer, 1, adds=1, envs=envs))):
        batch, *others = (jax.vmap(everything) if name == "vmapped" else everything)(state)
        seen[time + ".added"] = np.asarray(state.added)
        valid, ids = np.asarray(batch.valid), np.asarray(kind.ids(batch.data))
        order = np.argsort(ids[valid], kind="stable")
        for path, leaf in jax.tree.leaves_with_path((batch, *others)):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                leaf = jax.random.key_data(leaf)
            leaf = np.asarray(leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None)
            seen[time + jax.tree_util.keystr(path)] = leaf[valid][order]
    return seen


if __name__ == "__main__":
    folder = FIXTURES / f"format{FORMAT}"
    for name in CASES:
        if not (folder / name).exists():
            jr.save(folder / name, with_history(name))
            np.savez_compressed(folder / f"{name}.npz", **future(name, with_history(name)))
