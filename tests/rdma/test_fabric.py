"""The traffic class, service level, partition, route header and ordering."""

import contextlib
import ipaddress
import socket

import pytest

from tensorferry.transfer.holds import MAX_HOLDS
from tensorferry.transfer.rdma import fabric, nics
from tensorferry.transfer.rdma.fabric import Priority, path
from tensorferry.transfer.rdma.registry import Registry, verbs
from tests.handoff.sides import hand_over, join
from tests.rdma.sides import on

UNSET = Priority()


def terminal(gid="fe80::1", needs_grh=False):
    return list(ipaddress.IPv6Address(gid).packed), 1, 5, 16, 0, [1], needs_grh


@pytest.mark.parametrize(
    ("other", "has_grh"),
    [
        (terminal("fe80::2"), False),
        (terminal("fe80::2", needs_grh=True), True),
        (terminal("fec0:0:0:1::2"), True),
    ],
)
def test_infiniband_has_a_grh_at_both_ends_if_either_needs_one(other, has_grh):
    assert path(terminal(), other, UNSET, UNSET) == (has_grh, 0, 0)
    assert path(other, terminal(), UNSET, UNSET) == (has_grh, 0, 0)


def test_an_end_without_a_setting_takes_its_peers():
    ends = terminal(), terminal()
    assert path(*ends, Priority(None, 3), Priority(106, 5)) == (True, 106, 3)
    assert path(*ends, Priority(0, None), Priority(106, 5)) == (False, 0, 5)


def traffic_classes(capture):
    """Of the RoCE v2 packets seen so far, by sender. The lowest two bits are ECN's."""
    seen = {}
    with contextlib.suppress(BlockingIOError):
        for _ in range(10_000):
            packet = capture.recv(64)
            if packet[9] == socket.IPPROTO_UDP and packet[22:24] == (4791).to_bytes(2, "big"):
                seen.setdefault(socket.inet_ntoa(packet[12:16]), set()).add(packet[1] & 0xFC)
    return seen


@pytest.mark.rdma
@pytest.mark.parametrize("set_at", ["rxe0", "rxe1"])
def test_a_class_that_one_end_sets_marks_the_packets_of_both(transport, here, monkeypatch, set_at):
    select = nics.select

    def select_on_own_host(options, *others):
        monkeypatch.setenv(fabric.TRAFFIC_CLASS, "104" if set_at in options.nics else "")
        return select(options, *others)

    monkeypatch.setattr(nics, "select", select_on_own_host)
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as capture:
        capture.bind(("veth0", 0x0003))  # Every protocol, in both directions.
        capture.setblocking(False)
        prefill, decode = join(here(transport, **on("rxe0")), here(transport, **on("rxe1")))
        traffic_classes(capture)
        hand_over(prefill, decode, "r")
        assert traffic_classes(capture) == {"192.0.2.1": {104}, "192.0.2.2": {104}}


@pytest.mark.rdma
def test_the_queue_pairs_get_the_path_and_the_partition(soft_roce, monkeypatch):
    monkeypatch.setenv(fabric.PKEY, "0xffff")
    ours, theirs = nics.select(nics.NicOptions(("rxe0", "rxe1"))).nics
    registry = Registry()
    rail, other = registry.rail(ours, serves=False), registry.rail(theirs, serves=True)
    rail.connect(other.terminal, path(rail.terminal, other.terminal, UNSET, UNSET))
    assert rail.query() == ((True, 0, 0), 0)
    other.connect(rail.terminal, (True, 106, 0))  # Soft-RoCE would keep no service level.
    assert other.query() == ((True, 106, 0), 0)
    # Its table has one entry, but it takes any index.
    assert registry.rail(ours._replace(pkey_index=1), serves=False).query()[1] == 1


@pytest.mark.rdma
@pytest.mark.parametrize("setting", ["", "0"])
def test_payloads_have_relaxed_ordering_unless_it_is_off(transport, here, monkeypatch, setting):
    register, relaxed = verbs().Registration, {}

    def watch(device, address, nbytes, *others):
        relaxed[nbytes] = others[-1]
        return register(device, address, nbytes, *others)

    monkeypatch.setattr(verbs(), "Registration", watch)
    monkeypatch.setenv(fabric.RELAXED_ORDERING, setting)
    hand_over(*join(here(transport, **on("rxe0")), here(transport, **on("rxe1"))), "r")
    assert relaxed.pop(MAX_HOLDS * 8) is False
    assert set(relaxed.values()) == {not setting}
