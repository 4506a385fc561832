"""Two hosts on this machine: processes in network namespaces of their own, joined by a cable."""

import subprocess

import pytest

from tests.support import can_run

NEW_HOST = ["unshare", "-n"]
ADDRESSES = ["192.0.2.1", "192.0.2.2"]

needs_hosts = pytest.mark.skipif(
    not can_run(*NEW_HOST, "ip", "link", "add", "type", "veth"),
    reason="needs root and iproute2, to make two hosts in network namespaces",
)


def _ip(process, command):
    enter = ["nsenter", "-n", "-t", str(process.pid)]
    subprocess.run([*enter, "ip", *command.split()], check=True, timeout=10)


class Cable:
    def __init__(self, *processes):
        self.processes = processes
        _ip(processes[0], f"link add wire type veth peer name wire netns {processes[1].pid}")
        for process, address in zip(processes, ADDRESSES, strict=True):
            _ip(process, f"address add {address}/24 dev wire")
            _ip(process, "link set wire up")

    def drop_all_packets(self):
        for process, other in zip(self.processes, reversed(ADDRESSES), strict=True):
            _ip(process, f"neighbour replace {other} lladdr 02:00:00:00:00:01 dev wire")
