"""tests/deploy has the readiness of a node whose directory goes and returns."""

import threading
import urllib.error
import urllib.request

import pytest

from tensorferry.cli.metrics import serve_metrics


def test_a_node_without_a_cluster_is_ready_until_it_stops_and_healthy_even_then():
    address = serve_metrics("127.0.0.1", 0, dict, stopping := threading.Event())

    def get(path):
        with urllib.request.urlopen(f"http://{address}{path}", timeout=30) as reply:
            return reply.read()

    assert get("/readyz") == b"ok\n"
    stopping.set()
    with pytest.raises(urllib.error.HTTPError, match="503") as refused:
        get("/readyz")
    with refused.value as reply:
        assert reply.read() == b"The node is stopping.\n"
    assert get("/healthz") == b"ok\n"
