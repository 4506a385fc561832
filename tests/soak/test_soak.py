"""Hand-offs, store calls and queue traffic, while processes are killed and stopped at random.

SOAK_SECONDS and SOAK_SEED change a run. The test's folder keeps each process's log, and the blows.
"""

import os

import pytest

from tensorferry.net.tls import CERT, KEY
from tests.cluster.rig import SERVER
from tests.net import certificates
from tests.rdma.conftest import soft_roce  # noqa: F401
from tests.soak.actor import PATIENCE
from tests.soak.clients import Engine
from tests.soak.handoffs import Decode, Prefill
from tests.soak.history import Historian
from tests.soak.keys import UNWRITTEN, Storer, judge
from tests.soak.rows import Consumer, Producer
from tests.soak.sites import Site
from tests.soak.stage import Stage
from tests.soak.weights import Loader, Trainer

SECONDS = float(os.environ.get("SOAK_SECONDS", "30"))
SEED = int(os.environ.get("SOAK_SEED", "0"))

pytestmark = pytest.mark.timeout(SECONDS + 5 * PATIENCE)


@pytest.fixture
def make_stage(tmp_path_factory, closing):
    def make(**options):
        stage = Stage(tmp_path_factory.mktemp("soak"), SEED, **options)
        closing(stage.stack)
        return stage

    return make


@pytest.fixture
def tls(tmp_path):
    return dict(zip((CERT, KEY), certificates.make(tmp_path, "soak"), strict=True))


def add_line(stage, name, transport, survivor, ranks=(1, 1), nics=(None, None), **options):
    """A prefill and a decode worker. If their ranks differ, so do their blocks."""
    line, block_sizes = f"{name}{len(stage.actors)}", (16, 16 if ranks[0] == ranks[1] else 8)
    for kind, count, size, own in zip((Prefill, Decode), ranks, block_sizes, nics, strict=True):
        options |= {"ranks": [stage.address() for _ in range(count)], "block_size": size}
        options |= {"line": line, "transport": transport, "nics": own}
        stage.add(kind, line, survives=kind is survivor, **options)


def add_clients(site, kinds):
    for kind, (surviving, *others) in kinds.items():
        site.add(kind, surviving, survives=True)
        for transport in others:
            site.add(kind, transport)
    for rank, transport in enumerate(kinds[Storer]):
        site.add(Trainer, transport, rank=rank)
    site.add(Loader, kinds[Storer][0])


def add_history(stage):
    """On a node of its own, since the other clients flush too often for much to be at stake."""
    Site(stage, "history", env={}, capacity="1MiB").add(Historian, "shm", survives=True)


def soak(stage, *sites):
    stage.run(SECONDS)
    for site in sites:
        site.check_rows()
    stage.check_logs()
    while stage.actors:
        stage.actors[-1].tend()
        stage.actors.pop().close()
    for site in sites:
        site.check_weights()
        site.check_keys_and_room()
    stage.check_logs()


CLIENTS = {
    Storer: ["shm", "tcp"],
    Engine: ["tcp", "shm"],
    Producer: ["tcp", "shm"],
    Consumer: ["shm", "tcp"],
}


def test_one_node(make_stage, tls):
    stage = make_stage(rest=0.14, pace=0.3, pauses=[1])
    site = Site(stage, "alone", env={})
    add_clients(site, CLIENTS)
    add_line(stage, "shm", "shm", Decode)
    add_line(stage, "process", "process", Prefill)
    add_line(stage, "tcp", "tcp", Prefill, ranks=(2, 1), hybrid=True)
    add_line(stage, "tls", "tcp", Decode, env=tls)
    add_history(stage)
    soak(stage, site)
    assert set(stage.notes("judged")) - {"0"}, "no state was judged after a kill"


@pytest.mark.slow
@pytest.mark.skipif(not SERVER, reason="needs a directory server: run tools/install-directory")
def test_everything(make_stage, tls):
    """Some pauses outlast a lease, and a dial. The seed picks which site has TLS."""
    stage = make_stage(rest=0.25, pace=0.45, pauses=[1.5] * 9 + [12])
    alone = Site(stage, "alone", env={} if SEED % 2 else tls)
    cluster = Site(stage, "cluster", nodes=3, env=tls if SEED % 2 else {})
    add_clients(alone, {kind: transports[::-1] for kind, transports in CLIENTS.items()})
    add_clients(cluster, CLIENTS)
    for survivor, ranks in ((Prefill, (1, 2)), (Decode, (4, 2))):
        add_line(stage, "shm", "shm", survivor, ranks, hybrid=survivor is Decode)
        add_line(stage, "process", "process", survivor)
        add_line(stage, "tcp", "tcp", survivor, ranks[::-1], hybrid=survivor is Prefill)
        add_line(stage, "tls", "tcp", survivor, env=tls)
    add_history(stage)
    soak(stage, alone, cluster)


@pytest.mark.rdma
@pytest.mark.usefixtures("soft_roce")
def test_rdma(make_stage):
    """Hand-offs alone, since a process takes seconds to start under emulation."""
    stage = make_stage(rest=0.4, pace=4, pauses=[3])
    for survivor in (Prefill, Decode):
        add_line(stage, "rdma", "rdma", survivor, nics=(["rxe0"], ["rxe1"]), slowness=10)
    soak(stage)


@pytest.mark.parametrize(
    ("serials", "changes", "lives", "is_right"),
    [
        ([5, 5], {}, {"node0": 1}, True),
        ([3, 3], {}, {"node0": 1}, False),
        ([None, None], {}, {"node0": 1}, False),
        ([7, 5], {"doubt": 0}, {"node0": 1}, False),
        ([3, 5], {}, {"node0": 2}, False),
        ([3, 3], {}, {"node0": 2}, True),
        ([2, 2], {}, {"node0": 2}, False),
        ([None, None], {"flushed": 5}, {"node0": 2}, False),
        ([None, None], {"lives": {"node0": 1, "directory": 1}}, {"node0": 2, "directory": 1}, True),
        ([3, 3], {"lives": {"node0": 1, "directory": 1}}, {"node0": 2, "directory": 1}, False),
        ([3, 3], {"lives": {"node0": 1, "directory": 1}}, {"node0": 2, "directory": 2}, True),
    ],
)
def test_the_judge_tells_a_lost_stale_or_torn_value(serials, changes, lives, is_right):
    claim = UNWRITTEN | {"serial": 5, "deleted": False, "flushed": 3, "lives": {"node0": 1}}
    assert judge(serials, claim | changes, is_current=True, lives=lives, node=0) == is_right
