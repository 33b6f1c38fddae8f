"""Where workers run. Both engines answer each request for a chunk with a future."""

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

    CAN_KILL = False

    def __init__(self, job: Job) -> None:
        self._job = job

    def packed(self, weights: PyTree) -> Any:
        """The weights as `request` takes them. It is called once for each version that is sent."""
        return weights

    def start(self, number: int, restarts: int) -> "_Thread":
        thread = _Thread(Worker(self._job, number, restarts), f"jaxreplay actor {number}")
        thread.start()
        return thread

    def request(self, thread: "_Thread", has_new_weights: bool, weights: Any) -> Future[Chunk]:
        thread.requests.put((future := Future[Chunk](), has_new_weights, weights))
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

    CAN_KILL = True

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
        self._job = ray.put(ray.cloudpickle.dumps(job))

    def packed(self, weights: PyTree) -> Any:
        return self._ray.put(jax.device_get(weights))

    def start(self, number: int, restarts: int) -> Any:
        return self._remote.remote(self._settings, self._job, number, restarts)

    def request(self, worker: Any, has_new_weights: bool, weights: Any) -> Future[Chunk]:
        return worker.collect.remote(has_new_weights, weights).future()

    def stop(self, workers: Sequence[Any], seconds: float) -> list[Any]:
        try:
            closing = [worker.close.remote() for worker in workers]
            self._ray.wait(closing, num_returns=len(closing), timeout=seconds)
        finally:
            for worker in workers:
                self._ray.kill(worker)
        return []


class _RayWorker(Worker):
    def __init__(self, settings: dict[str, Any], job: bytes, number: int, restarts: int) -> None:
        from ray import cloudpickle

        # The job comes as bytes, since any array that `act` holds would choose JAX's back end.
        for name, value in settings.items():
            jax.config.update(name, value)
        super().__init__(cloudpickle.loads(job), number, restarts)
