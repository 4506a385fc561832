"""The two ends of a connection: a Source exposes regions, and a Reader copies from them.

Making them is a conversation on the wire, in which the reader picks the fastest transport that
works and both learn why the faster ones did not.
"""

import struct
from collections.abc import Sequence
from typing import Annotated

import msgspec

from tensorferry import _native
from tensorferry.errors import Corrupt, Exhausted, Unavailable
from tensorferry.net.streams import MAX_STREAMS
from tensorferry.net.wire import Message, Refusal, Wire
from tensorferry.transfer.holds import MAX_HOLDS, HoldTable
from tensorferry.transfer.plan import Plan
from tensorferry.transfer.regions import Regions
from tensorferry.transfer.transports import TRANSPORTS, transports
from tensorferry.transfer.transports.base import End, PeerRegion, Puller, Server, Words
from tensorferry.transfer.transports.rdma import Rdma
from tensorferry.transfer.transports.tcp import useful_streams

_DIRECT = "cuda-ipc"  # Every other transport stages GPU memory.
_UNENCRYPTED = "TLS is on, and RDMA is not encrypted; demand transport='rdma' to use it anyway"


class Exposed(Message, frozen=True):
    """The last region is the table of holds."""

    regions: Annotated[list[PeerRegion], msgspec.Meta(min_length=1)]
    demand: str | None
    tls_is_on: bool = False


class Choice(Message, frozen=True):
    """First a transport to try, and then, once one works, the same again as `final`."""

    transport: str
    skipped: dict[str, str]
    final: bool
    streams: Annotated[int, msgspec.Meta(ge=1, le=MAX_STREAMS)] = 1  # The connections of `tcp`.


class Source:
    """Once it is made, its owner runs `server.serve`, if there is a server, on a thread."""

    def __init__(self, wire: Wire, regions: Regions, demand: str | None, rdma: Rdma) -> None:
        self.holds = HoldTable()
        self.server: Server | None = None
        exposed = Regions([*regions.all, self.holds.region])
        described = [
            PeerRegion(r.address, r.nbytes, r.fd is not None, r.device is not None)
            for r in exposed.all
        ]
        wire.send(Exposed(described, demand, wire.tls_is_on))
        try:
            while not (choice := wire.receive(Choice)).final:
                if choice.transport not in TRANSPORTS:
                    raise Corrupt(f"The peer cannot ask for {choice.transport!r} here.")
                self.close()  # The server of the last try.
                transport = transports(rdma, choice.streams)[choice.transport]
                self.server = transport.serve(wire, exposed)
        except BaseException:
            self.close()
            raise
        self._choice = choice

    @property
    def choice(self) -> Choice:
        return _current(self._choice, self.server)

    def close(self) -> None:
        """For one whose server will never run. One that runs closes itself."""
        if self.server:
            self.server.close()


class Reader:
    """One thread reads and closes it; any thread may `interrupt` it.

    `device` is the GPU that it will copy to, or None for host memory.
    """

    def __init__(
        self,
        wire: Wire,
        demand: str | None,
        rdma: Rdma,
        device: int | None = None,
        streams: int = 1,
    ) -> None:
        exposed = wire.receive(Exposed)
        try:
            self._choice, self._puller = _choose(wire, exposed, demand, rdma, device, streams)
        except Unavailable as error:
            wire.send(Refusal.of(error))
            raise
        try:
            wire.send(self._choice)
        except BaseException:
            self.close()
            raise
        self._hold_region = len(exposed.regions) - 1

    @property
    def choice(self) -> Choice:
        """As of the latest read."""
        return _current(self._choice, self._puller)

    def read(self, plan: Plan, into: Regions, gate: _native.Gate, holds: Sequence[int]) -> bool:
        """Copy the plan's bytes. They are whole and right only if this returns True.

        False means that the gate was closed or a hold was revoked.
        """
        destination = into.resolve(plan.destination)
        if destination.device is None and (native := self.native()):
            return native.read(plan.source, destination.walk, gate, holds)
        words = Words(self._hold_region, [hold % MAX_HOLDS * 8 for hold in holds])
        seen = self._puller.pull_then(plan.source, destination, gate, words)
        form = f"{len(holds)}q"
        return not gate.closed and all(struct.unpack(form, each) == tuple(holds) for each in seen)

    def native(self) -> _native.Reader | None:
        """`read` for a destination in host memory, if that needs no Python."""
        return self._puller.native()

    def interrupt(self) -> None:
        self._puller.interrupt()

    def close(self) -> None:
        self._puller.close()


def _current(choice: Choice, end: End | None) -> Choice:
    """NICs fail and return while a connection lasts."""
    if end and end.outage:
        return Choice("tcp", choice.skipped | {choice.transport: end.outage}, final=True)
    if end and end.notes:
        parts = {f"{choice.transport} on {part}": why for part, why in end.notes.items()}
        return Choice(choice.transport, choice.skipped | parts, final=True)
    return choice


def _choose(
    wire: Wire, exposed: Exposed, demand: str | None, rdma: Rdma, device: int | None, streams: int
) -> tuple[Choice, Puller]:
    if demand and exposed.demand and demand != exposed.demand:
        raise Unavailable(
            f"The sender demands transport {exposed.demand!r}, and the receiver {demand!r}."
        )
    demand = demand or exposed.demand
    streams = useful_streams(wire, streams)
    skipped: dict[str, str] = {}
    has_gpu = device is not None or any(region.on_gpu for region in exposed.regions)
    for name, transport in transports(rdma, streams, demand).items():
        if name == _DIRECT and not (has_gpu or demand == name):
            continue
        if demand not in (None, name):
            skipped[name] = f"transport={demand!r} was demanded"
        elif name == "rdma" and not demand and (wire.tls_is_on or exposed.tls_is_on):
            skipped[name] = _UNENCRYPTED
        elif obstacle := transport.obstacle(wire, exposed.regions, device):
            skipped[name] = obstacle
        else:
            wire.send(Choice(name, {}, final=False, streams=streams))
            try:
                puller = transport.attach(wire, exposed.regions, device)
            except Exhausted:  # The set-up is out of step, so no other transport can be tried.
                raise
            except Unavailable as error:
                skipped[name] = str(error).rstrip(".")
                continue
            if _DIRECT in skipped and puller.stages:
                skipped[_DIRECT] += ". GPU memory is staged through pinned host memory"
            return Choice(name, skipped, final=True), puller
    reason = skipped.get(demand or "tcp", "this version does not have it")
    raise Unavailable(f"Cannot use transport {demand!r}: {reason}.")
