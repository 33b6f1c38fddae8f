"""A buffer far larger than the process, on Linux.

python -m benchmarks.footprint.mapped [--gigabytes N]
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import numpy as np

import jaxreplay
from benchmarks.footprint.peak import PrivatePeak

FRAME, ENVS, TIME, STACK, N_STEP, BATCH, DRAWS = 84 * 84, 8, 64, 4, 3, 32, 500
_NOISE = np.random.default_rng(0).integers(256, size=(251, FRAME), dtype=np.uint8)


def frame(number: np.ndarray) -> np.ndarray:
    """Noise that starts with the step's number."""
    pixels = _NOISE[number % len(_NOISE)]
    pixels[..., :4] = number[..., None].astype("<u4").view(np.uint8)
    return pixels.reshape(*number.shape, 84, 84)


def fill_and_sample(capacity: int, folder: Path) -> bool:
    memory = jaxreplay.ReplayMemory(
        jaxreplay.transition_buffer,
        jaxreplay.Step(np.zeros((84, 84), np.uint8), 0, 0.0, False, False),
        capacity,
        num_envs=ENVS,
        autoreset="next_step",
        n_step=N_STEP,
        frame_stack=STACK,
        padding="repeat",
        sampler=jaxreplay.Proportional(),
        store=folder,
    )
    never, start = np.zeros((TIME, ENVS), bool), time.perf_counter()
    for first in range(0, capacity + never.size, never.size):  # past the end, so that it wraps
        number = first + np.arange(never.size).reshape(never.shape)
        memory.add(jaxreplay.Step(frame(number), number, never, never, never))
    print(f"filled {len(memory):,} transitions in {time.perf_counter() - start:.1f} s")

    right, seconds = True, []
    for _ in range(DRAWS):
        start = time.perf_counter()
        batch = memory.sample(BATCH)
        obs, next_obs, number = map(
            np.asarray, (batch.data.obs, batch.data.next_obs, batch.data.action)
        )
        seconds.append(time.perf_counter() - start)
        stacked = number[:, None] + ENVS * np.arange(1 - STACK, 1)
        for got, ahead in (obs, 0), (next_obs, N_STEP):
            right &= np.array_equal(got, np.moveaxis(frame(stacked + ENVS * ahead), 1, -1))
    print(f"{DRAWS} batches of {BATCH}: median {np.median(seconds) * 1e3:.1f} ms, right: {right}")
    return right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=7.056, help="default: a million frames")
    parser.add_argument("--folder", default=".", help="on a disk, and not in a tmpfs")
    args = parser.parse_args()
    (peak := PrivatePeak(daemon=True)).start()
    frames = round(args.gigabytes * 1e9 / FRAME)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        right = fill_and_sample(frames, Path(folder))
    ratio = frames * FRAME / peak.bytes
    print(f"{frames * FRAME / 1e9:.2f} GB on disk is {ratio:.1f} times the peak private memory")
    sys.exit(0 if right and ratio >= 10 else "a target was missed")
