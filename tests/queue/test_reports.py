import json
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tensorferry import Queue, Store
from tests.queue.workers import take
from tests.support import run_cli

NAME, TASK = '[red]"q"\\\n', "\x1b[2J} 1"


def test_top_and_metrics_show_each_task_and_keep_names_as_text(serve, closing):
    node = serve("--metrics", "127.0.0.1:0")
    url = node.stderr.readline().split()[-1]
    queue, started = Queue(closing(Store(node.address)), NAME, tasks=[TASK]), time.monotonic()
    queue.put({"x": range(5)})
    take(queue, 2, task=TASK)

    screen = run_cli("top", node.address, "--interval", 0.05).stdout.splitlines()
    assert screen[-3].startswith('queue   [red]"q"\\\\n: 5 rows')
    assert (screen[-1].split()[:2], screen[-1].partition(" s  ")[2]) == (["3", "2"], "\\x1b[2J} 1")
    sample = json.loads(run_cli("top", node.address, "--interval", 0.05, "--json").stdout)
    assert sample["queues"][NAME]["tasks"][TASK]["depth"] == 3

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        families = text_string_to_metric_families(page.read().decode())
    metrics = {
        sample.name.removeprefix("tensorferry_queue_"): sample.value
        for family in families
        for sample in family.samples
        if sample.labels == {"queue": NAME, "task": TASK}
    }
    assert 0.1 <= metrics.pop("oldest_wait_seconds") <= time.monotonic() - started
    assert metrics == {"depth_rows": 3, "in_flight_rows": 2, "waiting_takes": 0}
