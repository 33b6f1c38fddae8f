"""What `store="compressed"` takes for real Atari frames and for noise, and its speed. For Linux.

python -m benchmarks.footprint.compressed GAME|noise [--steps N]
python -m benchmarks.footprint.compressed GAME --speed
"""

import argparse
import ctypes
import gc
from typing import Any

import numpy as np
from ale_py.vector_env import AtariVectorEnv
from tqdm import trange

import jaxreplay
from benchmarks.common import timing
from benchmarks.footprint.peak import private_bytes

_RNG = np.random.default_rng(0)


def _recorded(game: str, envs: int, capacity: int, store: str) -> tuple[Any, Any]:
    options = {"frame_stack": 4, "n_step": 3, "sampler": jaxreplay.Proportional(), "store": store}
    ale = AtariVectorEnv(game, envs, stack_num=1)
    env, memory = jaxreplay.gymnasium.record(ale, capacity, **options)
    env.reset(seed=0)
    return env, memory


def _in_use() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return private_bytes()


def footprint(game: str, steps: int) -> None:
    """What deleting a full memory gives back: its frames, its other leaves and its bookkeeping."""
    if game == "noise":
        frame = np.zeros((84, 84), np.uint8)
        memory = jaxreplay.ReplayMemory(jaxreplay.item_buffer, frame, steps, store="compressed")
        for _ in trange(steps // 8, disable=None):
            memory.add(_RNG.integers(256, size=(8, 84, 84), dtype=np.uint8))
    else:
        env, memory = _recorded(game, 8, steps, "compressed")
        for _ in trange(steps // 8, disable=None):
            env.step(env.action_space.sample())
        ale = env.unwrapped  # noqa: F841 (It stays, so that only the memory is counted.)
        del env
    held, full = len(memory), _in_use()
    del memory
    each = (full - _in_use()) / steps
    print(
        f"{game}: {held:,} examples take {each:,.0f} bytes a step, {each / 84**2:.2f} of a raw "
        f"frame. The whole process took {full / 1e9:.2f} GB."
    )


def speed(game: str) -> None:
    """DQN's loop through `record`. The learner does nearly nothing, so that the store shows."""

    def learn(state: Any, batch: jaxreplay.Batch) -> tuple[Any, Any, None]:
        t = batch.data
        return state, (t.next_obs / 255 - t.obs / 255).reshape(32, -1)[:, ::99].sum(1), None

    def contender(store: str) -> timing.Contender:
        env, memory = _recorded(game, 1, 100_000, store)
        for _ in range(2000):
            env.step(env.action_space.sample())

        def step(_: int) -> Any:
            for _ in range(4):
                env.step(env.action_space.sample())
            return memory.train(learn, None, 32)

        return timing.looped(step)

    results = timing.race({store: contender(store) for store in ("host", "compressed")})
    host, compressed = (x["microseconds"] for x in results.values())
    print(f"{game}: four steps and a batch take {compressed:,.0f} µs, and {host:,.0f} on the host.")
    print(f"That is {host / compressed:.2f} of the speed.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", help="such as breakout, or noise")
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--speed", action="store_true")
    args = parser.parse_args()
    speed(args.game) if args.speed else footprint(args.game, args.steps)
