"""A node's connections to Valkey or Redis, and what the entries there say."""

import importlib.resources
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from tensorferry.errors import StoreFull, Unavailable

PATIENCE_SECONDS = 3
_CHANNEL = "tensorferry:1:"
_SCHEMES = ("valkey", "valkeys", "redis", "rediss")

Notice = tuple[str, int]  # A key and its version that is out of date, or 0 if it was awaited.
_decode_notices = msgspec.msgpack.Decoder(list[Notice]).decode


class Holder(NamedTuple):
    node: str
    address: str
    alive: bool


class Entry(msgspec.Struct, gc=False):
    version: int
    nbytes: int
    expires: int
    holders: list[Holder]  # The first one has a plain value, and the others have copies.


def entries(texts: list[str], nodes: list[list[Any]]) -> list[Entry | None]:
    """None for a key that is absent or has expired, and for a cache value with no live holder."""
    known = {node: Holder(node, address, bool(alive)) for node, address, alive in nodes}
    groups: dict[str, tuple[list[Holder], bool]] = {}
    now = time.time_ns()

    def parse(text: str) -> Entry | None:
        version, nbytes, expires, names = text.split(" ")
        if names not in groups:
            holders = [known[node] for node in names.split(",") if node]
            groups[names] = holders, any(holder.alive for holder in holders)
        holders, any_alive = groups[names]
        entry = Entry(int(version), int(nbytes), int(expires), holders)
        return None if 0 < entry.expires <= now or (entry.version & 1 and not any_alive) else entry

    return [parse(text) if text else None for text in texts]


class Server:
    """Where the directory is. `name` is its URL with no password, for messages."""

    def __init__(self, url: str) -> None:
        try:
            import valkey
        except ImportError:
            raise Unavailable("A cluster needs `pip install 'tensorferry[cluster]'`.") from None
        try:
            parts = urllib.parse.urlsplit(url)
            database = parts.path.strip("/") or "0"
            if not (parts.scheme in _SCHEMES and parts.hostname and database.isdecimal()):
                raise ValueError
            self._pool = valkey.ConnectionPool.from_url(  # type: ignore[no-untyped-call]
                url, socket_timeout=PATIENCE_SECONDS, socket_connect_timeout=PATIENCE_SECONDS
            )
            self.connection()
        except (ValueError, TypeError, valkey.ValkeyError):
            raise ValueError(  # Without the URL, which may have a password anywhere in it.
                "A directory is valkey://[USER:PASSWORD@]HOST:PORT[/DATABASE], with valkeys:// for "
                "TLS. Percent-encode the password."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.errors = valkey.ValkeyError, OSError, msgspec.DecodeError
        self.full = valkey.exceptions.OutOfMemoryError

    def connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def failure(self, cause: object) -> Unavailable:
        return Unavailable(f"Cannot use the directory at {self.name}: {str(cause).rstrip('.')}.")


class Directory:
    """One session. It never reconnects, since a node that has missed anything must join again."""

    def __init__(self, server: Server, node: str, session: str) -> None:
        self.closed = False
        self._server, self._node, self._session = server, node, session
        self._commands, self._notices = server.connection(), server.connection()
        script = importlib.resources.files(__package__).joinpath("directory.lua").read_bytes()
        try:
            self._notices.send_command("SUBSCRIBE", _CHANNEL + session)
            self._notices.read_response()
            self._script, info = self._send([("SCRIPT", "LOAD", script), ("INFO",)])
        except server.errors as error:
            self._notices.disconnect()
            self.close()
            raise server.failure(error) from None
        facts = dict(
            line.partition(":")[::2] for line in info.decode(errors="replace").splitlines()
        )
        self.run: str = facts.get("run_id", "")
        # A node believes a directory that knows it, so lost entries would delete its values.
        if facts.get("maxmemory", "0") != "0" and "allkeys" in facts.get("maxmemory_policy", ""):
            self._notices.disconnect()
            self.close()
            raise server.failure("it may evict entries. Set its maxmemory-policy to noeviction")

    def exchange(self, operations: Sequence[tuple[str, Sequence[Any]]]) -> list[Any]:
        """One round trip. An operation for which the server has no memory gives a StoreFull."""
        head, encode = ("EVALSHA", self._script, 0), msgspec.msgpack.encode
        commands = [(*head, op, self._node, self._session, encode(args)) for op, args in operations]
        try:
            replies = self._send(commands)
            return [msgspec.msgpack.decode(r) if isinstance(r, bytes) else r for r in replies]
        except self._server.errors as error:
            raise self._server.failure(error) from None

    def ask(self, operation: str, *args: Any) -> Any:
        [result] = self.exchange([(operation, args)])
        if isinstance(result, StoreFull):
            raise self._server.failure("it is out of memory")
        return result

    def listen(self, on_notices: Callable[[list[Notice]], None]) -> None:
        """On a thread of its own, until `close`. It raises Unavailable if the connection fails."""
        try:
            # What has arrived is read even after `close`: it may be all that is left of a delete.
            while (arrived := self._notices.can_read(int(not self.closed))) or not self.closed:
                if arrived and (data := self._notices.read_response()[2]):
                    on_notices(_decode_notices(data))
        except self._server.errors as error:
            raise self._server.failure(error) from None
        finally:
            self._notices.disconnect()

    def close(self) -> None:
        self.closed = True
        self._commands.disconnect()

    def _send(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._commands.send_packed_command(self._commands.pack_commands(commands))
        return [self._receive() for _ in commands]

    def _receive(self) -> Any:
        try:
            return self._commands.read_response()
        except self._server.full:
            return StoreFull(f"The directory at {self._server.name} has reached its maxmemory.")
