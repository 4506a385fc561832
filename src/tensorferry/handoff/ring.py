"""Sets up the shared memory through which a sender on this host announces: native/wire/ring.h."""

import os

from tensorferry._native import RING_BYTES, Ring
from tensorferry.limits import naming_limits
from tensorferry.net.wire import Wire
from tensorferry.transfer.ends import Reader, Source
from tensorferry.transfer.shared_memory import Sparse, check_peer_segment

# Their copies never wait for the sender, so neither does an announcement that follows one.
_TRANSPORTS = "shm", "process"


@naming_limits
def share_ring(wire: Wire, end: Reader | Source | None) -> Ring | None:
    """Both sides call it once they have chosen a transport."""
    if not (end and wire.is_local and end.choice.transport in _TRANSPORTS):
        return None
    if isinstance(end, Reader):
        memory = Sparse(RING_BYTES, peers_write=True)
        memory.back(0, RING_BYTES)
        wire.send_fds([memory.fd])
        return Ring(memory.fd)
    [fd] = wire.receive_fds(1)
    try:
        check_peer_segment(fd, RING_BYTES)
        return Ring(fd)
    finally:
        os.close(fd)
