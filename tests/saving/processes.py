"""A JAX run of two processes on loopback, each with two CPU devices."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax

from tests.support.pages import ROOT


def run_two(module, folder):
    """What the `main` that `module` passes to `join` returns in each process."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, env = [sys.executable, "-m", module, address, folder], {"JAX_PLATFORMS": "cpu"}
    workers = [
        subprocess.Popen([*command, str(i)], env=os.environ | env, cwd=ROOT, stdout=subprocess.PIPE)
        for i in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def join(main):
    """Run `main(folder, process)` as one of the two."""
    address, folder, process = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    result = main(folder, process)
    jax.distributed.shutdown()
    print(json.dumps(result))
