"""`tensorferry top`"""

import contextlib
import os
import sys
import time
from typing import Annotated, Any

import typer
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from tensorferry.cli.options import DEFAULT_ADDRESS, JsonFlag, NodeAddress
from tensorferry.cli.output import print_json, printable
from tensorferry.store.client import Store

_RATES = ("reads", "read_bytes", "writes", "written_bytes")


def top(
    address: NodeAddress = DEFAULT_ADDRESS,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds a sample.")] = 1,
    as_json: JsonFlag = False,
) -> None:
    """Watch a store's traffic, pins, cluster and queues. --json, or a pipe, takes one sample."""
    with Store(address) as store, contextlib.suppress(KeyboardInterrupt):
        if as_json:
            return print_json(_sample(store, interval))
        if not sys.stdout.isatty():
            return print(_screen(address, _sample(store, interval)))
        with Live(auto_refresh=False) as live:
            seconds = 0.05
            while True:
                live.update(Text(_screen(address, _sample(store, seconds))), refresh=True)
                seconds = interval


def _sample(store: Store, seconds: float) -> dict[str, Any]:
    before, started = store.stats(), time.monotonic()
    time.sleep(seconds)
    stats, elapsed = store.stats(), time.monotonic() - started
    stats["clients"] = [client for client in stats["clients"] if client["pid"] != os.getpid()]
    return stats | {f"{n}_per_s": max(0, stats[n] - before[n]) / elapsed for n in _RATES}


def _screen(address: str, stats: dict[str, Any]) -> str:
    size = {name: decimal(int(n)) for name, n in stats.items() if isinstance(n, int | float)}
    clients = sorted(stats["clients"], key=lambda client: -client["pinned"])
    lines = [
        f"store   {printable(address)}",
        f"keys    {stats['keys']:,}, with {stats['evictions']:,} evicted so far",
        f"memory  {size['used']} of {size['capacity']} ({stats['used'] / stats['capacity']:.0%}), "
        f"{size['pinned']} pinned",
        f"disk    {size['disk_used']}",
        f"reads   {stats['reads_per_s']:,.0f}/s, {size['read_bytes_per_s']}/s",
        f"writes  {stats['writes_per_s']:,.0f}/s, {size['written_bytes_per_s']}/s",
        "",
        f"{'pid':>8}{'pins':>10}{'pinned':>12}",
        *(f"{c['pid']:>8}{c['pins']:>10,}{decimal(c['pinned']):>12}" for c in clients),
    ]
    if cluster := stats.get("cluster"):
        lines += "", *cluster_lines(cluster)
    for name, queue in stats["queues"].items():
        lines += "", *_queue_lines(name, queue)
    return "\n".join(lines)


def cluster_lines(cluster: dict[str, Any]) -> list[str]:
    if cluster["problem"]:
        return [f"cluster {printable(cluster['problem'])}"]
    nodes = cluster["nodes"]
    return [
        f"cluster {printable(cluster['directory'])}: {sum(n['alive'] for n in nodes)} of "
        f"{len(nodes)} nodes are up; this one has fetched {decimal(cluster['fetched_bytes'])}",
        f"copies  {cluster['short']:,} values are short of them; this node has made up "
        f"{decimal(cluster['repaired_bytes'])}",
        f"{'state':>8}{'keys':>12}{'used':>12}{'capacity':>12}  node",
        *(
            f"{_state(n):>8}{n['keys']:>12,}{decimal(n['used']):>12}"
            f"{decimal(n['capacity']):>12}  {printable(n['address'])}"
            for n in nodes
        ),
    ]


def _state(node: dict[str, Any]) -> str:
    return "down" if not node["alive"] else "draining" if node["draining"] else "up"


def _queue_lines(name: str, queue: dict[str, Any]) -> list[str]:
    facts = [
        f"{queue['rows']:,} rows",
        decimal(queue["bytes"]),
        f"{queue['set_aside']:,} set aside",
    ]
    facts.append(f"{queue['dropped']:,} dropped")
    if (minimum := queue["min_version"]) is not None:
        facts.append(f"{queue['dropped_stale']:,} dropped as older than {minimum}")
    return [
        f"queue   {printable(name)}: {', '.join(facts)}{', finished' if queue['finished'] else ''}",
        f"{'depth':>12}{'in flight':>12}{'taken':>14}{'last age':>10}{'mean age':>10}"
        f"{'oldest wait':>14}  task",
        *(
            f"{t['depth']:>12,}{t['in_flight']:>12,}{t['taken']:>14,}{t['last_age']:>10,}"
            f"{t['taken_age'] / max(1, t['taken']):>10,.1f}{t['oldest_wait']:>12,.1f} s  "
            f"{printable(task)}"
            for task, t in queue["tasks"].items()
        ),
    ]
