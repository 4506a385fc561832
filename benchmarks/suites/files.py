"""Opening and saving a file of 300 tensors, beside safetensors and bare system calls."""

import os
import tempfile
import tracemalloc

import safetensors.numpy

import tensorferry
from benchmarks.contender import ROOT, OneProcess
from benchmarks.interleave import interleave
from benchmarks.results import Measurement
from benchmarks.sides import noise
from benchmarks.sides.files import digest_of

LIBRARIES = {"tensorferry": "Tensorferry", "safetensors": "Safetensors", "bare": "Bare"}


def write_input(path, rows):
    """Returns its digest. The tensors are windows on one array, each from another offset."""
    floats = noise((rows + 300) * 4096).view("f4").reshape(-1, 1024)
    tensors = {f"layers.{n}.weight": floats[n : n + rows] for n in range(300)}
    safetensors.numpy.save_file(tensors, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
    return digest_of(tensors)


def compare(name, rows, jobs_by_framework, rounds):
    (ROOT / "build").mkdir(exist_ok=True)  # Unlike /tmp, it is seldom in memory.
    with tempfile.TemporaryDirectory(dir=ROOT / "build") as folder:
        path = os.path.join(folder, "in")
        expected = write_input(path, rows)
        contenders = {
            f"{library}, {framework}": OneProcess(jobs, f"files:{kind}", framework, path, expected)
            for framework, jobs in jobs_by_framework.items()
            for library, kind in LIBRARIES.items()
        }
        yield from interleave(name, os.path.getsize(path), contenders, rounds)
        tracemalloc.start()
        tensorferry.load(path).close()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield Measurement(name, "allocated by opening", "tensorferry", memory=peak)


def usual(rounds):
    jobs = "open", "open and read", "save"
    return compare("500 MB", 408, {"torch": jobs, "numpy": (*jobs, "save and sync")}, rounds)


def tenfold(rounds):
    jobs = {"torch": ("open", "open and read", "save"), "numpy": ("open",)}
    return compare("5 GB", 4080, jobs, rounds)
