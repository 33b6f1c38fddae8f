import os
import socket

import pytest

from tests.support.pages import ROOT


@pytest.fixture(scope="session")
def on_loopback():
    interfaces = [name for _, name in socket.if_nameindex()]
    assert interfaces == ["lo"] and "RAY_USAGE_STATS_ENABLED" in os.environ, "use `make test-ray`"


@pytest.fixture(scope="session")
def cluster(on_loopback):
    """Starts Ray, and gives a function that adds a node with these resources."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    def add_node(**resources):
        ports = dict.fromkeys(["node_manager_port", "min_worker_port", "max_worker_port"], 0)
        own = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0, **resources}, **ports}
        addresses = {"node_ip_address": "127.0.0.1", "gcs_address": gcs}
        params = RayParams(
            **addresses,
            **own,
            object_store_memory=2**27,
            include_log_monitor=False,
            dashboard_agent_listen_port=None,
        )
        return Node(params, head=False)

    os.environ["PYTHONPATH"] = str(ROOT)  # Workers import the tests' actors.
    preallocation = os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE")  # Workers must choose it.
    no_accelerators = {"num_gpus": 0, "resources": {"TPU": 0}}
    ray.init("local", _node_ip_address="127.0.0.1", include_dashboard=False, **no_accelerators)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = preallocation
    gcs = ray.get_runtime_context().gcs_address
    yield add_node
    ray.shutdown()


@pytest.fixture(params=["threads", pytest.param("ray", marks=pytest.mark.ray)])
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param
