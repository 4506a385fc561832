"""Hosts on this machine: network namespaces of their own, joined by a cable or a switch."""

import contextlib
import pathlib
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


class Host:
    """A network namespace, which lasts until `close`. `enter` is a prefix for commands in it."""

    def __init__(self, address):
        self.address = address
        command = [*NEW_HOST, "sh", "-c", "ip link set lo up && echo && exec cat"]
        self._keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._keeper.stdout.readline()
        self.pid = self._keeper.pid
        self.enter = ["nsenter", "-n", "-t", str(self.pid)]

    def run(self, *command, lines):
        script = "\n".join(lines) + "\n"
        subprocess.run([*self.enter, *command], input=script, text=True, check=True, timeout=30)

    def block(self, *others, arrivals_only=False):
        """Drop the packets to and from these hosts, with no reset."""
        addresses = ", ".join(other.address for other in others)
        chain = "chain {0} {{ type filter hook {0} priority 0; ip {1} {{ {2} }} drop; }}"
        chains = [("input", "saddr"), ("output", "daddr")][: 1 if arrivals_only else 2]
        rules = [chain.format(*each, addresses) for each in chains]
        self.run("nft", "-f", "-", lines=["table ip partition {", *rules, "}"])

    def block_port(self, port):
        """Drop what this host sends from that TCP port."""
        chain = f"chain output {{ type filter hook output priority 0; tcp sport {port} drop; }}"
        self.run("nft", "-f", "-", lines=["table ip partition {", chain, "}"])

    def has_unsent(self, port):
        """Whether a connection from that port holds bytes that its peer has not acknowledged."""
        rows = map(str.split, pathlib.Path(f"/proc/{self.pid}/net/tcp").read_text().splitlines())
        return any(row[1].endswith(f":{port:04X}") and int(row[4][:8], 16) for row in rows)

    def unblock(self):
        self.run("nft", "-f", "-", lines=["flush ruleset"])

    def close(self):
        self._keeper.communicate(timeout=30)


@contextlib.contextmanager
def switched(count):
    """A host that is the switch, and `count` more that are plugged into it."""
    with contextlib.ExitStack() as stack:
        switch, *hosts = (
            stack.enter_context(contextlib.closing(Host(f"192.0.2.{n}")))
            for n in (100, *range(1, count + 1))
        )
        lines = ["link add wire type bridge"]
        for n, host in enumerate(hosts):
            lines.append(f"link add port{n} type veth peer name wire netns {host.pid}")
            lines.append(f"link set port{n} master wire up")
        switch.run("ip", "-batch", "-", lines=lines)
        for host in (switch, *hosts):
            lines = [f"address add {host.address}/24 dev wire", "link set wire up"]
            host.run("ip", "-batch", "-", lines=lines)
        yield switch, hosts
