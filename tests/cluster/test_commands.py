"""`serve`, `ls`, `top` and `doctor` in a cluster."""

import json

import pytest

from tests.cluster.rig import PASSWORD
from tests.support import run_cli


def test_ls_and_top_show_the_cluster(cluster):
    a, b, _ = cluster.nodes
    b.store.set("on\x1b[2Jb", 1)
    ls, top = run_cli("ls", a.socket), run_cli("top", a.socket, "--interval", 0.05)
    assert ls.stdout.split()[1:] == [b.address, r"on\x1b[2Jb"]
    assert all(node.address in top.stdout for node in cluster.nodes)
    assert "3 of 3 nodes are up" in top.stdout
    assert PASSWORD not in top.stdout


def test_doctor_dials_each_node_and_fails_if_one_is_down(cluster):
    a, b, c = cluster.nodes
    b.stop()
    doctor = run_cli("doctor", a.address, "--json", prefix=a.host.enter)
    nodes = json.loads(doctor.stdout)["cluster"]["nodes"]
    works = {node["address"]: node["works"] for node in nodes}
    assert works == {a.address: True, b.address: False, c.address: True}
    assert doctor.returncode == 1
    assert PASSWORD not in doctor.stdout


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"http://:{PASSWORD}@192.0.2.100", "A directory is valkey://"),
        (f"valkey://:{PASSWORD}@192.0.2.100:1", "directory at valkey://192.0.2.100:1"),
        (f"valkey://:{PASSWORD}!@192.0.2.100:6379", "password"),
    ],
    ids=["scheme", "port", "password"],
)
def test_serve_says_why_it_cannot_join(cluster, url, cause):
    options = "--listen", "127.0.0.1:0", "--capacity", "1MiB", "--directory", url
    done = run_cli("serve", *options, prefix=cluster.nodes[0].host.enter)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    assert PASSWORD not in done.stderr


def test_serve_refuses_a_directory_that_may_evict(cluster):
    a, server = cluster.nodes[0], cluster.directory.client
    server.config_set("maxmemory", 1 << 40)
    server.config_set("maxmemory-policy", "allkeys-lru")
    try:
        options = "--listen", "127.0.0.1:0", "--capacity", "1MiB", "--directory", a.url
        done = run_cli("serve", *options, prefix=a.host.enter)
    finally:
        server.config_set("maxmemory", 0)
        server.config_set("maxmemory-policy", "noeviction")
    assert done.returncode == 1
    assert "noeviction" in done.stderr


@pytest.mark.slow
def test_a_second_node_cannot_take_a_live_ones_address(cluster):
    a, _, c = cluster.nodes
    c.store.set("kept", 1)
    options = "--listen", "127.0.0.1:0", "--advertise", c.address, "--capacity", "1MiB"
    done = run_cli("serve", *options, "--directory", a.url, prefix=a.host.enter)
    assert done.returncode == 1
    assert "already has the address" in done.stderr
    assert a.store.get("kept") == 1
