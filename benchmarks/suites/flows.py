"""The KV hand-off between two hosts whose network caps each TCP flow, as a cloud's does."""

import subprocess
import sys

from benchmarks.interleave import interleave
from benchmarks.suites.kv import Ours, of_pieces
from tensorferry.cli.local_bench import Handoff, Rank
from tensorferry.cli.worker import Worker
from tests.hosts import switched

CAP = "1gbit"


def cap_each_flow(host):
    """A class of its own for each connection that the host has now."""
    listing = subprocess.check_output([*host.enter, "ss", "-tnH"], text=True, timeout=30)
    lines = ["qdisc add dev wire root handle 1: htb"]
    for number, row in enumerate(listing.splitlines(), 1):
        ours, theirs = (address.rpartition(":")[2] for address in row.split()[3:5])
        ports = f"match ip sport {ours} 0xffff match ip dport {theirs} 0xffff"
        lines += [
            f"class add dev wire parent 1: classid 1:{number} htb rate {CAP} burst 256k "
            "cburst 256k quantum 60000",
            f"filter add dev wire parent 1: protocol ip u32 {ports} flowid 1:{number}",
        ]
    host.run("tc", "-batch", "-", lines=lines)


class BetweenHosts(Handoff):
    def __init__(self, hosts, *arguments):
        self.hosts = iter(hosts)
        super().__init__(*arguments)

    def _worker(self, *arguments):
        host = next(self.hosts)
        target, python = f"{Rank.__module__}:Rank", [*host.enter, sys.executable]
        return Worker(target, *arguments, f"{host.address}:0", python=python)


class Capped(Ours):
    def open(self):
        _, hosts = self.enter_context(switched(2))
        handoff = self.enter_context(BetweenHosts(hosts, *self.arguments))
        cap_each_flow(hosts[0])
        return handoff


def capped(rounds):
    work, one = of_pieces(32), {"TENSORFERRY_TCP_STREAMS": "1"}
    entrants = {
        f"tensorferry, {flows}{', TLS' * tls}": Capped(work, "tcp", tls=tls, env=env)
        for tls in (False, True)
        for flows, env in (("one flow", one), ("striped", {}))
    }
    yield from interleave("capped flows", work.nbytes, entrants, rounds)
