"""The hand-off with shards that are no KV cache: any boxes, and any layers on each rank."""

import msgspec
import numpy as np
import pytest

from tensorferry.handoff.connections import Contents, NetworkSettings
from tensorferry.handoff.endpoint import Endpoint
from tensorferry.handoff.messages import Selection, Span
from tensorferry.handoff.peer import PeerInfo
from tensorferry.handoff.ranks import Rank
from tensorferry.net.auth import Token
from tensorferry.tensors.autograd import VersionCounters
from tensorferry.tensors.shard import UNBOUNDED, Paging, Shard
from tensorferry.transfer.memory import Memory
from tensorferry.transfer.rdma.nics import NicOptions
from tensorferry.transfer.regions import locate

LAYERS, POSITIONS, BLOCKS = 3, 7, 5
WHOLE = np.arange(1, 1 + LAYERS * POSITIONS * 4 * 6).reshape(LAYERS, POSITIONS, 4, 6)


class OneRank:
    """One rank, with a box of some layers of WHOLE."""

    def __init__(self, world, rank, block_size, layers, rows, columns):
        self.table = np.random.default_rng(len(world)).permutation(BLOCKS)
        index, slot = np.divmod(np.arange(POSITIONS), block_size)
        self.pool = np.zeros((len(layers), BLOCKS, block_size, len(rows), len(columns)), int)
        self.filled = self.pool.copy()
        self.filled[:, self.table[index], slot] = WHOLE[
            np.ix_(layers, range(POSITIONS), rows, columns)
        ]
        regions, places = locate(self.pool)
        box, paging = (UNBOUNDED, rows, columns), Paging(block_size, self.pool.strides[1], BLOCKS)
        shards = [
            Shard("state", box, 8, *place, self.pool.strides[2:], paging, layer)
            for layer, place in zip(layers, places, strict=True)
        ]
        self.layers, name = set(layers), str(len(world))
        world[name] = rank, shards

        def check_peer(hello):
            peer, theirs = world[hello.model]
            return PeerInfo(peer, [shard for shard in theirs if shard.layer in layers], "")

        self.endpoint = Endpoint(
            Memory(regions, VersionCounters()),
            Contents(rank, shards, 1, name, msgspec.Raw(b"\xc0"), check_peer),
            NetworkSettings(Token(), "127.0.0.1:0", None, "tcp", NicOptions()),
        )
        self.selection = Selection("r", (Span(self.table.tobytes(), 0, POSITIONS),), b"")


@pytest.mark.parametrize("way", ["streaming", "tickets"])
def test_ranks_that_split_layers_and_rows_fill_ranks_that_split_layers_and_columns(request, way):
    world = {}

    def worker(block_size, *shares):
        ranks = [OneRank(world, Rank(n, 3), block_size, *share) for n, share in enumerate(shares)]
        for rank in ranks:
            request.addfinalizer(rank.endpoint.close)
        return ranks

    rows, columns = range(4), range(6)
    senders = worker(
        2, ([0, 1], rows[:1], columns), ([0, 1], rows[1:], columns), ([2], rows, columns)
    )
    receivers = worker(
        3, ([0], rows, columns), ([1, 2], rows, columns[:4]), ([1, 2], rows, columns[4:])
    )
    for sender in senders:
        sender.pool[...] = sender.filled
    if way == "streaming":
        jobs, sent = [r.endpoint.expect(r.selection, None) for r in receivers], []
        for s in senders:
            remote = s.endpoint.connect([r.endpoint.address for r in receivers])
            sent.append(s.endpoint.write(remote, s.selection, None, 30, None, s))
    else:
        tickets = [s.endpoint.issuer.issue("r", early=False) for s in senders]
        sent = [
            s.endpoint.offer(ticket.offer, s.selection, 30, None).future
            for s, ticket in zip(senders, tickets, strict=True)
        ]
        jobs = []
        for r in receivers:
            needed = [t for s, t in zip(senders, tickets, strict=True) if s.layers & r.layers]
            unneeded = [ticket for ticket in tickets if ticket not in needed]
            jobs.append(r.endpoint.fetch(needed, unneeded, r.selection, None))
    assert sum(job.future.result(30).nbytes for job in jobs) == WHOLE.nbytes
    assert all(np.array_equal(r.pool, r.filled) for r in receivers)
    assert sum(future.result(30).nbytes for future in sent) == WHOLE.nbytes
