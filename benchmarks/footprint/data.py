"""Moving data, on a CPU under Linux: python -m benchmarks.footprint.data [--gibibytes N]"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
import timeit
import tracemalloc
from pathlib import Path

import jax
import numpy as np

import jaxreplay
from benchmarks.common.timing import Contender, nbytes, race
from benchmarks.footprint.peak import PrivatePeak, private_bytes, with_peak


def half_cheetah(steps: int) -> dict[str, np.ndarray]:
    """Random numbers in the shapes of D4RL's HalfCheetah sets, with episodes of 1,000 steps."""
    rng = np.random.default_rng(0)
    obs = rng.random((steps // 1000, 1001, 17), np.float32)
    return {
        "observations": obs[:, :-1].reshape(-1, 17),
        "next_observations": obs[:, 1:].reshape(-1, 17),
        "actions": rng.random((steps, 6), np.float32),
        "rewards": rng.random(steps, np.float32),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % 1000 == 999,
    }


def loading(steps: int) -> bool:
    data = half_cheetah(steps)
    contenders = {
        "from_dataset": Contender(lambda: jaxreplay.from_dataset(data), 1),
        "copy": Contender(lambda: [x.copy() for x in data.values()], 1),
    }
    ours, copy = race(contenders).values()
    ratios = [a / b for a, b in zip(ours["rounds"], copy["rounds"], strict=True)]
    buffer, grown = with_peak(lambda: jaxreplay.from_dataset(data))
    ratio, memory = statistics.median(ratios), grown / nbytes(buffer)
    print(
        f"{int(buffer.size):,} transitions in {ours['microseconds'] / 1e3:,.0f} ms: {ratio:.1f} "
        f"({min(ratios):.1f} - {max(ratios):.1f}) times a copy of the arrays; target 10. Peak "
        f"memory beside the source: {memory:.2f} times the buffer's {nbytes(buffer) / 1e6:,.0f} "
        f"MB; target 1.5."
    )
    return buffer.size == steps and ratio < 10 and memory < 1.5


def transferring(rows: int = 5_000_000) -> bool:
    def make() -> jaxreplay.Buffer:
        options = {"num_envs": 8, "autoreset": "next_step", "sampler": jaxreplay.Proportional()}
        example = jaxreplay.Step(np.zeros(3, np.float32), 0, 0.0, False, False)
        return jaxreplay.transition_buffer(example, rows, **options)

    ends = np.random.default_rng(0).random((rows // 8, 8)) < 0.01
    source = make().add(
        jaxreplay.Step(np.ones((*ends.shape, 3), np.float32), ends, ends, ends, ends)
    )
    source, target = jax.block_until_ready((source, make()))
    moved, grown = with_peak(lambda: jaxreplay.transfer(source, target))
    print(
        f"transfer of {rows:,} small rows: peak memory {grown / nbytes(target):.2f} times the "
        f"target's {nbytes(target) / 1e6:,.0f} MB; target 2."
    )
    return moved.size == source.size and grown < 2 * nbytes(target)


def exporting(rows: int = 500_000) -> bool:
    """`episodes` of two stores, of which one is ten times as large. NumPy's arrays are traced."""
    seconds, peaks = [], []
    for steps in rows, 10 * rows:
        buffer = jaxreplay.from_dataset(half_cheetah(steps))

        def export(buffer: jaxreplay.Buffer = buffer) -> int:
            return sum(len(episode["rewards"]) for episode in jaxreplay.episodes(buffer))

        assert export() == steps
        seconds.append(min(timeit.repeat(export, number=1, repeat=3)))
        tracemalloc.start()
        export()
        peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
        tracemalloc.stop()
    _, grown = with_peak(export)
    print(
        f"episodes of {rows:,} steps in {seconds[0]:.2f} s and {peaks[0]:.0f} MB of arrays; ten "
        f"times as many take {seconds[1] / seconds[0]:.1f} times as long, and {peaks[1]:.0f} MB. "
        f"The process grew by {grown / 1e6:.0f} MB; targets 12 times, and no more memory."
    )
    return seconds[1] < 12 * seconds[0] and peaks[1] < 1.1 * peaks[0]


def streaming(gibibytes: float, folder: Path) -> bool:
    """Frames in a mapped file go into a memory on disk, in turns with copies of that file."""
    steps = int(gibibytes * 2**30 / 84**2)
    frames = np.lib.format.open_memmap(folder / "frames.npy", "w+", np.uint8, (steps, 84, 84))
    frames[:] = np.arange(steps).astype(np.uint8)[:, None, None]
    frames.flush()
    t = np.arange(steps)
    data = {"observations": frames, "actions": t, "rewards": t, "terminals": t % 1000 == 999}
    example = jaxreplay.Step(frames[0], 0, 0.0, False, False)
    options = {"num_envs": 1, "autoreset": "next_step", "store": folder / "store"}
    before, ratios, is_right = private_bytes(), [], True
    (peak := PrivatePeak(daemon=True)).start()
    for _ in range(3):
        start = time.perf_counter()
        shutil.copyfile(folder / "frames.npy", folder / "copy.npy")
        copy = time.perf_counter() - start
        (folder / "copy.npy").unlink()
        start = time.perf_counter()
        memory = jaxreplay.ReplayMemory(jaxreplay.transition_buffer, example, steps, **options)
        jaxreplay.from_dataset(data | {"timeouts": t < 0}, into=memory)
        ratios.append((time.perf_counter() - start) / copy)
        batch = memory.sample(64).data
        is_right &= bool((batch.obs == batch.action[:, None, None] % 256).all())
        del memory
    ratio, grown = statistics.median(ratios), peak.bytes - before
    print(
        f"{gibibytes:g} GiB into a store on disk: {ratio:.1f} ({min(ratios):.1f} - "
        f"{max(ratios):.1f}) times a copy of the file, of {copy:.1f} s; target 3. Private memory "
        f"rose by {grown / 1e6:,.0f} MB; target 400."
    )
    return is_right and ratio <= 3 and grown <= 400e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=4, help="of the mapped data set")
    jax.config.update("jax_platforms", "cpu")
    with tempfile.TemporaryDirectory(dir=".") as folder:
        met = [streaming(parser.parse_args().gibibytes, Path(folder))]
    met += [loading(10**6), loading(10**7), transferring(), exporting()]
    sys.exit(0 if all(met) else "a target was missed")
