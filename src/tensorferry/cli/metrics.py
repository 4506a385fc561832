"""A node's stats over HTTP: /metrics for Prometheus, and /healthz and /readyz for probes."""

import contextlib
import http.server
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorferry.errors import Unavailable
from tensorferry.net import address as addresses

# By key in `stats`: the metric's name and help text.
_GAUGES = {
    "capacity": ("capacity_bytes", "The most memory that values may take."),
    "allocated": ("allocated_bytes", "Memory that the arena has taken so far."),
    "used": ("used_bytes", "Memory that values and reservations take."),
    "pinned": ("pinned_bytes", "Memory that local clients hold views of."),
    "disk_used": ("disk_used_bytes", "Space that the disk tier takes."),
    "keys": ("keys", "Keys in memory or on disk."),
    "connections": ("connections", "Open client connections."),
}
_COUNTERS = {
    "reads": "Values read.",
    "read_bytes": "Bytes of the values read.",
    "writes": "Values written.",
    "written_bytes": "Bytes of the values written.",
    "evictions": "Cache values dropped to make room.",
    "flushes": "Flushes of the disk tier, asked for or periodic.",
    "failed_flushes": "Flushes that failed.",
}
_CLUSTER_GAUGES = {
    "live_nodes": ("live_nodes", "Live nodes, or 0 while this one cannot use the directory."),
    "short": ("short_values", "The cluster's values that lack copies, or are on a draining node."),
    "draining": ("draining", "1 while this node drains."),
}
_CLUSTER_COUNTERS = {
    "round_trips": "Round trips to the directory for clients' calls.",
    "fetches": "Values fetched from other nodes.",
    "fetched_bytes": "Bytes of the values fetched from other nodes.",
    "repaired_bytes": "Bytes of the copies that this node has made up.",
}
_QUEUE_GAUGES = {
    "rows": ("rows", "Rows that some task has yet to acknowledge."),
    "bytes": ("bytes", "What those rows' fields take."),
    "set_aside": ("set_aside_rows", "Rows that are set aside."),
    "waiting_puts": ("waiting_puts", "Puts that wait for room."),
    "min_version": ("min_version", "Rows of earlier versions are dropped."),
    "max_version": ("max_version", "The newest version that rows were put with."),
}
_QUEUE_COUNTERS = {
    "dropped": ("dropped_rows", "Rows that were dropped by their ids."),
    "dropped_stale": ("dropped_stale_rows", "Rows that were dropped for their version."),
}
_TASK_GAUGES = {
    "depth": ("depth_rows", "Rows that wait for the task, ready or not."),
    "in_flight": ("in_flight_rows", "Rows that the task has taken and not acknowledged."),
    "oldest_wait": ("oldest_wait_seconds", "The age of the oldest row that waits for the task."),
    "waiting_takes": ("waiting_takes", "Takes that wait for rows."),
    "last_age": (
        "last_age_versions",
        "How far the latest step's oldest row was behind the newest.",
    ),
}
_TASK_COUNTERS = {
    "taken": ("taken_rows", "Rows that the task has taken."),
    "taken_age": ("taken_age_versions", "How far those were behind the newest version, in all."),
    "taken_wait": ("taken_wait_seconds", "How long those had been in the queue, in all."),
}


class _StatsCollector(Collector):
    def __init__(self, stats: Callable[[], dict[str, Any]]) -> None:
        self.stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self.stats()
        for stat, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"tensorferry_{name}", meaning, stats[stat])
        for stat, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tensorferry_{stat}", meaning, stats[stat])
        if cluster := stats.get("cluster"):
            for stat, (name, meaning) in _CLUSTER_GAUGES.items():
                yield GaugeMetricFamily(f"tensorferry_cluster_{name}", meaning, cluster[stat])
            for stat, meaning in _CLUSTER_COUNTERS.items():
                yield CounterMetricFamily(f"tensorferry_cluster_{stat}", meaning, cluster[stat])
        queues: dict[tuple[str, ...], Any] = {
            (name,): queue for name, queue in stats["queues"].items()
        }
        tasks = {(*q, name): task for q in queues for name, task in queues[q]["tasks"].items()}
        for kind, figures, labels, series in [
            (GaugeMetricFamily, _QUEUE_GAUGES, ["queue"], queues),
            (CounterMetricFamily, _QUEUE_COUNTERS, ["queue"], queues),
            (GaugeMetricFamily, _TASK_GAUGES, ["queue", "task"], tasks),
            (CounterMetricFamily, _TASK_COUNTERS, ["queue", "task"], tasks),
        ]:
            for stat, (name, meaning) in figures.items() if series else ():
                family = kind(f"tensorferry_queue_{name}", meaning, labels=labels)
                for values, each in series.items():
                    if each[stat] is not None:
                        family.add_metric(values, each[stat])
                yield family


def serve_metrics(
    host: str, port: int, stats: Callable[[], dict[str, Any]], stopping: threading.Event
) -> str:
    """Serves on threads of its own until the process ends. Returns the address that it bound."""
    collector, address = _StatsCollector(stats), addresses.join(host, port)

    def why_not_ready() -> str | None:
        return (
            "The node is stopping."
            if stopping.is_set()
            else stats().get("cluster", {}).get("problem")
        )

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    self._reply(200, prometheus_client.generate_latest(collector))
                case "/healthz":
                    stats()  # It waits for the node's lock, so a stuck node fails.
                    self._reply(200, b"ok\n")
                case "/readyz":
                    problem = why_not_ready()
                    self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
                case _:
                    self.send_error(404)

        def _reply(self, status: int, body: bytes) -> None:
            with contextlib.suppress(ConnectionError):  # A probe hangs up when its time is over.
                self.send_response(status)
                self.send_header("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_: object, **__: object) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            # HTTPServer's own would look the host's name up in the DNS.
            super(http.server.HTTPServer, self).server_bind()

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise Unavailable(f"Cannot serve metrics on {address}: {error}.") from error
    threading.Thread(target=server.serve_forever, args=[86_400], daemon=True).start()
    return addresses.advertised(server.socket, None)
