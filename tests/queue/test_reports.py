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
    for version, count in (1, 1), (3, 1), (7, 5):
        rows = queue.put({"x": range(count)}, version=version)
    queue.drop(rows[-1:])
    queue.drop_older(2)
    take(queue, 2, task=TASK)

    screen = run_cli("top", node.address, "--interval", 0.05).stdout.splitlines()
    assert screen[-3].startswith('queue   [red]"q"\\\\n: 5 rows')
    assert screen[-3].endswith("1 dropped, 1 dropped as older than 2")
    assert screen[-1].split()[:5] == ["3", "2", "2", "4", "2.0"]
    assert screen[-1].partition(" s  ")[2] == "\\x1b[2J} 1"
    sample = json.loads(run_cli("top", node.address, "--interval", 0.05, "--json").stdout)
    assert sample["queues"][NAME]["tasks"][TASK]["depth"] == 3

    Queue(closing(Store(node.address)), "plain", tasks=["t"])
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as page:
        families = list(text_string_to_metric_families(page.read().decode()))

    def metrics(**labels):
        samples = (s for family in families for s in family.samples if s.labels == labels)
        return {sample.name.removeprefix("tensorferry_queue_"): sample.value for sample in samples}

    of_task, elapsed = metrics(queue=NAME, task=TASK), time.monotonic() - started
    assert 0.1 <= of_task.pop("oldest_wait_seconds") <= elapsed
    assert 0 < of_task.pop("taken_wait_seconds_total") <= 2 * elapsed
    assert of_task == {
        "depth_rows": 3,
        "in_flight_rows": 2,
        "waiting_takes": 0,
        "taken_rows_total": 2,
        "taken_age_versions_total": 4,
        "last_age_versions": 4,
    }
    staleness = {"min_version": 2, "max_version": 7, "dropped_stale_rows_total": 1}
    assert metrics(queue=NAME).items() >= (staleness | {"dropped_rows_total": 1}).items()
    assert ("min_version" in metrics(queue="plain"), metrics(queue="plain")["rows"]) == (False, 0)
