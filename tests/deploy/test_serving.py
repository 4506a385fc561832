"""The prefill/decode pair's own commands, with real vLLM on the CPU. Run `make test-deploy`."""

import json

import pytest

from tests.deploy.pods import cluster_of, needs_pods
from tests.engines import servers

pytestmark = [needs_pods, pytest.mark.engines, pytest.mark.timeout(1500)]


def counter(pod, name):
    lines = pod.request("http", "/metrics")[1].splitlines()
    [line] = (line for line in lines if line.startswith(f"vllm:tensorferry_{name}_total{{"))
    return float(line.split()[-1])


def test_a_request_through_the_router_is_handed_from_one_host_to_another():
    with cluster_of(6) as cluster:
        cluster.image_variables |= servers.ENVIRONMENT
        cluster.start_directory()
        nodes = cluster.start_node("a"), cluster.start_node("b")
        prefill, decode = engines = cluster.pod("prefill", "a"), cluster.pod("decode", "b")
        for engine in engines:
            assert engine.launch(engine.spec["initContainers"][0]).wait(300) == 0
            engine.start(*servers.OPTIONS.split())  # They make it small enough for a CPU.
        for engine in engines:
            engine.await_probe("startupProbe", seconds=900)
        router = cluster.pod("router").start()
        router.await_probe("readinessProbe", seconds=300)
        body = {"model": "m", "prompt": servers.prompt(1, 150), "max_tokens": 4, "temperature": 0}
        replies = [
            pod.request("http", "/v1/completions", json.dumps(body)) for pod in (router, prefill)
        ]
        assert [status for status, _ in replies] == [200, 200]
        routed, direct = (json.loads(text)["choices"][0]["text"] for _, text in replies)
        assert routed == direct
        assert (counter(decode, "fetches"), counter(decode, "failed_fetches")) == (1, 0)
        assert "tensorferry_keys 0.0" not in nodes[0].request("metrics", "/metrics")[1]
