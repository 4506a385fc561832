"""Builds and runs C++ test programs under a sanitizer."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++, for a sanitizer")
HANDOFF_SOURCES = [
    source
    for folder in ("copy", "handoff")
    for source in (ROOT / "native" / folder).glob("*.cpp")
    if source.name != "bind.cpp"
]


def run_sanitized(folder, sanitizer, sources, *arguments, stdin=b""):
    """The numbers that it prints. Sources are relative to the repository."""
    program = folder / "program"
    flags = ["-std=c++17", "-O1", "-g", f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    build = ["g++", *flags, "-Inative", "-pthread", *sources, "-o", program]
    subprocess.run(build, cwd=ROOT, check=True, timeout=200)
    command = ["setarch", "-R", program, *arguments]  # Older sanitizers need a fixed layout.
    done = subprocess.run(command, input=stdin, capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr.decode()
    return list(map(int, done.stdout.split()))
