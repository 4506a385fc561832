"""Dialling. It ends in an authenticated Wire, which is a Unix socket where one is possible.

Beside its addresses, a listener has an abstract Unix socket named after its incarnation. Reaching
that proves that two processes share a host, and it carries descriptors. It leaves no file behind.
Only one network namespace sees it, so others use a file in the `socket_folder`.
"""

import contextlib
import encodings.idna  # noqa: F401 - Python would never try again, if it failed to load at a limit.
import time
from collections.abc import Callable, Iterator

from tensorferry.errors import Exhausted, PeerLost, TensorferryError
from tensorferry.limits import exhausted, naming_limits
from tensorferry.net import address as addresses
from tensorferry.net import auth, socket_folder
from tensorferry.net.wire import Message, Refusal, Wire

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
        with naming_limits:
            yield
    except Exhausted as error:
        refuse(wire, error)
        raise
    except BaseException:
        wire.close()
        raise
    finally:
        wire.deadline = wire.open_sibling = None


def refuse(wire: Wire, error: TensorferryError) -> None:
    """Close a wire that is being set up, and tell the peer why."""
    wire.deadline = time.monotonic() + 1
    with contextlib.closing(wire), contextlib.suppress(TensorferryError):
        wire.send(Refusal.of(error))


@contextlib.contextmanager
def dial(
    address: str,
    token: auth.Token,
    local: bool,
    incarnation: bytes | None,
    guard: _Guard = setting_up,
    io_timeout: float | None = None,
) -> Iterator[Wire]:
    """Blocks. The wire is closed if the `with` block raises, and is the caller's otherwise."""
    seconds = min(DIAL_SECONDS, io_timeout or DIAL_SECONDS)

    def connect(where: str, expected: bytes | None) -> tuple[Wire, bytes]:
        started = time.monotonic()
        wire = _reach(where, address, seconds)
        wire.io_timeout = io_timeout
        with guard(wire, started + seconds - time.monotonic()):
            found = auth.present(wire, token)
            if expected not in (None, found):
                raise PeerLost(f"The peer at {address} has restarted, and what it held is gone.")
        return wire, found

    def dial_sibling() -> Wire:
        request = wire.receive(Open)
        sibling, _ = connect(address, found)
        with guard(sibling, seconds):
            sibling.send(request)
        return sibling

    folder = socket_folder.folder()
    wire, found = connect(address, incarnation)
    names = local_name(found), *socket_folder.paths(folder, found)
    for name in names if local and not wire.is_local else ():
        remote = wire
        try:
            wire, _ = connect(name, found)
        except Exhausted:
            remote.close()
            raise
        except TensorferryError:  # The peer is on another host, or in another namespace.
            continue
        remote.close()
        break
    with guard(wire, SET_UP_SECONDS):
        wire.open_sibling = dial_sibling
        wire.send(Open(b""))
        yield wire


def probe(address: str, token: auth.Token) -> bool:
    """Authenticate and hang up. Returns whether the listener is on this host."""
    with dial(address, token, True, None) as wire, contextlib.closing(wire):
        return wire.is_local


def _reach(address: str, peer: str, seconds: float) -> Wire:
    try:
        return Wire(addresses.connect(address, seconds), peer)
    except (OSError, UnicodeError) as error:
        raise exhausted(error) or PeerLost(f"Cannot reach {peer}: {error}.") from error
