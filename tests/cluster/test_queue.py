"""A queue's producers and consumers, each on a host of its own."""

import asyncio
import contextlib
import pickle

import numpy as np
import pytest

from tensorferry import Missing, PeerLost, Queue, Store, Unavailable
from tests.cluster.rig import soon
from tests.queue.workers import Rollouts
from tests.support import eventually


class Client:
    def __init__(self, address):
        self.store = Store(address)

    def open(self, name, **options):
        self.queue = pickle.loads(pickle.dumps(Queue(self.store, name, **options)))

    def put(self, numbers):
        return self.queue.put({"tokens": [np.full(5000, n) for n in numbers]})

    def leave_block(self, error):
        self.batch.__exit__(error, None, None)

    def hold(self, task, size):
        self.batch = self.queue.take(task, ["tokens"], size=size, timeout=30)
        return [int(tokens.mean()) for tokens in self.batch["tokens"]]

    def score(self, size):
        async def score():
            async with await self.queue.aio.take("reward", ["tokens"], size=size) as batch:
                rewards = [float(tokens[0]) / 2 for tokens in batch["tokens"]]
                await self.queue.aio.put({"reward": rewards}, rows=batch.rows)

        asyncio.run(asyncio.wait_for(score(), 30))

    def train(self, size):
        with self.queue.take("update", ["tokens", "reward"], size=size, timeout=30) as batch:
            return [int(tokens.mean()) for tokens in batch["tokens"]], batch["reward"]

    def rewrite(self):
        rollouts = Rollouts(self.queue)
        rollouts.check()  # This host now has copies of packs that will be compacted.
        peak = rollouts.rewrite("shrinking", rounds=24)
        rollouts.check()
        return peak

    def rows(self):
        return self.queue.stats()["rows"]

    def save(self, path):
        self.queue.flush()
        self.queue.save(path)

    def delete(self):
        self.queue.delete()


def test_rows_made_on_one_host_are_scored_and_trained_on_others(cluster, on_host):
    a, b, c = cluster.nodes
    home = Queue(a.store, "train", tasks=["reward", "update"])
    maker, scorer, trainer = on_host(b, Client), on_host(c, Client), on_host(c, Client)
    maker.call("open", "train", tasks=["reward", "update"])
    scorer.call("open", "train")
    trainer.call("open", "train")
    assert maker.call("put", range(8)) == list(range(8))
    fetches = c.counter("fetches")
    assert maker.call("hold", "reward", 8) == list(range(8))
    maker.close()
    scorer.call("score", 8)
    assert trainer.call("train", 8) == (list(range(8)), [n / 2 for n in range(8)])
    assert c.counter("fetches") == fetches + 2  # A pack of each field, for both of its processes.
    assert home.stats()["rows"] == 0
    eventually(lambda: all(store.stats()["keys"] == 0 for store in cluster.stores))
    scorer.call("delete")
    with pytest.raises(Missing):
        trainer.call("open", "train")


def test_fields_that_another_host_keeps_replacing_are_compacted(cluster, on_host):
    a, _, c = cluster.nodes
    home, client = Queue(a.store, "partial", tasks=["update"]), on_host(c, Client)
    client.call("open", "partial")
    assert client.call("rewrite") < 16 << 20
    home.delete()
    eventually(lambda: all(store.stats()["keys"] == 0 for store in cluster.stores))


def test_a_checkpoint_moves_a_queue_to_another_node(cluster, on_host, tmp_path):
    a, b, c = cluster.nodes
    home, client = Queue(a.store, "saved", tasks=["update"]), on_host(c, Client)
    client.call("open", "saved")
    client.call("put", range(4))
    client.call("save", path := str(tmp_path / "saved"))
    with pytest.raises(ValueError, match="'saved' exists"):
        Queue.restore(b.store, "saved", path)
    home.delete()
    eventually(lambda: all(store.stats()["keys"] == 0 for store in cluster.stores))
    home = Queue.restore(b.store, "moved", path)
    client.call("open", "moved")
    assert (client.call("hold", "update", 4), [*b.store.stats()["queues"]]) == (
        [0, 1, 2, 3],
        ["moved"],
    )
    home.delete()


def test_a_queue_outlives_the_directory_and_returns_with_its_node(cluster, on_host):
    a, b, c = cluster.nodes
    home, client = Queue(a.store, "lasting", tasks=["update"]), on_host(c, Client)
    client.call("open", "lasting")
    client.call("put", range(4))
    cluster.directory.kill()
    cluster.mend()
    assert client.call("hold", "update", 2) == [0, 1]
    a.stop()
    with pytest.raises(PeerLost):
        client.call("rows")
    with pytest.raises(Unavailable, match="'lasting' is on the node"):
        Queue(b.store, "lasting", tasks=["update"])
    address, a.address = a.address, f"{a.host.address}:7461"
    try:
        a.start()
        assert soon(lambda: client.call("hold", "update", 4)) == [0, 1, 2, 3]
        home.delete()
    finally:
        a.stop()
        a.address = address


def test_an_open_queue_waits_for_its_node_whatever_an_empty_directory_says(cluster, on_host):
    a, b, c = cluster.nodes
    home, client = Queue(a.store, "patient", tasks=["update"]), on_host(c, Client)
    client.call("open", "patient")
    client.call("put", range(4))
    a.stop()
    with pytest.raises(PeerLost):
        client.call("rows")
    cluster.directory.kill()
    cluster.directory.start()
    cluster.settle()
    with pytest.raises(PeerLost):
        client.call("rows")
    namesake = Queue(b.store, "patient", tasks=["update"])
    with pytest.raises(PeerLost):
        client.call("rows")
    namesake.delete()
    a.start()
    assert soon(lambda: client.call("hold", "update", 4)) == [0, 1, 2, 3]
    home.delete()


@pytest.mark.parametrize("error", [None, KeyError])
def test_a_batch_returns_if_its_block_ends_while_the_consumers_own_node_is_down(
    cluster, on_host, error
):
    a, _, c = cluster.nodes
    home, client = Queue(a.store, "held", tasks=["update"]), on_host(c, Client)
    client.call("open", "held")
    client.call("put", range(4))
    assert client.call("hold", "update", 4) == [0, 1, 2, 3]
    c.stop()
    with contextlib.nullcontext() if error else pytest.raises(PeerLost):
        client.call("leave_block", error)
    eventually(lambda: home.stats()["tasks"]["update"]["depth"] == 4)
    home.delete()
