"""Addresses as users write them: "host:port", "[::1]:port", or the path of a Unix socket."""

import contextlib
import ipaddress
import os
import re
import socket
import stat

from tensorferry import arguments

# These have a slash, but nobody means a file by them: a URL, "host:7460/" and "10.0.0.5/24".
_NOT_PATHS = re.compile(r".*://.*|[^/]+:\d+/|([\d.]+\.\d+|[\da-f:]*:[\da-f]*)/\d+", re.IGNORECASE)


def is_path(address: str) -> bool:
    return "/" in address or address.startswith("\0") or address.endswith((".sock", ".socket"))


def is_host(text: str) -> bool:
    """Whether it has the form of a host's name or an IP address. Nothing is looked up."""
    try:
        if ":" in text:
            ipaddress.IPv6Address(text)
            return len(text.split()) == 1
        if re.fullmatch(r"[\d.]+", text):
            socket.inet_aton(text)
            return "." in text or text == "0"  # Any other number is a port in the wrong place.
        return bool(re.fullmatch(rb"[\w.-]+", text.encode("idna")))
    except (OSError, ValueError):
        return False


def _is_wildcard(host: str) -> bool:
    return set(host) <= set("0.:")


def split(address: str, name: str = "address") -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not (is_host(host) and re.fullmatch(r"\d{1,9}", port) and int(port) < 65536):
        raise ValueError(f"{name} must be 'host:port', with one port up to 65535, not {address!r}.")
    return host, int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def check(address: object, name: str = "address", *, any_port: bool = False) -> str:
    """An address in the form that the rest of this module takes. `any_port` allows port 0."""
    wrong = f"{name} must be 'host:port' or a socket path such as './kv.sock', not {address!r}."
    if not isinstance(address, str | os.PathLike):
        raise TypeError(wrong)
    if isinstance(address, str) and _NOT_PATHS.fullmatch(address.strip()):
        raise ValueError(wrong)
    if isinstance(address, os.PathLike) or is_path(address.strip()):
        return os.path.abspath(arguments.path(name, address))
    try:
        host, port = split(address)
    except ValueError:
        raise ValueError(wrong) from None
    if not (port or any_port):
        raise ValueError(f"{name} must have the port that the peer listens on, not {address!r}.")
    return join(host, port)


def check_advertise(advertise: object, name: str = "advertise") -> str | None:
    """As `check`, but a host alone will do. It gets port 0, which stands for the bound port."""
    if arguments.is_blank(advertise):
        return None
    text = advertise.strip() if isinstance(advertise, str) else ""
    if not is_path(text) and is_host(host := text.removeprefix("[").removesuffix("]")):
        return join(host, 0)
    try:
        return check(advertise, name, any_port=True)
    except (TypeError, ValueError) as error:
        wrong = f"{name} must be one host, 'host:port' or a socket path, not {advertise!r}."
        raise type(error)(wrong) from None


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
    """Where peers reach `server`. They cannot dial a wildcard, so that counts as no host."""
    bound, advertise = server.getsockname(), check_advertise(advertise)
    if advertise and is_path(advertise):
        return advertise
    host, port = split(advertise or "0.0.0.0:0")
    if isinstance(bound, str):
        if not advertise:
            return bound
        if not port:
            raise ValueError(f"advertise needs a port, since {bound} is a socket path.")
        bound = host, port
    hosts = (each for each in (host, bound[0]) if not _is_wildcard(each))
    return join(next(hosts, socket.gethostname()), port or bound[1])
