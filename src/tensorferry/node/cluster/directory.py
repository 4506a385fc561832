"""A node's connections to Valkey or Redis, and what the entries there say."""

import contextlib
import importlib.resources
import os
import socket
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from tensorferry.arguments import path
from tensorferry.errors import StoreFull, Unavailable
from tensorferry.net.address import is_host

TIMEOUT_SECONDS = 3
_CHANNEL = "tensorferry:1:"
_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")  # Options in a URL.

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


def _split(url: object) -> urllib.parse.SplitResult:
    """Refuses what valkey-py would read as another server or database than the one meant."""
    if not isinstance(url, str):
        raise TypeError
    parts = urllib.parse.urlsplit(url.strip())
    host, database = urllib.parse.unquote(parts.hostname or ""), parts.path.strip("/") or "0"
    if not (
        parts.scheme in _SCHEMES and is_host(host) and parts.port != 0 and database.isdecimal()
    ):
        raise ValueError
    if "@" in parts.fragment + parts.query.partition("=")[0]:  # A password has a bare # or ?.
        raise ValueError
    return parts


def _facts(info: bytes) -> dict[str, str]:
    return dict(line.partition(":")[::2] for line in info.decode(errors="replace").splitlines())


class Server:
    """Where the directory is. `name` is its URL with no password, for messages."""

    def __init__(self, url: str) -> None:
        try:
            import valkey
        except ImportError:
            raise Unavailable("A cluster needs `pip install 'tensorferry[cluster]'`.") from None
        try:
            parts = _split(url)
            self._pool = valkey.ConnectionPool.from_url(  # type: ignore[no-untyped-call]
                url.strip(),
                socket_timeout=TIMEOUT_SECONDS,
                socket_connect_timeout=TIMEOUT_SECONDS,
            )
            options = self._pool.connection_kwargs
            if issubclass(self._pool.connection_class, valkey.SSLConnection):
                # valkey-py takes a trusted certificate for any host, unless it is told not to.
                options.setdefault("ssl_check_hostname", options.get("ssl_cert_reqs") != "none")
            self.files = {name: path(name, options[name]) for name in _FILES if name in options}
            options |= self.files
            self.connection()
        except (ValueError, TypeError, valkey.ValkeyError):
            raise ValueError(  # Without the URL, which may have a password anywhere in it.
                "A directory is valkey://[USER:PASSWORD@]HOST:PORT[/DATABASE], with valkeys:// for "
                "TLS. Percent-encode the password."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.errors = valkey.ValkeyError, OSError, msgspec.DecodeError
        self._exceptions = valkey.exceptions

    def is_full(self, error: Exception) -> bool:
        """Redis 6 wraps the error of a script's command in a general one."""
        return isinstance(error, self._exceptions.OutOfMemoryError) or (
            isinstance(error, self._exceptions.ResponseError) and "OOM command not" in str(error)
        )

    def connection(self) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs)

    def failure(self, cause: object) -> Unavailable:
        return Unavailable(f"Cannot use the directory at {self.name}: {str(cause).rstrip('.')}.")


class Directory:
    """The connections of one *epoch*: a node's time in the cluster from one join to the next.

    It never reconnects, since a node that has missed anything must join again.
    """

    def __init__(self, server: Server, node: str, epoch: str) -> None:
        self.closed = False
        self._server, self._node, self._epoch = server, node, epoch
        for name, file in server.files.items():
            if not os.path.exists(file):
                raise server.failure(f"its {name}, {file}, does not exist")
        self._commands, self._notices = server.connection(), server.connection()
        script = importlib.resources.files(__package__).joinpath("directory.lua").read_bytes()
        try:
            self._notices.send_command("SUBSCRIBE", _CHANNEL + epoch)
            self._notices.read_response()
            self._script, info = self._send([("SCRIPT", "LOAD", script), ("INFO",)])
        except server.errors as error:
            self._notices.disconnect()
            self.close()
            raise server.failure(error) from None
        facts = _facts(info)
        self.run: str = facts.get("run_id", "")
        # A node believes a directory that knows it, so lost entries would delete its values.
        if facts.get("maxmemory", "0") != "0" and "allkeys" in facts.get("maxmemory_policy", ""):
            self._notices.disconnect()
            self.close()
            raise server.failure("it may evict entries. Set its maxmemory-policy to noeviction")

    def exchange(self, operations: Sequence[tuple[str, Sequence[Any]]]) -> list[Any]:
        """One round trip. An operation for which the server has no memory gives a StoreFull."""
        head, encode = ("EVALSHA", self._script, 0), msgspec.msgpack.encode
        commands = [(*head, op, self._node, self._epoch, encode(args)) for op, args in operations]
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

    def command_head(self, operation: str) -> bytes:
        """The operation as it goes on the wire, up to its arguments, which are one bulk string."""
        words = "EVALSHA", self._script, 0, operation, self._node, self._epoch, b""
        return b"".join(self._commands.pack_command(*words)).removesuffix(b"$0\r\n\r\n")

    def another_connection(self) -> tuple[Any, socket.socket] | None:
        """A connection and its socket, unless the server has restarted. Any thread may call it."""
        connection = self._server.connection()
        with contextlib.suppress(*self._server.errors):
            connection.send_command("INFO")
            if _facts(connection.read_response()).get("run_id") == self.run:
                return connection, connection._sock
        connection.disconnect()
        return None

    def listen(self, on_notices: Callable[[list[Notice]], None]) -> None:
        """On a thread of its own, until `close`. It raises Unavailable if the connection fails."""
        try:
            # What has arrived is read even after `close`: it may be the only record of a delete.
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
        except self._server.errors as error:
            if not self._server.is_full(error):
                raise
            return StoreFull(f"The directory at {self._server.name} has reached its maxmemory.")
