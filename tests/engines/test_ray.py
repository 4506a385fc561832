"""A real Ray cluster of a head with no CPUs and two workers, on loopback. Run `make test-ray`."""

import os
import pathlib
import signal
import socket
import subprocess

import numpy as np
import pytest

from tensorferry import PeerLost, Queue, Store, Unavailable
from tests.cluster.rig import SERVER, soon
from tests.support import eventually

pytestmark = [pytest.mark.engines, pytest.mark.timeout(300)]

DIRECTORY = "valkey://127.0.0.1:6400"


@pytest.fixture(scope="module")
def ray():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run under tools/loopback-only"
    import ray
    from ray.cluster_utils import Cluster

    command = [SERVER, "--bind", "127.0.0.1", "--port", "6400", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        cluster = Cluster()
        try:
            for name in ("head", "first", "second"):
                cluster.add_node(
                    num_cpus=int(name != "head"),
                    labels={"role": name},
                    resources={name: 8},
                    object_store_memory=80 << 20,
                    include_dashboard=False,
                    node_ip_address="127.0.0.1",
                )
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()
            server.kill()


@pytest.fixture
def ferry(ray):
    from tensorferry.integrations import ray as ferry

    yield ferry
    ferry.stop()


def on(ray, node, work):
    """Runs `work(store)` in a task on that Ray node."""

    def task():
        from tensorferry.integrations.ray import local_store

        assert local_store() is local_store()
        return work(local_store())

    return ray.get(ray.remote(task).options(num_cpus=0, resources={node: 1}).remote(), timeout=120)


def listener(address):
    """The process of the node at this address, and the actor's that owns it."""
    command = ["ss", "-Hltnp", f"sport = :{address.rpartition(':')[2]}"]
    found = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    pid = int(found.partition("pid=")[2].partition(",")[0])
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return {"node": pid, "actor": int(status.partition("PPid:")[2].split()[0])}


def test_each_task_gets_its_own_nodes_store_and_all_share_the_keys(ray, ferry):
    addresses = ferry.start(DIRECTORY, capacity="32MiB", token="a token for this job")
    assert ferry.start(DIRECTORY, token="a token for this job") == addresses
    seen = [on(ray, n, lambda s: (s.address, s.stats()["transport"])) for n in ("first", "second")]
    assert sorted(seen) == sorted((address, "shm") for address in addresses)
    assert len(set(addresses)) == 2
    on(ray, "first", lambda store: store.set("weights", np.arange(100_000)))
    assert on(ray, "second", lambda store: store.get("weights").sum()) == 4_999_950_000
    on(ray, "first", lambda store: Queue(store, "q", tasks=["t"]).put({"x": [1, 2]}))
    assert on(ray, "second", lambda s: Queue(s, "q").take("t", ["x"], size=2)["x"]) == [1, 2]
    ferry.stop()
    for address in addresses:
        with pytest.raises(PeerLost):
            Store(address)


@pytest.mark.parametrize("victim", ["node", "actor"])
def test_ray_restarts_a_killed_node_where_it_was_with_its_disk(ray, ferry, tmp_path, victim):
    ferry.start(DIRECTORY, capacity="32MiB", dir=tmp_path)

    class Trainer:
        def __init__(self):
            from tensorferry.integrations.ray import local_store

            self.store = local_store()

        def call(self, work):
            return work(self.store)

    trainer = ray.remote(Trainer).options(num_cpus=0, resources={"second": 1}).remote()

    def call(work):
        return ray.get(trainer.call.remote(work), timeout=120)

    address, *_ = call(lambda store: (store.address, store.set(victim, 7), store.flush()))
    before = listener(address)
    os.kill(before[victim], signal.SIGKILL)
    eventually(lambda: not pathlib.Path(f"/proc/{before['node']}/fd/0").exists(), 60)
    assert soon(lambda: call(lambda store: store.get(victim)), 120) == 7
    assert on(ray, "first", lambda store: store.get(victim)) == 7
    assert listener(address)["actor"] != before["actor"]


def test_a_start_that_fails_says_why_and_leaves_nothing(ray, ferry):
    with pytest.raises(Unavailable, match=r"directory at valkey://127\.0\.0\.1:1"):
        ferry.start("valkey://127.0.0.1:1", capacity="1MiB")
    with pytest.raises(Unavailable, match="store"):
        ferry.local_store()
    assert len(ferry.start(DIRECTORY, capacity="1MiB")) == 2


def test_a_head_with_no_cpus_gets_no_node_and_uses_anothers(ray, ferry):
    addresses = ferry.start(DIRECTORY, capacity="1MiB")
    workers = [on(ray, name, lambda store: store.address) for name in ("first", "second")]
    assert sorted(addresses) == sorted(workers)
    assert on(ray, "head", lambda store: (store.set("key", 1), store.address))[1] in workers
    assert ferry.local_store().get("key") == 1


def test_hosts_chooses_the_ray_nodes_and_a_later_call_adds_to_them(ray, ferry):
    def start(*roles):
        return ferry.start(DIRECTORY, capacity="1MiB", hosts=lambda n: n["Labels"]["role"] in roles)

    with pytest.raises(ValueError, match="none of Ray's 3 live nodes"):
        start()
    with pytest.raises(TypeError, match="hosts must be a function"):
        ferry.start(DIRECTORY, hosts=["127.0.0.1"])
    [only] = start("second")
    assert {on(ray, name, lambda store: store.address) for name in ("head", "first")} == {only}
    [added] = set(start("head")) - {only}
    assert [on(ray, name, lambda s: s.address) for name in ("head", "second")] == [added, only]
    ferry.stop()
    with pytest.raises(Unavailable, match="store"):
        ferry.local_store()
