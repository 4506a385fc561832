"""The store beside Ray, Redis, Mooncake Store, a bare copy and a bare socket."""

import importlib.util
from pathlib import Path

from benchmarks.contender import OneProcess
from benchmarks.interleave import interleave
from benchmarks.sides.store import Values

WORKLOADS = {
    "64 MiB": Values(1, 64 << 20, 2),
    "256 x 64 KiB": Values(256, 64 << 10, 4),
    "1 KiB": Values(1, 1024, 250),
}
TENFOLD = {"640 MiB": Values(1, 640 << 20, 1), "2,560 x 64 KiB": Values(2560, 64 << 10, 1)}
COPYING = "write", "read into out"


def mooncake_program(name):
    return Path(importlib.util.find_spec("mooncake").origin).with_name(f"mooncake_{name}")


class Redis(OneProcess):
    def start(self):
        path = str(self.folder() / "redis")
        limits = "--proto-max-bulk-len", "1gb", "--client-query-buffer-limit", "2gb"
        options = "--port", "0", "--unixsocket", path, "--save", "", *limits
        self.daemon("redis-server", *options, listens=path)
        [self.worker] = self.workers((*self.side, path))


def start_mooncake_master(contender, host, prefix=()):
    """Returns its address. Its default port is one that the kernel may have given away."""
    options = f"--rpc_address={host}", "--rpc_port=7051", "--metrics_host=127.0.0.1"
    contender.daemon(mooncake_program("master"), *options, listens=":7051", prefix=prefix)
    return f"{host}:7051"


class Mooncake(OneProcess):
    def start(self):
        _, work = self.side
        self.daemon(
            *("env", "MC_STORE_MEMCPY=1", mooncake_program("client")),
            *("--host=127.0.0.1", "--port=7052", "--metadata_server=P2PHANDSHAKE"),
            f"--master_server_address={start_mooncake_master(self, '127.0.0.1')}",
            f"--global_segment_size={work.capacity >> 20}MB",
            listens=":7052",
        )
        [self.worker] = self.workers((*self.side, "127.0.0.1:7052"))


def compare(workloads, jobs, rounds):
    for name, work in workloads.items():
        limit = "store:BareSocket" if work.size <= 1024 else "store:BareCopy"
        contenders = {
            "tensorferry, numpy": OneProcess(jobs, "store:Tensorferry", work, "numpy"),
            "tensorferry, torch": OneProcess(jobs, "store:Tensorferry", work, "torch"),
            "Ray": OneProcess(jobs, "store:Ray", work),
            "Redis": Redis(jobs, "store:Redis", work),
            "Mooncake": Mooncake(jobs, "store:LocalMooncake", work),
            "bare": OneProcess(COPYING, limit, work),
        }
        yield from interleave(name, work.size, contenders, rounds)


def usual(rounds):
    return compare(WORKLOADS, ("write", "read", "read and sum", "read into out"), rounds)


def tenfold(rounds):
    return compare(TENFOLD, COPYING, rounds)
