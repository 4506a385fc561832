import subprocess
import sys

import pytest

from tests.support import ROOT, run_python
from tests.test_docs import examples


def test_importing_is_light():
    code = """
import os, sys, threading, tensorferry
heavy = {"torch", "jax", "paddle", "transformers", "ml_dtypes", "typer", "rich"}
print(heavy & set(sys.modules), threading.active_count())
"""
    assert run_python(code) == "set() 1\n"


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_works_outside_the_checkout_with_no_framework(tmp_path, source):
    def run(*command, check=True):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
        assert not (check and done.returncode), done.stderr
        return done.stdout + done.stderr

    run(sys.executable, "-m", "venv", "env")
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("env/bin/pip", "wheel", "--no-deps", ROOT)
        [requirement] = tmp_path.glob("*.whl")
    run("env/bin/pip", "install", requirement)
    assert list(tmp_path.glob("env/lib/*/site-packages/tensorferry/py.typed"))
    assert run("env/bin/python", "-c", examples(ROOT / "README.md")[0]) == "shm\n"
    assert "yes" in run("env/bin/tensorferry", "doctor")
    assert "needs the `demo` extra" in run("env/bin/tensorferry", "demo", check=False)
