"""Real vLLM and SGLang servers and the stock router, as processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from tests.environment import python_path

OPTIONS = (
    "--served-model-name m --dtype float32 --enforce-eager --max-model-len 2048 --block-size 32 "
    "--kv-cache-memory-bytes 536870912 --gpu-memory-utilization 0.1"
)
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": python_path(),
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def connector(module="tensorferry.integrations.vllm", policy="recompute", **settings):
    config = {
        "kv_connector": "TensorferryConnector",
        "kv_connector_module_path": module,
        "kv_role": "kv_both",
        "kv_load_failure_policy": policy,
        "kv_connector_extra_config": settings,
    }
    return ["--kv-transfer-config", json.dumps(config)]


class Server:
    HEADERS = (("Content-Type", "application/json"),)

    def __init__(self, program, *arguments, **environment):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        command = [Path(sys.executable).with_name(program), *arguments]
        self.process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(self.port)],
            env=os.environ | ENVIRONMENT | environment,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        if "PYTEST_CURRENT_TEST" in os.environ:  # pytest shows it if the test has failed.
            print(self.log()[-20_000:])
        self._log.close()

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)  # The group that this server leads.
            self.process.wait(30)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def ready(self):
        deadline = time.monotonic() + 400
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self.call("/health", timeout=5)
                return self
            time.sleep(0.3)
        raise RuntimeError(f"The server did not start:\n{self.log()[-8000:]}")

    def call(self, path, body=None, timeout=300):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, dict(self.HEADERS))
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return response.read().decode()

    def complete(self, prompt, max_tokens=8, timeout=300, **more):
        body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        return json.loads(self.call("/v1/completions", body | more, timeout))

    def text(self, prompt, **more):
        return self.complete(prompt, **more)["choices"][0]["text"]

    def offer(self, prompt, **more):
        """What the router asks of a prefill server, and passes on to decode."""
        params = {"do_remote_decode": True}
        return self.complete(prompt, 1, kv_transfer_params=params, **more)["kv_transfer_params"]

    def forget(self, *, external=False):
        """Empty vLLM's own prefix cache."""
        self.call(f"/reset_prefix_cache?reset_external={external}", {})

    def metric(self, name):
        lines = self.call("/metrics").splitlines()
        [line] = (line for line in lines if line.startswith(f"vllm:{name}{{"))
        return float(line.split()[-1])

    def counter(self, name):
        return self.metric(f"tensorferry_{name}_total")

    def is_idle(self):
        gauges = "kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"
        return not any(map(self.metric, gauges))


def vllm(model, *arguments, **environment):
    return Server("vllm", "serve", str(model), *OPTIONS.split(), *arguments, **environment)


def router(prefill, decode):
    metrics = "--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())
    pair = "--prefill", prefill.url, "--decode", decode.url
    return Server("vllm-router", "--vllm-pd-disaggregation", *pair, *metrics)


def prompt(seed, words):
    """Text that no two seeds begin alike, and whose continuation depends on its start."""
    names = "fox", "owl", "crab", "mole", "hare", "wolf", "swan"
    filler = " ".join(f"the {names[(seed + n * n) % 7]} slept" for n in range(words // 3))
    return f"{seed}: the code is {7919 * (seed + 1)}. Then {filler}. Again, the code is"
