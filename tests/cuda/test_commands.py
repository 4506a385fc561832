"""`doctor`, `bench`, the benchmark and the manual's examples, with a GPU."""

import json
import re
import subprocess
import sys
import time

import pytest

from benchmarks import cuda as benchmark
from tensorferry import KVLayout
from tensorferry.cli.local_bench import Workload
from tests.cuda.machine import count
from tests.cuda.marks import slow_on_the_double
from tests.support import ROOT, run_cli, run_python


def test_doctor_tries_the_gpu_directly_and_staged(gpu):
    done = run_cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert len(report["gpus"]) == gpu.device_count()
    for name in ("cuda-ipc", "tcp with a GPU"):
        assert report["transports"][name] == {"works": True, "reason": None}


@slow_on_the_double
def test_bench_has_gpu_rows(gpu):
    code = """
from tensorferry.cli import bench
from tensorferry.cli.local_bench import WORKLOADS, KVLayout, Workload
WORKLOADS.clear()
WORKLOADS["tiny"] = Workload(KVLayout(2, 2, 64, 16, "float16"), 8, 16)
bench.progress = lambda _: None
bench.bench(rounds=1, as_json=True)
"""
    rows = [row for row in json.loads(run_python(code))["results"] if row["device"] == "cuda:0"]
    assert [row["transport"] for row in rows] == ["cuda-ipc", "tcp"]
    assert all(row["gb_per_s"] > 0 and row["limit_gb_per_s"] > 0 for row in rows)


@slow_on_the_double
def test_the_benchmark_runs_and_reports_each_target(gpu):
    command = [sys.executable, "-m", "benchmarks.cuda", "--rounds", "1", "--blocks", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"\| (met|missed) \|", done.stdout)) == 5


def test_the_benchmark_times_a_product_beside_a_transfer_at_each_cap(double_gpu, capsys):
    pieces = benchmark.Pieces(Workload(KVLayout(2, 2, 64, 16, "float16"), 16, 32))  # 256 KiB.
    before = count("thread blocks")
    benchmark.print_caps(pieces, lambda: time.sleep(0.002), rounds=1)
    rows = re.findall(r"\| (\d+) \| (\S+) \| (\S+) \|", capsys.readouterr().out)
    assert tuple(int(cap) for cap, _, _ in rows) == benchmark.CAPS
    assert all(float(transfer) >= float(product) >= 2 for _, transfer, product in rows)
    assert count("thread blocks") - before == 2 * sum(min(cap, 4) for cap in benchmark.CAPS)


@pytest.mark.usefixtures("gpu")
def test_the_manuals_examples_run(tmp_path):
    page = (ROOT / "docs/gpu.md").read_text()
    blocks = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert run_python("\n".join(blocks), cwd=tmp_path) == "cuda-ipc\n"
