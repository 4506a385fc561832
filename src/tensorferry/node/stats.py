"""Gathers `Store.stats()` from the parts of the node. docs/store.md has the names."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from tensorferry.net.channel import Channel
from tensorferry.node.contents import Contents
from tensorferry.node.loans import Lender
from tensorferry.node.owners import Handler
from tensorferry.node.pins import PinTables
from tensorferry.node.queues.state import QueueState
from tensorferry.node.router import Service
from tensorferry.node.service import StoreService
from tensorferry.store.protocol import Reply, Stats


class StatsService(Service):
    def __init__(
        self,
        contents: Contents,
        pins: PinTables,
        lender: Lender,
        store: StoreService,
        queues: Mapping[str, QueueState],
        channels: Collection[Channel],
    ) -> None:
        self._contents, self._pins, self._lender = contents, pins, lender
        self._store, self._queues, self._channels = store, queues, channels

    def handlers(self) -> dict[type, Handler]:
        return {Stats: lambda _, request: Reply(request.id, stats=self.collect())}

    def collect(self) -> dict[str, Any]:
        pinned: dict[int, int] = {}
        clients: dict[int, Counter[str]] = {}
        for table in self._pins.tables:
            pins = dict(table.pins().tolist())
            pinned |= pins
            clients.setdefault(table.pid, Counter()).update(
                pins=len(pins), pinned=sum(pins.values())
            )
        reads, read_bytes = self._pins.reads()
        writes, written_bytes = self._store.written()
        tier = self._contents.tier
        return self._contents.stats() | {
            "flushes": tier.flushes if tier else 0,
            "failed_flushes": tier.failed_flushes if tier else 0,
            "pinned": sum(pinned.values()),
            "reads": self._lender.reads + reads,
            "read_bytes": self._lender.read_bytes + read_bytes,
            "writes": writes,
            "written_bytes": written_bytes,
            "connections": len(self._channels),
            "clients": [{"pid": pid, **held} for pid, held in sorted(clients.items())],
            "queues": {name: queue.stats() for name, queue in sorted(self._queues.items())},
        }
