import os
import re
import shutil
import subprocess
import sys
import urllib.request

import pytest
import yaml

from tensorferry import Queue, Store
from tests.cluster.loopback import LocalDirectory
from tests.cluster.rig import SERVER
from tests.store.conftest import serve  # noqa: F401
from tests.support import ROOT

RULES = ROOT / "deploy/prometheus/alerts.yaml"
CASES = ROOT / "tests/deploy/alerts_test.yaml"
ALERTS = yaml.safe_load(RULES.read_text())["groups"][0]["rules"]
PROMTOOL = shutil.which("promtool", path=os.path.dirname(sys.executable)) or shutil.which(
    "promtool"
)


@pytest.mark.skipif(not SERVER, reason="needs valkey-server or redis-server")
def test_the_rules_use_only_metrics_and_labels_that_a_node_exports(serve, closing):  # noqa: F811
    node = serve("--directory", closing(LocalDirectory()).url, "--metrics", "127.0.0.1:0")
    url = node.stderr.readline().split()[-1]
    with Store(node.address) as store, Queue(store, "queue", tasks=["task"]) as queue:
        queue.put({"x": [1]})
        with urllib.request.urlopen(url, timeout=30) as reply:
            exported = dict(re.findall(r"^(\w+)(\S*) ", reply.read().decode(), re.MULTILINE))
    for alert in ALERTS:
        names = set(re.findall(r"tensorferry_\w+", alert["expr"]))
        assert names
        assert names <= exported.keys()
        labels = {label for name in names for label in re.findall(r"(\w+)=", exported[name])}
        shown = re.findall(r"\$labels\.(\w+)", alert["annotations"]["summary"])
        assert set(shown) <= labels | {"instance"}


def test_each_alert_has_a_case_and_a_remedy():
    texts = CASES.read_text(), (ROOT / "docs/kubernetes.md").read_text()
    assert [each["alert"] for each in ALERTS if not all(each["alert"] in t for t in texts)] == []


@pytest.mark.skipif(not PROMTOOL, reason="needs promtool; `make promtool` fetches it")
@pytest.mark.parametrize("words", [("check", "rules", RULES), ("test", "rules", CASES)])
def test_prometheus_raises_each_alert_when_it_should(words):
    done = subprocess.run([PROMTOOL, *words], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
