"""A train state with a buffer of each kind, and a state of each flashbax bundle.

With a release's `jaxreplay` first on the path, `python -m tests.saving.train_state_cases` writes
that release's fixture: the train state by flax, Orbax and pickle, and each buffer by `save`, to
compare with. It needs `JAX_NUM_CPU_DEVICES=2`. A fixture stands for users' files, and is never
rewritten. That of 0.3.0 has no pickles, fewer buffers in Orbax's file, and no "dummies".
"""

import pickle
import tarfile
import tempfile
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp

import jaxreplay as jr
import jaxreplay.flashbax as fbx
from tests.saving import checkpoint_cases
from tests.saving.checkpoint_cases import FIXTURES
from tests.saving.named_rule import NAMED
from tests.support.kinds import SAMPLERS, Items, Sequences, Transitions, filled

CASES = checkpoint_cases.CASES | {
    "rank": (Transitions(stack=None, n_step=1, padding="repeat"), SAMPLERS["rank"], 2),
    "within": (Sequences(within=True), SAMPLERS["recent"], 2),
    "one_step": (Sequences(1, 1, episodes=False), NAMED, 2),
    "lowest_mass": (Items(evict="lowest_priority"), NAMED, 2),
    "custom": (Transitions(), NAMED, 2),
    "custom_blend": (Items(), jr.Blend([(3, NAMED), (1, jr.Recent(2))]), 2),
}
BUNDLES = {
    "item": (lambda: fbx.make_item_buffer(7, 1, 2, add_batches=True), (3,)),
    "flat": (lambda: fbx.make_flat_buffer(14, 2, 2, add_sequences=True, add_batch_size=2), (2, 3)),
    "prioritised": (
        lambda: fbx.make_prioritised_trajectory_buffer(2, 2, 3, 2, 3, max_length_time_axis=9),
        (2, 4),
    ),
    "queue": (lambda: fbx.make_trajectory_queue(11, 2, 3, 2), (2, 3)),
}
# Every storage and sampler, but not every case, since a leaf takes 300 bytes there
IN_ORBAX = "transitions", "sequences", "mixture", "custom_blend", "sharded", "queue"
STEP = {"id": np.int32(0), "x": np.zeros(2, np.float32)}


def empty(name):
    if name in BUNDLES:
        return BUNDLES[name][0]().init(STEP)
    kind, sampler, _ = CASES[name]
    return kind.make(sampler)


def with_history(name):
    """It has wrapped around, and its priorities have been updated."""
    if name in BUNDLES:
        bundle, state, rng = BUNDLES[name][0](), empty(name), np.random.default_rng(0)
        for _ in range(3):
            state = bundle.add(state, Items().inputs(rng, BUNDLES[name][1]))
        return bundle.sample(state)[0] if name == "queue" else state

    def updated(buffer):
        index = buffer.sample(jax.random.key(0), 6).index
        return buffer.update_priorities(index, np.float32([5, -0.1, 0.3, np.nan, 0.3, 2]))

    kind, _, envs = CASES[name]
    buffer = filled(kind, empty(name), envs=envs)
    buffer = (jax.vmap(updated) if name == "vmapped" else updated)(buffer)
    return filled(kind, buffer, 1, adds=1, envs=envs)


def plain():
    experience = Items().inputs(np.random.default_rng(0), (2, 3))
    return fbx.trajectory_buffer.TrajectoryBufferState(
        experience=experience, current_index=np.int32(1), is_full=np.True_
    )


def write(folder):
    state = {name: with_history(name) for name in CASES | BUNDLES}
    for name, x in state.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(x))
        jr.save(folder / "saved" / name, x.buffer if name in BUNDLES else x)
    state |= {"params": np.arange(3.0, dtype=np.float32), "plain": jax.device_put(plain())}
    (folder / "flax.msgpack").write_bytes(flax.serialization.to_bytes(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(
            folder / "orbax", {name: state[name] for name in (*IN_ORBAX, "params", "plain")}
        )
    (folder / "orbax" / "commit_success.txt").write_text("")  # It names this machine's folder.


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname, entry.mtime = 0, 0, "", "", 0
    return entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        with tarfile.open(FIXTURES / f"train_state_{jr.__version__}.tar.xz", "x:xz") as archive:
            archive.add(folder, ".", filter=anonymous)
