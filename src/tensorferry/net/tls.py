"""Whether TLS is on, and with which certificates. docs/security.md is the manual."""

import functools
import os
import ssl
from typing import NamedTuple

from tensorferry.arguments import path_variable
from tensorferry.errors import Unavailable

CERT, KEY, CA = "TENSORFERRY_TLS_CERT", "TENSORFERRY_TLS_KEY", "TENSORFERRY_TLS_CA"

_File = tuple[str, int, int]  # Path, inode and time, so that a renewed file is read again.


class Tls(NamedTuple):
    """The paths that the environment gave. A process that only dials needs just `ca`."""

    cert: str | None
    key: str | None
    ca: str

    @classmethod
    def from_environment(cls) -> "Tls | None":
        cert, key, ca = map(path_variable, (CERT, KEY, CA))
        if key and not cert:
            raise ValueError(f"{KEY} is set, but {CERT} is not.")
        trusted = ca or cert
        return cls(cert, key, trusted) if trusted else None

    def listening(self) -> ssl.SSLContext:
        if not self.cert:
            raise Unavailable(f"{CA} turns TLS on, so listening on a port needs {CERT} too.")
        return _listening(_file(self.cert), _file(self.key or self.cert))

    def dialling(self) -> ssl.SSLContext:
        return _dialling(_file(self.ca))


def _file(path: str) -> _File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Unavailable(f"Cannot read the TLS file {path}: {error.strerror}.") from error
    return path, status.st_ino, status.st_mtime_ns


@functools.lru_cache(maxsize=4)
def _listening(cert: _File, key: _File) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # Nothing is resumed, and nothing may arrive on an idle connection.
    try:
        context.load_cert_chain(cert[0], key[0], password="")  # None would prompt for one.
    except OSError as error:
        raise Unavailable(
            f"Cannot use the TLS certificate {cert[0]} with the key {key[0]}: {error.strerror}. "
            f"{CERT} and {KEY} must name a matching pair in PEM, with no passphrase."
        ) from error
    return context


@functools.lru_cache(maxsize=4)
def _dialling(ca: _File) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Workers' addresses come and go. The token, whose proof is tied to the connection, says who
    # the listener is; the certificate only has to be a trusted one.
    context.check_hostname = False
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(ca[0])
    except OSError as error:
        raise Unavailable(
            f"Cannot trust {ca[0]}: {error.strerror}. {CA} must name certificates in PEM."
        ) from error
    return context
