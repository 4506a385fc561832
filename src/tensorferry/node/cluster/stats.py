"""The `cluster` entry of `Store.stats()`. docs/cluster.md has the names."""

import contextlib
from typing import Any

from tensorferry.errors import Unavailable
from tensorferry.node.calls import Calls
from tensorferry.node.cluster.directory import members
from tensorferry.node.cluster.fetcher import Fetcher
from tensorferry.node.cluster.handlers import Resumable, ask, handler
from tensorferry.node.cluster.member import Member
from tensorferry.node.cluster.repairs import Repairs
from tensorferry.node.owners import Call, Handler
from tensorferry.node.router import Service
from tensorferry.node.stats import StatsService
from tensorferry.store.protocol import Reply, Stats


class ClusterStatsService(Service):
    def __init__(
        self, calls: Calls, local: StatsService, member: Member, fetcher: Fetcher, repairs: Repairs
    ) -> None:
        self._repairs = repairs
        self._calls, self._local, self._member, self._fetcher = calls, local, member, fetcher

    def handlers(self) -> dict[type, Handler]:
        return {Stats: handler(self._with_members)}

    def collect(self) -> dict[str, Any]:
        """What this node knows without asking the directory."""
        member = self._member
        cluster = {
            "directory": member.server.name,
            "problem": member.problem,
            "node": member.node,
            "live_nodes": 0 if member.problem else len(member.alive),
            "round_trips": member.round_trips,
            "fetches": self._fetcher.fetches,
            "fetched_bytes": self._fetcher.fetched_bytes,
            "short": member.short,
            "draining": member.is_draining,
            "repaired_bytes": self._repairs.repaired_bytes,
        }
        return self._local.collect() | {"cluster": cluster}

    def _with_members(self, call: Call, request: Stats) -> Resumable[Reply]:
        rows = []
        with contextlib.suppress(Unavailable):
            rows = yield from ask(self._member, self._calls, call, "members")
        stats = self.collect()
        ordered = sorted(members(rows), key=lambda member: member.address)
        stats["cluster"]["nodes"] = [member._asdict() for member in ordered]
        return Reply(request.id, stats=stats)
