import json

import numpy as np
import pytest

from tensorferry import Store, Unavailable
from tensorferry.cli.rdma_report import describe_rdma, rdma_lines
from tests.rdma.conftest import packets
from tests.store.conftest import serve  # noqa: F401

pytestmark = [pytest.mark.rdma, pytest.mark.usefixtures("soft_roce")]


def test_a_remote_client_reads_by_rdma(serve, closing, monkeypatch):  # noqa: F811
    node = serve(capacity="8MiB", prefix=["env", "KVCACHE_RDMA_NICS=rxe0"])
    monkeypatch.setenv("KVCACHE_RDMA_NICS", "rxe1")
    monkeypatch.setattr("tensorferry.net.dial.local_name", lambda _: "\0on another host")
    store = closing(Store(node.address))
    values = [np.arange(1_100_000, dtype=np.int32), "text", np.ones(3)]  # More than the buffer.
    store.mset(list("abc"), values)
    before = packets("rxe0")
    assert all(map(np.array_equal, store.mget(list("abc")), values))
    assert packets("rxe0") - before >= values[0].nbytes / 4096
    assert store.stats()["transport"] == "rdma"

    monkeypatch.setenv("KVCACHE_RDMA_GID_INDEX", "9")
    fallen_back = closing(Store(node.address))
    assert fallen_back.get("b") == "text"
    assert "no GID at index 9" in fallen_back.stats()["skipped"]["rdma"]
    with pytest.raises(Unavailable, match="no GID at index 9"):
        Store(node.address, transport="rdma")


def test_doctor_shows_the_choice_and_its_reason(monkeypatch):
    monkeypatch.setenv("KVCACHE_RDMA_NICS", "rxe1,typo")
    found = json.loads(json.dumps(describe_rdma(0))) | {"lock_limit": 65536}
    chosen, unusable, limit = rdma_lines(found)
    assert "uses rxe1:1 (GID 1, 192.0.2.2): named by KVCACHE_RDMA_NICS" in chosen
    assert "typo: there is no such device" in unusable
    assert "65,536 bytes" in limit
