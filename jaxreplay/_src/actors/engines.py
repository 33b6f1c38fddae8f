"""Where workers run. Both engines answer each request for a chunk with a future."""

import os
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from jaxreplay._src.actors.worker import Chunk, Job, Worker
from jaxreplay._src.records import PyTree


class Threads:
    """Daemon threads, so that one that hangs cannot keep the process alive."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def packed(self, weights: PyTree) -> Any:
        """The weights as `request` takes them. It is called once for each version that is sent."""
        return weights

    def start(self, number: int, restarts: int) -> tuple["_Thread", Future[Any]]:
        """A worker, and a future that is done once it runs."""
        thread = _Thread(Worker(self._job, number, restarts), f"jaxreplay actor {number}")
        thread.start()
        (started := Future[None]()).set_result(None)
        return thread, started

    def request(self, thread: "_Thread", *args: Any) -> Future[Chunk]:
        """Call `Worker.collect`, after the earlier requests."""
        thread.requests.put((future := Future[Chunk](), *args))
        return future

    def stop(self, threads: Sequence["_Thread"], seconds: float) -> list["_Thread"]:
        """Close the workers, wait so long for them at most, and return those that still run."""
        for thread in threads:
            thread.worker.is_over = True
            thread.requests.put(None)
        deadline = time.monotonic() + seconds
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return [thread for thread in threads if thread.is_alive()]


class _Thread(threading.Thread):
    def __init__(self, worker: Worker, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.worker = worker
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> None:
        for future, *args in iter(self.requests.get, None):
            try:
                future.set_result(self.worker.collect(*args))
            except Exception as error:
                future.set_exception(error)
        self.worker.close()


class Ray:
    """A Ray actor for each worker. Its methods mean what those of `Threads` do."""

    def __init__(self, job: Job, options: Mapping[str, Any]) -> None:
        try:
            import ray
        except ImportError as error:
            raise ImportError("engine='ray' needs Ray: install jaxreplay's extra `ray`.") from error
        if not ray.is_initialized():
            raise RuntimeError("engine='ray' needs a running Ray. Call ray.init first.")
        if own := sorted(options.keys() & {"max_restarts", "max_task_retries", "max_concurrency"}):
            raise ValueError(
                f"ray_options cannot set {own[0]}: Actors restarts its workers itself, and needs "
                f"their chunks in order."
            )
        resources = options.get("resources") or {}
        has_accelerator = options.get("num_gpus") or any("TPU" in name for name in resources)
        self._settings = {"jax_enable_x64": jax.config.jax_enable_x64}  # type: ignore[attr-defined]
        self._settings |= {} if has_accelerator else {"jax_platforms": "cpu"}
        self._ray, self._remote = ray, ray.remote(_RayWorker).options(**options)
        self._job, self._options = ray.put(ray.cloudpickle.dumps(job)), dict(options)

    def packed(self, weights: PyTree) -> Any:
        return self._ray.put(jax.device_get(weights))

    def start(self, number: int, restarts: int) -> tuple[Any, Future[Any]]:
        worker = self._remote.remote(self._settings, self._job, number, restarts)
        return worker, worker.is_running.remote().future()

    def request(self, worker: Any, *args: Any) -> Future[Chunk]:
        return worker.collect.remote(*args).future()

    def stop(self, workers: Sequence[Any], seconds: float) -> list[Any]:
        if not self._ray.is_initialized():  # Any call would start Ray again.
            return []
        try:
            closing = [worker.close.remote() for worker in workers]
            self._ray.wait(closing, num_returns=len(closing), timeout=seconds)
        finally:
            for worker in workers:
                self._ray.kill(worker)
        return []

    def why_pending(self, count: int) -> str:
        """What to tell of a worker that has not been started."""
        held = {x: n for x, n in self._ray.cluster_resources().items() if "node:" not in x}
        return (
            f"Each of the {count} actors asks for ray_options={self._options}, and the cluster has "
            f"{held} in all. Add machines, run fewer actors, or ask for less: with "
            f"'num_gpus': 1 / {count}, they share one GPU."
        )


class _RayWorker(Worker):
    def __init__(self, settings: dict[str, Any], job: bytes, number: int, restarts: int) -> None:
        from ray import cloudpickle

        # JAX would take most of a GPU at once, which the learner or other workers may share.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        # The job comes as bytes, since any array that `act` holds would choose JAX's back end.
        for name, value in settings.items():
            jax.config.update(name, value)
        super().__init__(cloudpickle.loads(job), number, restarts)

    def is_running(self) -> None:
        """Ray answers this once it has scheduled the worker."""
