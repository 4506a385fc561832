"""Opening and saving a safetensors file, by each library, and reading files that are not cached."""

import collections
import importlib
import json
import mmap
import os
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.sides import Side, check, digest, noise, timed


def mapped(path):
    """A file's float32 tensors, by the least that can be done: one mapping, and no check."""
    with open(path, "rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data = np.frombuffer(mapping, "u1", offset=8 + size)
    header.pop("__metadata__", None)
    return {
        name: data[slice(*info["data_offsets"])].view("f4").reshape(info["shape"])
        for name, info in header.items()
    }


def _no_sync(fd):
    pass


def digest_of(tensors):
    return digest(np.asarray(tensors[name]) for name in sorted(tensors))


def evict(paths):
    """From the page cache. The files must be synced, and not mapped."""
    for path in paths:
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Library(Side):
    """What it saves is the input file's tensors, mapped and touched, so that no copy is held."""

    def __init__(self, framework, path, expected):
        self.framework, self.path, self.expected = framework, path, expected
        self.out, self.source = f"{path}.{os.getpid()}", None
        self.tensor = __import__("torch").from_numpy if framework == "torch" else np.asarray

    def mapped(self):
        return {name: self.tensor(array) for name, array in mapped(self.path).items()}

    def prepare(self, job):
        if job == "cold load":
            evict([self.path])
        if not job.startswith("save"):
            return
        if not self.source:
            self.source = self.mapped()
            check(digest_of(self.source) == self.expected)
        self.save()  # A virtual machine hands idle pages to its host, and is slow to get them back.
        os.unlink(self.out)

    def run(self, job):
        return [timed(getattr(self, job.replace(" ", "_")))[0]]

    def open(self):
        self.got = self.load()

    def open_and_read(self):
        self.open()
        for tensor in self.got.values():
            tensor.max()

    cold_load = open_and_read

    def save(self):
        with mock.patch.object(os, "fsync", _no_sync):
            self.write()

    def save_and_sync(self):
        self.write()
        with open(self.out, "rb") as file:
            os.fsync(file.fileno())

    def verify(self, job):
        check(digest_of(mapped(self.out) if job.startswith("save") else self.got) == self.expected)

    def tidy(self, job):
        self.got = None
        if job.startswith("save"):
            os.unlink(self.out)


class Tensorferry(Library):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.library = importlib.import_module("tensorferry")

    def load(self):
        return dict(self.library.load(self.path, framework=self.framework))

    def write(self):
        self.library.save(self.source, self.out)


class Safetensors(Library):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.library = importlib.import_module(f"safetensors.{self.framework}")

    def load(self):
        return self.library.load_file(self.path)

    def write(self):
        self.library.save_file(self.source, self.out)


class Bare(Library):
    load = Library.mapped

    def write(self):
        with open(self.path, "rb") as original, open(self.out, "wb") as file:
            os.posix_fallocate(file.fileno(), 0, os.path.getsize(self.path))
            size = original.read(8)
            file.write(size + original.read(int.from_bytes(size, "little")))
            for tensor in self.source.values():
                file.write(np.asarray(tensor))


class BareRead(Side):
    """Reads a file that is not cached from start to end, into one buffer of 8 MiB."""

    def __init__(self, path):
        self.path, self.buffer = path, noise(8 << 20)

    def prepare(self, job):
        evict([self.path])

    def run(self, job):
        seconds, self.nbytes = timed(self.read)
        return [seconds]

    def read(self):
        with open(self.path, "rb", buffering=0) as file:
            return sum(iter(lambda: file.readinto(self.buffer), 0))

    def verify(self, job):
        check(self.nbytes == os.path.getsize(self.path))


class DiskTier(Side):
    """Three batches take turns in a store with room for one, so each is read from disk alone."""

    def __init__(self, folder, count, nbytes):
        self.files, self.batches = Path(folder, "values"), collections.deque()
        capacity = count * nbytes * 5 // 4
        self.store = importlib.import_module("tensorferry").Store(dir=folder, capacity=capacity)
        for batch in range(3):
            values = {f"{batch}/{n}": noise(nbytes) for n in range(count)}
            self.store.mset(list(values), list(values.values()))
            self.batches.append((list(values), digest(values.values())))
        self.store.flush()

    def prepare(self, job):
        self.keys, self.expected = self.batches[0]
        self.batches.rotate(-1)
        evict(self.files.iterdir())

    def run(self, job):
        seconds, self.got = timed(self.store.mget, self.keys)
        return [seconds]

    def verify(self, job):
        check(digest(self.got) == self.expected)

    def tidy(self, job):
        self.got = None
