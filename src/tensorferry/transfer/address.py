"""Addresses as users write them: "host:port", "[::1]:port", or the path of a Unix socket."""

import contextlib
import os
import socket
import stat

_WILDCARDS = ("0.0.0.0", "::")


def is_path(address: str) -> bool:
    return "/" in address or address.startswith("\0") or address.endswith((".sock", ".socket"))


def split(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ValueError(_expected(address))
    return host.removeprefix("[").removesuffix("]"), int(port)


def check(address: object) -> str:
    if not isinstance(address, str | os.PathLike):
        raise TypeError(_expected(address))
    text = os.fsdecode(address)
    if isinstance(address, os.PathLike):
        return os.path.abspath(text)
    if "://" in text:
        raise ValueError(_expected(text))
    return os.path.abspath(text) if is_path(text) else _join(*split(text))


def _expected(address: object) -> str:
    return f"An address is 'host:port' or a socket path such as './kv.sock', not {address!r}."


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def connect(address: str, timeout: float) -> socket.socket:
    if not is_path(address):
        return socket.create_connection(split(address), timeout)
    with contextlib.ExitStack() as cleanup:
        connection = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(timeout)
        connection.connect(address)
        cleanup.pop_all()
    return connection


def listen(address: str) -> socket.socket:
    if is_path(address):
        _remove_if_stale(address)
        server = socket.create_server(address, family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
        if not address.startswith("\0"):
            # Like a port, it is open to every user who can reach it, and the token guards it.
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                os.chmod(address, 0o666)
        return server
    host, port = split(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)


def _remove_if_stale(path: str) -> None:
    if path.startswith("\0") or not os.path.exists(path):
        return
    if stat.S_ISSOCK(os.stat(path).st_mode):
        try:
            connect(path, 1).close()
        except ConnectionRefusedError:
            os.unlink(path)


def advertised(server: socket.socket, advertise: str | None) -> str:
    """Where peers reach `server`. `advertise` is a whole address, or a host for the bound port."""
    bound = server.getsockname()
    if isinstance(bound, str):
        return check(advertise or bound)
    host, port = bound[:2]
    if advertise is None:
        return _join(socket.gethostname() if host in _WILDCARDS else host, port)
    if is_path(advertise):
        return check(advertise)
    if advertise.count(":") == 1 or "]:" in advertise:
        host, named_port = split(advertise)
        return _join(host, named_port or port)
    return _join(advertise.strip("[]"), port)
