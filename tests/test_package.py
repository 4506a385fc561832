"""INSTALL_PYTHONS names the interpreters to install for, as in "python3.10 python3.13"."""

import json
import os
import re
import select
import subprocess
import sys

import pytest

from tests.support import ROOT, run_python
from tests.test_docs import PAGES, examples

PYTHONS = os.environ.get("INSTALL_PYTHONS", "").split() or [sys.executable]


def test_importing_is_light():
    code = """
import os, sys, threading, tensorferry
heavy = {"torch", "jax", "paddle", "transformers", "ml_dtypes", "typer", "rich"}
print(heavy & set(sys.modules), threading.active_count())
"""
    assert run_python(code) == "set() 1\n"


def run(folder, *command, status=0, env=None):
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


def install_from_git(folder):
    run(folder, "env/bin/pip", "install", f"git+{ROOT.as_uri()}")


def install_a_wheel_of_the_sdist_without_verbs(folder):
    run(folder, "env/bin/python", "-m", "venv", "builder")
    run(folder, "builder/bin/pip", "install", "build")
    options = "--outdir", "dist", "--config-setting", "cmake.define.HAVE_VERBS=OFF"
    run(folder, "builder/bin/python", "-m", "build", *options, ROOT)
    run(folder, "env/bin/pip", "install", *folder.glob("dist/*.whl"))
    assert not list(folder.glob("env/lib/*/site-packages/tensorferry/_verbs*.so"))


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize("python", PYTHONS, ids=os.path.basename)
@pytest.mark.parametrize("install", [install_from_git, install_a_wheel_of_the_sdist_without_verbs])
def test_it_installs_and_works_outside_the_checkout_with_no_framework(
    tmp_path, closing, python, install
):
    run(tmp_path, python, "-m", "venv", "env")
    install(tmp_path)
    [package] = tmp_path.glob("env/lib/*/site-packages/tensorferry")
    sources = (path for path in (ROOT / "src/tensorferry").rglob("*") if path.is_file())
    for path in (path for path in sources if path.suffix in (".typed", ".pyi", ".lua", ".cu")):
        assert (package / path.relative_to(ROOT / "src/tensorferry")).exists()

    newcomer = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/env/bin"}  # With no token yet.
    newcomer["LD_LIBRARY_PATH"] = os.environ.get("LD_LIBRARY_PATH", "")  # Some Pythons need it.

    def use(*command, status=0):
        return run(tmp_path, *command, status=status, env=newcomer)

    assert use("python", "-c", examples(ROOT / "README.md")[0]) == "shm\n"
    for code in ("\n".join(examples(page)) for page in PAGES):
        if code and not re.search("torch|jax|paddle", code):
            use("python", "-c", code)

    for command in ("bench", "demo", "doctor", "inspect", "ls", "serve", "top"):
        assert command in use("tensorferry", command, "--help")
    transports = json.loads(use("tensorferry", "doctor", "--json"))["transports"]
    assert all(transports[name]["works"] for name in ("shm", "tcp"))
    assert "needs the `demo` extra" in use("tensorferry", "demo", status=1)

    serve = "tensorferry", "serve", "--listen", "127.0.0.1:0", "--capacity", "8MiB", "--dir", "data"
    node = subprocess.Popen(serve, cwd=tmp_path, env=newcomer, stdout=subprocess.PIPE, text=True)
    try:
        assert select.select([closing(node.stdout)], [], [], 60)[0]
        address = node.stdout.readline().strip()
        code = f"""
import numpy, tensorferry
tensorferry.Store({address!r}).set("greeting", "hello")
tensorferry.save({{"weight": numpy.ones(3)}}, "model.safetensors")
"""
        use("python", "-c", code)
        assert "greeting" in use("tensorferry", "ls", address)
        assert address in use("tensorferry", "top", address)
        assert "weight" in use("tensorferry", "inspect", "model.safetensors")
        node.terminate()
        assert node.wait(60) == 0
    finally:
        node.kill()
