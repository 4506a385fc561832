"""A node's connections to Valkey or Redis, and what the entries there say."""

import contextlib
import functools
import importlib.resources
import os
import random
import socket
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgspec

from tensorferry.arguments import path
from tensorferry.errors import StoreFull, Unavailable
from tensorferry.net.address import is_host, join

TIMEOUT_SECONDS = 3
_CHANNEL = "tensorferry:1:"
_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_SCRIPT = "start", "entries", "locks", "repairs", "members"
_READS = {"look", "scan", "range", "members", "floor"}
_REPLICA_MILLISECONDS = 1500
_SENTINEL_SECONDS = 0.5
_SENTINEL_PORT = 26379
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
    holders: list[Holder]
    kept: int = 1  # How many of the first holders keep a plain value. The others may evict it.
    copies: int = 1  # How many are to keep it.

    @property
    def keepers(self) -> list[Holder]:
        return self.holders[: self.kept]


class MemberFacts(NamedTuple):
    node: str
    address: str
    alive: bool
    draining: bool
    keys: int
    used: int
    capacity: int


def members(rows: list[list[Any]]) -> list[MemberFacts]:
    return [
        MemberFacts(node, address, bool(alive), bool(draining), *map(int, usage.split()))
        for node, address, usage, alive, draining in rows
    ]


def lifetime(expires: int, copies: int) -> str:
    """The last of an entry's facts."""
    return f"{expires}*{copies}" if copies > 1 else str(expires)


def entries(texts: list[str], nodes: list[list[Any]]) -> list[Entry | None]:
    """None for a key that is absent or has expired, and for a cache value with no live holder."""
    known = {node: Holder(node, address, bool(alive)) for node, address, alive in nodes}
    groups: dict[str, tuple[list[Holder], bool]] = {}
    now = time.time_ns()

    def parse(text: str) -> Entry | None:
        version, nbytes, expires, names = text.split(" ")
        if names not in groups:
            holders = [known[node.lstrip("+")] for node in names.split(",") if node]
            groups[names] = holders, any(holder.alive for holder in holders)
        holders, any_alive = groups[names]
        expires, _, copies = expires.partition("*")
        kept = 1 + names.count("+")
        entry = Entry(int(version), int(nbytes), int(expires), holders, kept, int(copies or 1))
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


@functools.cache
def script() -> bytes:
    folder = importlib.resources.files(__package__).joinpath("script")
    return b"\n".join(folder.joinpath(f"{name}.lua").read_bytes() for name in _SCRIPT)


class _Sentinels(NamedTuple):
    addresses: list[tuple[str, int]]
    service: str
    credentials: dict[str, str]


def _split_sentinels(url: str) -> tuple[str, _Sentinels | None]:
    """The URL of a server, which has the first Sentinel's address in place of its own."""
    scheme, mark, rest = url.strip().partition("://")
    if not scheme.lower().endswith("+sentinel"):
        return url.strip(), None
    scheme = scheme[: -len("+sentinel")]
    head, _, query = rest.partition("?")
    location, _, path = head.partition("/")
    user, at, hosts = location.rpartition("@")
    service, _, database = path.partition("/")
    found = [_split(f"{scheme}{mark}{host}") for host in hosts.split(",")]
    if not service or "@" in path + query.partition("=")[0]:
        raise ValueError
    options = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
    own = {
        n: options.pop(f"sentinel_{n}")
        for n in ("username", "password")
        if f"sentinel_{n}" in options
    }
    addresses = [(each.hostname or "", each.port or _SENTINEL_PORT) for each in found]
    plain = (
        f"{scheme}{mark}{user}{at}{found[0].netloc}/{database}?{urllib.parse.urlencode(options)}"
    )
    return plain, _Sentinels(addresses, urllib.parse.unquote(service), own)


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
            plain, self._sentinels = _split_sentinels(url) if isinstance(url, str) else (url, None)
            parts = _split(plain)
            self._pool = valkey.ConnectionPool.from_url(  # type: ignore[no-untyped-call]
                plain,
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
                "TLS, or valkey+sentinel://[USER:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE"
                "[/DATABASE]. Percent-encode the password."
            ) from None
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        if self._sentinels:
            hosts = ",".join(join(*address) for address in self._sentinels.addresses)
            self.name = f"{parts.scheme}+sentinel://{hosts}/{self._sentinels.service}{parts.path.rstrip('/')}"
        self.errors = valkey.ValkeyError, OSError, msgspec.DecodeError
        self._exceptions = valkey.exceptions

    def is_full(self, error: Exception) -> bool:
        """Redis 6 wraps the error of a script's command in a general one."""
        return isinstance(error, self._exceptions.OutOfMemoryError) or (
            isinstance(error, self._exceptions.ResponseError) and "OOM command not" in str(error)
        )

    def primary(self) -> dict[str, Any]:
        """The options that lead `connection` to the server that the Sentinels name now."""
        if not self._sentinels:
            return {}
        import valkey

        addresses, service, credentials = self._sentinels
        options = {n: v for n, v in self._pool.connection_kwargs.items() if n.startswith("ssl_")}
        options |= dict.fromkeys(("socket_timeout", "socket_connect_timeout"), _SENTINEL_SECONDS)
        options |= credentials | {
            "ssl": issubclass(self._pool.connection_class, valkey.SSLConnection)
        }
        # In a new order each time, since one that is cut off goes on naming the old primary.
        shuffled = random.sample(addresses, len(addresses))
        group = valkey.Sentinel(shuffled, sentinel_kwargs=options)  # type: ignore[no-untyped-call]
        try:
            return dict(zip(("host", "port"), group.discover_master(service), strict=True))  # type: ignore[no-untyped-call]
        except self.errors as error:
            raise self.failure(f"no Sentinel names a primary that is up. {error}") from None
        finally:
            for client in group.sentinels:
                client.close()  # type: ignore[no-untyped-call]

    def connection(self, **primary: Any) -> Any:
        return self._pool.connection_class(**self._pool.connection_kwargs | primary)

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
        self._connect = functools.partial(server.connection, **server.primary())
        self._commands, self._notices = self._connect(), self._connect()
        try:
            self._notices.send_command("SUBSCRIBE", _CHANNEL + epoch)
            self._notices.read_response()
            self._script, info = self._send([("SCRIPT", "LOAD", script()), ("INFO",)])
        except server.errors as error:
            self._notices.disconnect()
            self.close()
            raise server.failure(error) from None
        facts = _facts(info)
        self.run: str = facts.get("run_id", "")
        self._has_replicas = "min_slaves_good_slaves" in facts  # With min-replicas-to-write.
        # A node believes a directory that knows it, so lost entries would delete its values.
        if facts.get("maxmemory", "0") != "0" and "allkeys" in facts.get("maxmemory_policy", ""):
            self._notices.disconnect()
            self.close()
            raise server.failure("it may evict entries. Set its maxmemory-policy to noeviction")

    def exchange(self, operations: Sequence[tuple[str, Sequence[Any]]]) -> list[Any]:
        """One round trip. An operation for which the server has no memory gives a StoreFull."""
        head, encode = ("EVALSHA", self._script, 0), msgspec.msgpack.encode
        commands = [(*head, op, self._node, self._epoch, encode(args)) for op, args in operations]
        waits = self._has_replicas and not _READS.issuperset(op for op, _ in operations)
        try:
            replies = self._send([*commands, *[("WAIT", 1, _REPLICA_MILLISECONDS)] * waits])
            if waits and not replies.pop():
                raise self._server.failure("no replica confirms its writes")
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
        connection = self._connect()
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
