"""How long a `ReplayMemory` holds up a robot's adds, and a learner during a save. For Linux.

python -m benchmarks.speed.stalls robot|save [--store device|host|compressed]
"""

import argparse
import itertools
import tempfile
import threading
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreplay
from benchmarks.footprint.peak import private_bytes, with_peak

_RNG = np.random.default_rng(0)
_IMAGES = _RNG.integers(256, size=(31, 128, 128, 3), dtype=np.uint8)


def _step(t: int) -> jaxreplay.Step:
    obs, final = ({"wrist": _IMAGES[x % 31], "side": _IMAGES[x % 29]} for x in (t, t + 1))
    return jaxreplay.Step(obs, t, 0.0, False, False, final)


def _memory(capacity: int, store: Any) -> jaxreplay.ReplayMemory:
    options = {"num_envs": 1, "autoreset": "manual", "sampler": jaxreplay.Proportional()}
    make = jaxreplay.transition_buffer
    return jaxreplay.ReplayMemory(make, _step(0), capacity, store=store, **options)


def _learn(kernels: list[jax.Array], batch: jaxreplay.Batch) -> tuple[Any, jax.Array, None]:
    def loss(kernels: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        x = jnp.concatenate(list(batch.data.obs.values()), -1) / 255
        for kernel in kernels:
            axes = "NHWC", "HWIO", "NHWC"
            x = jax.nn.relu(
                jax.lax.conv_general_dilated(x, kernel, (4, 4), "SAME", None, None, axes)
            )
        errors = x.mean((1, 2, 3)) - batch.data.reward
        return jnp.mean(batch.weight * errors**2), errors

    grads, errors = jax.grad(loss, has_aux=True)(kernels)
    return [x - 1e-3 * grad for x, grad in zip(kernels, grads, strict=True)], errors, None


def robot(store: Any, folder: str, seconds: float) -> None:
    """Two cameras at 20 Hz, from the first add on, beside a learner that compiles and saves."""
    memory, took = _memory(2000, store), []

    def act() -> None:
        for t in range(int(20 * seconds)):
            step, start = _step(t), time.perf_counter()
            memory.add(step)
            if t % 50 == 49:
                memory.end_episodes(final_obs=step.final_obs)
            took.append(time.perf_counter() - start)
            time.sleep(max(0.05 - took[-1], 0))

    (thread := threading.Thread(target=act)).start()
    time.sleep(1)
    kernels = [np.float32(_RNG.normal(0, 0.1, (4, 4, n, 8))) for n in (6, 8, 8)]
    calls = itertools.count()
    while thread.is_alive():
        kernels, _ = memory.train(_learn, kernels, 16, updates=20)
        if (call := next(calls)) % 4 == 1:
            memory.save(folder, wait=call % 8 == 1)
    memory.save(folder)
    median, most, longest = 1e3 * np.quantile(took, [0.5, 0.99, 1])
    print(
        f"{len(took)} adds beside {call + 1} calls of train, in ms: median {median:.2f}, ", end=""
    )
    print(f"99% under {most:.1f}, longest {longest:.1f}")


def save(store: Any, folder: str, gigabytes: float) -> None:
    """A full memory of noise is saved, while a loop adds a step and trains on a batch.

    A pause stands for the learner's work, so that it does not compete with the save for cores.
    """

    def learn(state: None, batch: jaxreplay.Batch) -> tuple[None, jax.Array, jax.Array]:
        errors = batch.data.obs["wrist"][:, 0, 0, 0] + batch.data.obs["side"][:, 0, 0, 0] / 2
        return state, errors, errors

    capacity = round(gigabytes * 1e9 / (2 * _IMAGES[0].nbytes))
    memory, steps = _memory(capacity, store), map(_step, itertools.count())
    for step in itertools.islice(steps, capacity):
        memory.add(step)

    def loop(goes_on: Any) -> list[float]:
        took: list[float] = []
        while goes_on(took):
            start = time.perf_counter()
            memory.add(next(steps))
            jax.block_until_ready(memory.train(learn, None, 16))
            took.append(time.perf_counter() - start)
            time.sleep(0.05)
        return took

    def saving() -> tuple[float, list[float]]:
        start, future = time.perf_counter(), memory.save(folder, wait=False)
        call, took = time.perf_counter() - start, loop(lambda _: not future.done())
        future.result()
        return call, took

    usual = np.median(loop(lambda took: len(took) < 50))
    print(f"{gigabytes} GB, store={store!r}. An update takes {usual * 1e3:.1f} ms alone.")
    for which in "first", "second":  # The first compiles.
        added, before = memory.added, private_bytes()
        (call, took), growth = with_peak(saving)
        print(
            f"{which} save: the call took {call:.3f} s. Meanwhile {len(took)} updates took "
            f"{sum(took):.1f} s, the longest {max(took):.3f}, and in all "
            f"{sum(took) - len(took) * usual:.2f} more than alone. Memory grew by "
            f"{growth / before:.0%}."
        )
    saved = jaxreplay.ReplayMemory.open(folder, store="host", continue_episodes=True)
    for ages in np.array_split(np.arange(1, capacity), 100):
        data, t = (
            saved.get(saved.index_at(np.resize(ages, capacity // 100 + 1))).data,
            added - 1 - ages,
        )
        assert (np.asarray(data.action)[: len(t)] == t).all()
        assert (np.asarray(data.obs["wrist"])[: len(t)] == _IMAGES[t % 31]).all()
    print("The checkpoint holds exactly the steps of the moment of the call.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=("robot", "save"))
    parser.add_argument("--store", default="host")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--gigabytes", type=float, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        if args.work == "robot":
            robot(args.store, temporary, args.seconds)
        else:
            save(args.store, temporary, args.gigabytes)
