"""Dialling. It ends in an authenticated Wire, which is a Unix socket where one is possible.

Beside its addresses, a listener has an abstract Unix socket named after its incarnation. Reaching
that proves that two processes share a host, and it carries descriptors. It leaves no file behind.
"""

import contextlib
import time
from collections.abc import Callable, Iterator

from tensorferry.errors import PeerLost, TensorferryError
from tensorferry.transfer import address as addresses
from tensorferry.transfer import auth
from tensorferry.transfer.wire import Message, Wire

DIAL_SECONDS = 9.5
SET_UP_SECONDS = 120  # For what follows authentication, such as mapping a very large cache.

_Guard = Callable[[Wire, float], contextlib.AbstractContextManager[None]]


class Open(Message, frozen=True):
    """With a key, this connection is the sibling of an earlier one."""

    key: bytes


def local_name(incarnation: bytes) -> str:
    return f"\0tensorferry-{incarnation.hex()}"


@contextlib.contextmanager
def setting_up(wire: Wire, seconds: float) -> Iterator[None]:
    """Bound the block's use of the wire in time, and close the wire if the block fails."""
    wire.deadline = time.monotonic() + seconds
    try:
        yield
    except BaseException:
        wire.close()
        raise
    finally:
        wire.deadline = wire.open_sibling = None


@contextlib.contextmanager
def dial(
    address: str,
    token: auth.Token,
    local: bool,
    incarnation: bytes | None,
    guard: _Guard = setting_up,
) -> Iterator[Wire]:
    """Blocks. The wire is closed if the `with` block raises, and is the caller's otherwise."""

    def connect(where: str, expected: bytes | None) -> tuple[Wire, bytes]:
        started = time.monotonic()
        wire = _reach(where, address)
        with guard(wire, started + DIAL_SECONDS - time.monotonic()):
            found = auth.present(wire, token)
            if expected not in (None, found):
                raise PeerLost(f"The peer at {address} has restarted, and what it held is gone.")
        return wire, found

    def dial_sibling() -> Wire:
        request = wire.receive(Open)
        sibling, _ = connect(address, found)
        with guard(sibling, DIAL_SECONDS):
            sibling.send(request)
        return sibling

    wire, found = connect(address, incarnation)
    if local and not wire.is_local:
        with contextlib.suppress(TensorferryError):  # The peer is on another host.
            remote, (wire, _) = wire, connect(local_name(found), found)
            remote.close()
    with guard(wire, SET_UP_SECONDS):
        wire.open_sibling = dial_sibling
        wire.send(Open(b""))
        yield wire


def probe(address: str, token: auth.Token) -> bool:
    """Authenticate and hang up. Returns whether the listener is on this host."""
    with dial(address, token, True, None) as wire, contextlib.closing(wire):
        return wire.is_local


def _reach(address: str, peer: str) -> Wire:
    try:
        return Wire(addresses.connect(address, DIAL_SECONDS), peer)
    except (OSError, UnicodeError) as error:
        raise PeerLost(f"Cannot reach {peer}: {error}.") from error
