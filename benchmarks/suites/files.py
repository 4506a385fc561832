"""Opening and saving a file of 300 tensors, beside safetensors and bare system calls.

Also reading that file, and a store's disk tier, when they are not in the page cache.
"""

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


def folder_on_disk():
    (ROOT / "build").mkdir(exist_ok=True)  # Unlike /tmp, it is seldom in memory.
    return tempfile.TemporaryDirectory(dir=ROOT / "build")


def compare(name, rows, jobs_by_framework, rounds):
    with folder_on_disk() as folder:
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


def cold_load(rounds):
    """With a file of its own, since pages that another job has mapped cannot be evicted."""
    with folder_on_disk() as folder:
        path, jobs = os.path.join(folder, "in"), ["cold load"]
        expected = write_input(path, 408)
        contenders = {
            f"{name}, torch": OneProcess(jobs, f"files:{LIBRARIES[name]}", "torch", path, expected)
            for name in ("tensorferry", "safetensors")
        }
        contenders["bare, torch"] = OneProcess(jobs, "files:BareRead", path)
        return interleave("500 MB", os.path.getsize(path), contenders, rounds)


def cold_tier(name, count, nbytes, rounds):
    """The bare read is of as many bytes, in one file."""
    with folder_on_disk() as folder:
        path, jobs = os.path.join(folder, "in"), ["cold read"]
        with open(path, "wb") as file:
            file.write(noise(count * nbytes))
            os.fsync(file.fileno())
        contenders = {
            "tensorferry": OneProcess(jobs, "files:DiskTier", f"{folder}/store", count, nbytes),
            "bare": OneProcess(jobs, "files:BareRead", path),
        }
        return interleave(name, count * nbytes, contenders, rounds)


def usual(rounds):
    jobs = "open", "open and read", "save"
    yield from compare("500 MB", 408, {"torch": jobs, "numpy": (*jobs, "save and sync")}, rounds)
    yield from cold_load(rounds)
    yield from cold_tier("disk tier, 128 x 1 MiB", 128, 1 << 20, rounds)
    yield from cold_tier("disk tier, 2 x 64 MiB", 2, 64 << 20, rounds)


def tenfold(rounds):
    jobs = {"torch": ("open", "open and read", "save"), "numpy": ("open",)}
    return compare("5 GB", 4080, jobs, rounds)
