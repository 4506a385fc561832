"""A writer on one host and a reader on another, for each contender. Each runs in a Worker."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

WORKLOADS = {"64 MiB": (1, 64 << 20), "256 x 64 KiB": (256, 64 << 10), "1 KiB": (1, 1024)}


class Side:
    """Both sides make the same values, so that the reader can check every byte."""

    def __init__(self):
        self.values, self.outs = {}, {}
        for name, (count, nbytes) in WORKLOADS.items():
            self.values[name] = np.random.default_rng(0).integers(1, 256, (count, nbytes), "u1")
            self.outs[name] = np.ones((count, nbytes), "u1")

    def timed(self, workload, keys):
        self.outs[workload][:, -1] = 0
        started = time.perf_counter()
        got = self.read(workload, keys)
        seconds = time.perf_counter() - started
        if len(got) != len(keys) or not all(map(np.array_equal, got, self.values[workload])):
            raise RuntimeError(f"{type(self).__name__} gave other bytes.")
        return seconds


class Socket(Side):
    """Kept connections, each with a share of the bytes, read into a buffer that is reused."""

    def __init__(self, streams):
        super().__init__()
        self.streams, self.port, self.threads = streams, 7000 + streams, ThreadPoolExecutor(streams)

    def listen(self, host):
        self.server = socket.create_server((host, self.port))

    def connect(self, host):
        self.lines = [socket.create_connection((host, self.port)) for _ in range(self.streams)]

    def serve(self):
        def answer(line):
            line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while asked := line.recv(2):
                line.sendall(
                    list(self.values.values())[asked[0]].reshape(self.streams, -1)[asked[1]]
                )

        for _ in range(self.streams):
            self.threads.submit(answer, self.server.accept()[0])

    def read(self, workload, keys):
        def receive(number):
            share = self.outs[workload].reshape(self.streams, -1)[number]
            self.lines[number].send(bytes([list(WORKLOADS).index(workload), number]))
            self.lines[number].recv_into(share, share.nbytes, socket.MSG_WAITALL)

        others = self.threads.map(receive, range(1, self.streams))
        receive(0)
        list(others)
        return self.outs[workload]


class Tensorferry(Side):
    """A client of its host's node. With `into`, it also copies the values to its own buffers."""

    def __init__(self, address, into=False):
        import tensorferry

        super().__init__()
        self.store, self.into = tensorferry.Store(address), into

    def write(self, workload, keys):
        self.store.mset(keys, list(self.values[workload]))

    def read(self, workload, keys):
        return self.store.mget(keys, out=list(self.outs[workload]) if self.into else None)

    def delete(self, keys):
        self.store.delete(*keys)


class Mooncake(Side):
    """A client with no daemon between it and the network. Only the writer's host lends memory."""

    def __init__(self, host, master, segment_bytes):
        from mooncake.store import MooncakeDistributedStore

        super().__init__()
        self.store, self.located = MooncakeDistributedStore(), {}
        if self.store.setup(host, "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", master):
            raise RuntimeError("Cannot reach Mooncake's master.")
        for rows in (*self.values.values(), *self.outs.values()):
            self.store.register_buffer(rows.ctypes.data, rows.nbytes)
            self.located[id(rows)] = [row.ctypes.data for row in rows], [rows.shape[1]] * len(rows)

    def write(self, workload, keys):
        if any(self.store.batch_put_from(keys, *self.located[id(self.values[workload])])):
            raise RuntimeError("Mooncake's write failed.")

    def read(self, workload, keys):
        addresses, sizes = self.located[id(self.outs[workload])]
        if len(keys) == 1:
            self.store.get_into(keys[0], addresses[0], sizes[0])
        else:
            self.store.batch_get_into(keys, addresses, sizes)
        return self.outs[workload]

    def delete(self, keys):
        self.store.batch_remove(keys, True)
