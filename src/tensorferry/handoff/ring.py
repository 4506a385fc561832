"""Sets up the shared memory through which a sender on this host announces: native/wire/ring.h."""

import os

from tensorferry._native import RING_BYTES, Ring
from tensorferry.errors import StoreFull
from tensorferry.limits import naming_limits
from tensorferry.net.wire import Message, Wire
from tensorferry.transfer.ends import Reader, Source
from tensorferry.transfer.shared_memory import Sparse, check_peer_segment

# Their copies never wait for the sender, so neither does an announcement that follows one.
_TRANSPORTS = "shm", "process"


class RingOffer(Message, frozen=True):
    """If `made`, the ring's descriptor follows. Without a ring, the socket carries everything."""

    made: bool


@naming_limits
def share_ring(wire: Wire, end: Reader | Source | None) -> Ring | None:
    """Both sides call it once they have chosen a transport."""
    if not (end and wire.is_local and end.choice.transport in _TRANSPORTS):
        return None
    if isinstance(end, Reader):
        return _offer(wire)
    if not wire.receive(RingOffer).made:
        return None
    [fd] = wire.receive_fds(1)
    try:
        check_peer_segment(fd, RING_BYTES)
        return Ring(fd)
    finally:
        os.close(fd)


def _offer(wire: Wire) -> Ring | None:
    try:
        memory = Sparse(RING_BYTES, peers_write=True)
        memory.back(0, RING_BYTES)
    except StoreFull:
        wire.send(RingOffer(made=False))
        return None
    ring = Ring(memory.fd)
    wire.send(RingOffer(made=True))
    wire.send_fds([memory.fd])
    return ring
