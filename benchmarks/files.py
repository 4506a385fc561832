"""Opening and saving a 500 MB file of 300 tensors, beside safetensors. Run `make bench-files`."""

import os
import tempfile
import time
import tracemalloc
from unittest import mock

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

import tensorferry
from benchmarks.timing import interleave, medians
from tensorferry.cli.output import print_table

ROUNDS = 15


def opening(load, expected, touch=False):
    def run():
        started = time.perf_counter()
        tensors = dict(load())
        if touch:
            for tensor in tensors.values():
                tensor.max()
        seconds = time.perf_counter() - started
        assert all(np.array_equal(tensors[name], expected[name]) for name in expected)
        return seconds

    return run


def saving(save, tensors, path, syncs):
    """Seconds without the sync, which is appended to `syncs`. safetensors' is made for it."""

    def run():
        spent, sync = [], os.fsync

        def timed_sync(fd):
            started = time.perf_counter()
            sync(fd)
            spent.append(time.perf_counter() - started)

        with mock.patch("os.fsync", timed_sync):
            started = time.perf_counter()
            save(tensors, path)
            seconds = time.perf_counter() - started - sum(spent)
        if not spent:
            with open(path, "rb") as file:
                timed_sync(file.fileno())
        syncs.append(sum(spent))
        assert os.path.getsize(path) > 500e6
        os.unlink(path)
        return seconds

    return run


def main():
    generator = np.random.default_rng(0)
    arrays = {f"layers.{n}.weight": generator.random((408, 1024), "f4") for n in range(300)}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with tempfile.TemporaryDirectory(dir=".") as folder:
        path, out = os.path.join(folder, "in"), os.path.join(folder, "out")
        safetensors.numpy.save_file(arrays, path)
        os.sync()
        jobs, syncs = {}, ([], [])
        for library in (safetensors.torch, safetensors.numpy):
            name = library.__name__.rpartition(".")[2]
            loads = (
                lambda name=name: tensorferry.load(path, framework=name),
                lambda library=library: library.load_file(path),
            )
            jobs[f"open, {name}"] = [opening(load, arrays) for load in loads]
            jobs[f"open and read all, {name}"] = [opening(load, arrays, True) for load in loads]
            source = tensors if name == "torch" else arrays
            jobs[f"save, {name}"] = [
                saving(save, source, out, spent)
                for save, spent in zip((tensorferry.save, library.save_file), syncs, strict=True)
            ]
        results = {job: interleave(dict(enumerate(runs)), ROUNDS) for job, runs in jobs.items()}
        results["the sync of a save"] = dict(enumerate(syncs))
        tracemalloc.start()
        tensorferry.load(path)
        peak = tracemalloc.get_traced_memory()[1]
    rows = [(job, *medians(times).values()) for job, times in results.items()]
    print_table(
        ["job", ">tensorferry ms", ">safetensors ms", ">ratio"],
        ((job, f"{a * 1e3:.1f}", f"{b * 1e3:.1f}", f"{b / a:.2f}x") for job, a, b in rows),
    )
    print(f"Opening allocates {peak >> 10} KiB at its peak.")


if __name__ == "__main__":
    main()
