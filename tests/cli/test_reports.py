import json
import os
import subprocess
import sys

from tensorferry import KVEndpoint, PagedCache
from tensorferry.cli.output import printable
from tests.handoff.sides import LAYOUT
from tests.support import run_cli


def test_doctor_tries_each_transport_and_gives_reasons():
    done = run_cli("doctor", "--json")
    transports = json.loads(done.stdout)["transports"]
    assert done.returncode == 0
    assert transports["shm"] == transports["tcp"] == {"works": True, "reason": None}
    assert transports["process"]["works"] or "ptrace_scope" in transports["process"]["reason"]
    assert transports["rdma"]["reason"]
    assert (
        transports["cuda-ipc"]["works"] or "CUDA cannot start" in transports["cuda-ipc"]["reason"]
    )


def test_doctor_checks_an_address_and_its_token():
    with KVEndpoint(PagedCache.allocate(LAYOUT, 1)) as endpoint:
        good = run_cli("doctor", endpoint.address)
        bad = run_cli("doctor", endpoint.address, env=os.environ | {"TENSORFERRY_TOKEN": "other"})
    assert (good.returncode, bad.returncode) == (0, 1)
    assert "accepts the token, and is on this host" in good.stdout
    assert "refused the token" in bad.stdout


def test_bench_reports_each_transport_beside_the_limit():
    done = run_cli("bench", "--rounds", 1, "--json")
    assert done.returncode == 0, done.stderr
    on_host = [row for row in json.loads(done.stdout)["results"] if row["device"] == "cpu"]
    rows = {(row["workload"], row["transport"]): row for row in on_host}
    assert len(rows) == 8
    row = rows["KV", "shm"]
    assert row["nbytes"] == 256 << 20
    assert row["gb_per_s"] == row["nbytes"] / row["seconds"] / 1e9
    assert row["limit_gb_per_s"] > 0


def test_bench_fetches_from_a_listening_peer(closing):
    command = [sys.executable, "-m", "tensorferry", "bench", "--listen", "127.0.0.1:0"]
    listener = closing(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    try:
        done = run_cli("bench", listener.stdout.readline().strip(), "--rounds", 1, "--json")
    finally:
        listener.terminate()
    assert (done.returncode, listener.wait(30)) == (0, 0), done.stderr
    rows = {(r["workload"], r["transport"]): r for r in json.loads(done.stdout)["results"]}
    assert rows["KV", "tcp"]["gb_per_s"] > 0
    assert "gb_per_s" in rows["KV", "rdma"] or "Cannot use transport" in rows["KV", "rdma"]["error"]


def test_control_codes_are_spelled_out():
    assert printable("é\x1b[2J\x9b\u202e\n") == r"é\x1b[2J\x9b\u202e\n"
    assert printable("a\n\tb\r", lines=True) == "a\n\tb\\r"
