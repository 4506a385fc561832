"""The directory's and the nodes' own commands and probes. No Kubernetes cluster is involved."""

import subprocess

import pytest

from tests.deploy.pods import cluster_of, needs_pods
from tests.net import certificates

pytestmark = needs_pods

OPEN = "from tensorferry import Store; store = Store('/run/tensorferry/node.sock', transport='shm')"


def test_an_engines_pod_waits_for_its_node_and_readiness_follows_the_directory():
    with cluster_of(3) as cluster:
        directory, engine = cluster.start_directory(), cluster.pod("prefill")
        node = cluster.pod("node", CAPACITY="32Mi")
        waiting = engine.launch(engine.spec["initContainers"][0], stderr=subprocess.PIPE)
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.5)
        node.start().await_probe("startupProbe")
        assert (waiting.communicate(timeout=60)[1], waiting.returncode) == (b"", 0)
        assert engine.run_python(f"{OPEN}; store.set('key', 7); print(store.get('key'))") == "7\n"
        directory.terminate()
        node.await_probe("readinessProbe", passing=False)
        assert "valkey://directory:6379" in node.request("metrics", "/readyz")[1]
        assert node.passes("livenessProbe")
        directory.start()
        node.await_probe("readinessProbe")
        assert node.terminate() == 0


@pytest.mark.slow
@pytest.mark.parametrize("patch", ["rdma", "tls"])
def test_a_value_crosses_hosts_after_its_nodes_pod_was_replaced(patch, tmp_path):
    with cluster_of(6, patch) as cluster:
        ca = certificates.make(tmp_path, "ca")
        cluster.add_tls(*certificates.make(tmp_path, "pods", ca), ca[0])
        cluster.start_directory()
        first, second = cluster.start_node("a"), cluster.start_node("b")
        prefill, decode = cluster.pod("prefill", "a"), cluster.pod("decode", "b")
        first.await_probe("readinessProbe")
        prefill.run_python(f"{OPEN}; store.set('key', bytes(100_000))")
        assert first.terminate() == 0
        replacement = cluster.start_node("a")  # As in Kubernetes, it has another address.
        for node in (replacement, second):
            node.await_probe("readinessProbe")
        report = "print(len(store.get('key')), len(store.stats()['cluster']['nodes']))"
        assert decode.run_python(f"{OPEN}; {report}") == "100000 2\n"
        if patch == "tls":
            assert "requires a client certificate" in decode.run_python(
                "import os, tensorferry\n"
                "del os.environ['TENSORFERRY_TLS_CERT'], os.environ['TENSORFERRY_TLS_KEY']\n"
                "del os.environ['TENSORFERRY_TLS_CLIENT_CA']\n"
                f"try: tensorferry.Store('{second.address}:7460')\n"
                "except tensorferry.Unauthorized as error: print(error)"
            )
