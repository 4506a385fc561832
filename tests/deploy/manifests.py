"""Reads deploy/kubernetes, and applies its patches as Kustomize does."""

import yaml

from tests.support import ROOT

FOLDER = ROOT / "deploy/kubernetes"


def documents(name):
    return list(yaml.safe_load_all((FOLDER / name).read_text()))


def load(*patches):
    """Every object, by kind and name."""
    [kustomization] = documents("kustomization.yaml")
    objects = {}
    for name in (*kustomization["resources"], *(f"patches/{patch}.yaml" for patch in patches)):
        for each in documents(name):
            key = each["kind"], each["metadata"]["name"]
            assert (key in objects) == name.startswith("patches/")
            objects[key] = _merged(objects.get(key), each)
    return objects


def pod_specs(objects):
    return {
        name: each["spec"]["template"]["spec"]
        for (kind, name), each in objects.items()
        if kind in ("DaemonSet", "Deployment")
    }


def _merged(base, patch):
    """The lists that the patches add to are all merged by name, with the patch's entries first."""
    if isinstance(base, dict):
        return base | {key: _merged(base.get(key), value) for key, value in patch.items()}
    if isinstance(base, list):
        rest = {each["name"]: each for each in base}
        return [_merged(rest.pop(each["name"], None), each) for each in patch] + [*rest.values()]
    return patch
