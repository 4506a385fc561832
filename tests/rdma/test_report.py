"""What `doctor` says, on a made-up sysfs tree."""

import functools
import json

import pytest

from tensorferry.cli.rdma_report import describe_rdma, rdma_lines
from tensorferry.transfer.rdma import fabric, memlock, nics
from tests.rdma.test_nics import _no_settings, host  # noqa: F401
from tests.store.conftest import serve  # noqa: F401
from tests.support import run_cli

GIB, CONNECTION = 1 << 30, 5 << 20


@pytest.fixture
def report(host, monkeypatch):  # noqa: F811
    for number in range(4):
        host.nic(f"mlx5_{number}", f"10.0.{number}.7")
    monkeypatch.setattr(nics, "select", functools.partial(nics.select, sysfs=host.root))
    return lambda *given: "\n".join(rdma_lines(json.loads(json.dumps(describe_rdma(0, *given)))))


@pytest.mark.parametrize(("limit", "is_enough"), [(64 * GIB, False), (81 * GIB, True)])
def test_a_cache_counts_for_each_nic_and_direction(report, monkeypatch, limit, is_enough):
    monkeypatch.setattr(memlock, "limit", lambda: limit)
    text = report(10 * GIB)
    assert f"{4 * (10 * GIB + CONNECTION):,} bytes for a cache that sends or receives" in text
    assert f"{8 * (10 * GIB + CONNECTION):,} bytes for a cache that does both" in text
    assert ("ulimit -l unlimited" in text) != is_enough


def test_a_node_counts_its_streams_to_and_from_the_others(report):
    text = report(None, {"capacity": GIB, "cluster": {"nodes": ["a", "b", "c"]}})
    assert f"{4 * (GIB + 2 * 2 * 4 * CONNECTION):,} bytes for the node" in text


def test_other_libraries_settings_are_pointed_out_until_ours_is_set(report, monkeypatch):
    monkeypatch.setenv("NCCL_IB_TC", "106")
    assert f"NCCL_IB_TC=106, but {fabric.TRAFFIC_CLASS} is not set" in report()
    monkeypatch.setenv(fabric.TRAFFIC_CLASS, "106")
    assert "NCCL" not in report()
    assert "RDMA has traffic class 106." in report()
    monkeypatch.setenv(fabric.SERVICE_LEVEL, "16")
    assert f"For RDMA, {fabric.SERVICE_LEVEL} must be a number from 0 to 15" in report()


@pytest.mark.slow
def test_the_command_takes_a_caches_size_and_a_nodes_address(serve):  # noqa: F811
    done = run_cli("doctor", serve().address, "--cache", "1GiB", "--json")
    assert len(json.loads(done.stdout)["rdma"]["lock_needed"]) == 3
    assert "--cache must be bytes or a size" in run_cli("doctor", "--cache", "much").stderr
