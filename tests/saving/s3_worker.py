"""Saves to moto's S3 server. Run it only as `test_folders.py` does, inside `.ci/loopback`."""

import logging
import os
import tempfile
import urllib.request

import numpy as np
import psutil
import pytest
import tensorstore as ts
from moto.server import ThreadedMotoServer

import jaxreplay as jr
from jaxreplay._src.checkpoints import folders
from tests.saving.checkpoint_cases import FIXTURES
from tests.saving.test_folders import full_of, value_at


def main():
    assert [name for name, x in psutil.net_if_stats().items() if x.isup] == ["lo"]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/bucket", method="PUT")).close()

    def at(path):
        return {
            "driver": "s3",
            "bucket": "bucket",
            "path": path,
            "endpoint": endpoint,
            "aws_region": os.environ["AWS_REGION"],
            "aws_credentials": {"type": "environment"},  # The default would ask other sources too.
            "s3_request_retries": {"max_retries": 1, "initial_delay": "0.01s"},
        }

    def keys(path):
        return [key.decode() for key in ts.KvStore.open(at(path)).result().list().result()]

    def copy(source, target):
        source, target = (ts.KvStore.open(x).result() for x in (source, target))
        for key in source.list().result():
            target.write(key, source.read(key).result().value).result()

    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        value_at(at("replay"))
    for path, value in ("replay", 1), ("replay2", 2), ("replay/", 3):
        jr.save(at(path), full_of(value))
    assert (value_at(at("replay")), value_at(at("replay2"))) == (3, 2)
    assert len({key.partition("/")[0] for key in keys("replay/")}) == 2  # a manifest, a subfolder

    memory = jr.ReplayMemory(jr.item_buffer, np.zeros(64), 4, store="host")
    memory.add(np.arange(64))
    memory.save(at("memory"))
    memory.clear()
    memory.load(at("memory"))
    assert memory.peek(1).data.tolist() == [list(range(64))]

    # A checkpoint may be copied in either direction.
    copy(f"{(FIXTURES / 'format1' / 'items').as_uri()}/", at("old/"))
    assert jr.load(at("old")).added == 24
    with tempfile.TemporaryDirectory() as folder:
        copy(at("replay/"), f"file://{folder}/")
        assert value_at(folder) == 3

    # The server goes away before a commit. moto keeps its objects for the next server.
    def stop_and_commit(*args, commit=folders.commit):
        folders.commit = commit
        server.stop()
        commit(*args)

    folders.commit = stop_and_commit
    with pytest.raises(OSError, match="cannot read"):
        jr.save(at("replay"), full_of(4))
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    assert value_at(at("replay")) == 3
    jr.save(at("replay"), full_of(5))
    assert len({key.partition("/")[0] for key in keys("replay/")}) == 2

    # It goes away during a background save. The memory keeps its adds, and can be saved elsewhere.
    folders.commit = stop_and_commit
    future = memory.save(at("memory"), wait=False)
    memory.add(np.ones(64))
    assert isinstance(future.exception(), OSError)
    with tempfile.TemporaryDirectory() as folder:
        memory.save(folder)
        assert jr.load(folder).peek(2).data[:, 2].tolist() == [2, 1]


if __name__ == "__main__":
    main()
