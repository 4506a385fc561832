"""Whether TLS is on, and with which certificates. docs/security.md is the manual."""

import os
import ssl
from collections.abc import Callable
from typing import NamedTuple

from tensorferry.arguments import path_variable
from tensorferry.errors import Unavailable
from tensorferry.net.reactor import log

CERT, KEY, CA = "TENSORFERRY_TLS_CERT", "TENSORFERRY_TLS_KEY", "TENSORFERRY_TLS_CA"
CLIENT_CA = "TENSORFERRY_TLS_CLIENT_CA"


class _File(NamedTuple):
    """It differs once the file has been renewed."""

    path: str
    inode: int
    size: int
    modified: int


# For each use of some paths, the files that were last tried, and the last context that worked.
_latest: dict[object, tuple[tuple[_File, ...], ssl.SSLContext]] = {}


class Tls:
    """The paths that the environment gave. A process that only dials needs just `ca`.

    With `client_ca`, a listener requires a certificate of each caller.
    """

    def __init__(self, cert: str | None, key: str | None, ca: str, client_ca: str | None) -> None:
        self.cert, self.ca, self.client_ca = cert, ca, client_ca
        self._own = (cert, key or cert) if cert else ()

    @classmethod
    def from_environment(cls) -> "Tls | None":
        cert, key, ca, client_ca = map(path_variable, (CERT, KEY, CA, CLIENT_CA))
        if (key or client_ca) and not cert:
            raise ValueError(f"{KEY if key else CLIENT_CA} is set, but {CERT} is not.")
        trusted = ca or cert
        return cls(cert, key, trusted, client_ca) if trusted else None

    def listening(self) -> ssl.SSLContext:
        if not self._own:
            raise Unavailable(f"{CA} turns TLS on, so listening on a port needs {CERT} too.")
        return self._load(_listening, *self._own, *filter(None, [self.client_ca]))

    def dialling(self, with_certificate: bool = False) -> ssl.SSLContext:
        return self._load(_dialling, self.ca, *(self._own if with_certificate else ()))

    def _load(self, make: Callable[..., ssl.SSLContext], *paths: str) -> ssl.SSLContext:
        """A renewal may write its files one by one, so the last that fitted stay until all do."""
        files, use = tuple(map(_file, paths)), (make, paths)
        tried, context = _latest.get(use, (None, None))
        if context and files == tried:
            return context
        try:
            context = make(*files)
        except Unavailable as error:
            if not context:
                raise
            log.warning("Keeping the TLS files that were read before. %s", error)
            if isinstance(error.__cause__, ssl.SSLError):  # Only other contents can mend that.
                _latest[use] = files, context
        else:
            _latest[use] = files, context
        return context


def _file(path: str) -> _File:
    try:
        status = os.stat(path)
    except OSError as error:
        raise Unavailable(f"Cannot read the TLS file {path}: {error.strerror}.") from error
    return _File(path, status.st_ino, status.st_size, status.st_mtime_ns)


def _listening(cert: _File, key: _File, client_ca: _File | None = None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # Nothing is resumed, and nothing may arrive on an idle connection.
    _present(context, cert, key)
    if client_ca:
        _trust(context, client_ca, CLIENT_CA)
    return context


def _dialling(ca: _File, *own: _File) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    # Workers' addresses come and go. The token, whose proof is tied to the connection, says who
    # the listener is; the certificate only has to be a trusted one.
    context.check_hostname = False
    _trust(context, ca, CA)
    if own:
        _present(context, *own)
    return context


def _present(context: ssl.SSLContext, cert: _File, key: _File) -> None:
    try:
        context.load_cert_chain(cert.path, key.path, password="")  # None would prompt for one.
    except OSError as error:
        raise Unavailable(
            f"Cannot use the TLS certificate {cert.path} with the key {key.path}: "
            f"{error.strerror}. {CERT} and {KEY} must name a matching pair in PEM, with no "
            "passphrase."
        ) from error


def _trust(context: ssl.SSLContext, ca: _File, variable: str) -> None:
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(ca.path)
    except OSError as error:
        raise Unavailable(
            f"Cannot trust {ca.path}: {error.strerror}. {variable} must name certificates in PEM."
        ) from error
