"""What can be told of the manifests without running them."""

import json
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tensorferry.arguments import size
from tensorferry.integrations.vllm import settings
from tests.deploy import manifests

PATCHES = sorted(path.stem for path in (manifests.FOLDER / "patches").iterdir())
OLDEST, NEWEST = "1.26", "1.37"


def validate(each, version):
    kubernetes_validate.validate(each, version, strict=True)


@pytest.mark.parametrize(
    ("patches", "version"),
    [
        (PATCHES, NEWEST),
        pytest.param([], NEWEST, marks=pytest.mark.slow),
        pytest.param(PATCHES, OLDEST, marks=pytest.mark.slow),
    ],
)
def test_every_object_fits_kubernetes_schema(patches, version):
    objects = manifests.load(*patches)
    for each in objects.values():
        validate(each, version)
    manifests.pod_specs(objects)["node"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError, match="readynessProbe"):
        validate(objects["DaemonSet", "node"], version)


def test_the_kustomization_names_every_file():
    text = (manifests.FOLDER / "kustomization.yaml").read_text()
    files = {str(path.relative_to(manifests.FOLDER)) for path in manifests.FOLDER.rglob("*.yaml")}
    assert {name for name in files if name not in text} == {"kustomization.yaml"}


def test_each_service_leads_to_its_workloads_port():
    objects = manifests.load()
    for name, spec in manifests.pod_specs(objects).items():
        workload = (objects.get(("Deployment", name)) or objects["DaemonSet", name])["spec"]
        service, labels = (
            objects["Service", name]["spec"],
            workload["template"]["metadata"]["labels"],
        )
        assert service["selector"] == workload["selector"]["matchLabels"] == labels
        ports = {port["name"]: port["containerPort"] for port in spec["containers"][0]["ports"]}
        assert all(ports[each["targetPort"]] == each["port"] for each in service["ports"])


def test_a_node_has_the_memory_for_its_capacity_and_the_time_to_flush_it():
    spec = manifests.pod_specs(manifests.load())["node"]
    [container] = spec["containers"]
    [capacity] = (
        size("", each["value"]) for each in container["env"] if each["name"] == "CAPACITY"
    )
    assert size("", container["resources"]["limits"]["memory"]) >= capacity + size("", "2GiB")
    assert spec["terminationGracePeriodSeconds"] >= capacity / size("", "100MB")


@pytest.mark.parametrize("name", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("pod", "listen"), [("10.0.0.5", "10.0.0.5:0"), ("fd00::5", "[fd00::5]:0")]
)
def test_the_connector_takes_the_engines_settings(name, pod, listen):
    specs = manifests.pod_specs(manifests.load())
    config = json.loads(specs[name]["containers"][0]["args"][-1].replace("$(POD_IP)", pod))
    parsed = settings.for_rank(settings.parse(config["kv_connector_extra_config"]), 1)
    assert parsed.listen == listen
    assert f"--listen={parsed.store}" in specs["node"]["containers"][0]["args"]


@pytest.mark.skipif(not shutil.which("kubectl"), reason="needs kubectl, for its Kustomize")
def test_kustomize_builds_what_the_tests_run(tmp_path):
    folder = shutil.copytree(manifests.FOLDER, tmp_path / "copy")
    start, _, patches = (folder / "kustomization.yaml").read_text().partition("# patches:")
    (folder / "kustomization.yaml").write_text(f"{start}patches:{patches.replace('#', '')}")
    built = subprocess.run(["kubectl", "kustomize", folder], capture_output=True, timeout=60)
    assert built.returncode == 0, built.stderr
    objects = {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(built.stdout)}
    assert manifests.pod_specs(objects) == manifests.pod_specs(manifests.load("tls", "rdma"))
