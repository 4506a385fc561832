"""The shared secret, where it comes from, and its replacement while a process runs."""

import contextlib
import hmac
import os
import secrets
import tempfile
import time
from pathlib import Path

from tensorferry.arguments import path_variable
from tensorferry.errors import Unauthorized
from tensorferry.net.reactor import log
from tensorferry.net.tls import Tls

MAX_TOKENS = 8  # In a folder. The proofs of all must fit a stranger's frame.
REREAD_SECONDS = 1.0
_DIGEST_BYTES = 32


class Token:
    """The shared secret, which stays out of reprs and tracebacks, and the TLS that it goes with.

    From `path` it may have several, and follows changes. It signs with all of them and accepts
    any, so two processes meet for as long as they have one in common.
    """

    def __init__(self, token: str | bytes | None = None) -> None:
        self.path: str | None = None
        if token is not None or (token := os.environ.get("TENSORFERRY_TOKEN", "").strip()):
            self._key = _key(token)
        elif not (path := path_variable("TENSORFERRY_TOKEN_FILE")):
            self._key = _read(_default_file())
        elif path in _followed:
            self.path = path
            _followed[path].reread()
        else:
            self.path, _followed[path] = path, _Files(path)
        self.tls = Tls.from_environment()

    def reveal(self) -> bytes | None:
        """For a child process of ours, over a private socket. None if it is to follow `path`."""
        return None if self.path else self._key

    def sign(self, purpose: bytes, data: bytes) -> bytes:
        message = purpose + b"\0" + data
        return b"".join(hmac.digest(key, message, "sha256") for key in self._current())

    def verify(self, purpose: bytes, data: bytes, signature: bytes) -> bool:
        if len(signature) % _DIGEST_BYTES or len(signature) > MAX_TOKENS * _DIGEST_BYTES:
            return False
        ours, theirs = _digests(self.sign(purpose, data)), _digests(signature)
        return any(hmac.compare_digest(one, other) for one in ours for other in theirs)

    def _current(self) -> list[bytes]:
        return _followed[self.path].current() if self.path else [self._key]


class _Files:
    """The tokens at a path. One that cannot be read may be half written, so the last stay."""

    def __init__(self, path: str) -> None:
        self._path, self._problem = Path(path), ""
        self._keys, self._read_at = _read_all(self._path), time.monotonic()

    def current(self) -> list[bytes]:
        if time.monotonic() - self._read_at >= REREAD_SECONDS:
            self.reread()
        return self._keys

    def reread(self) -> None:
        try:
            self._keys, self._problem = _read_all(self._path), ""
        except (Unauthorized, ValueError) as error:
            if str(error) != self._problem:
                log.warning("Keeping the tokens that were read before. %s", error)
            self._problem = str(error)
        self._read_at = time.monotonic()


_followed: dict[str, _Files] = {}  # Shared, since `make_ticket` makes a Token for each call.


def _digests(signature: bytes) -> list[bytes]:
    return [signature[at : at + _DIGEST_BYTES] for at in range(0, len(signature), _DIGEST_BYTES)]


def _key(token: object) -> bytes:
    if not isinstance(token, str | bytes):
        raise TypeError(f"token must be str or bytes, not {type(token).__name__}.")
    if not (key := os.fsencode(token.strip()) if isinstance(token, str) else token):
        raise ValueError("token is empty. Pass None to use TENSORFERRY_TOKEN or the file.")
    return key


def _read_all(path: Path) -> list[bytes]:
    """A folder's other files are left out: one may be a certificate, which is no secret."""
    if not os.path.isdir(path):
        return [_read(path)]
    try:
        files = sorted(each for each in path.iterdir() if each.name.startswith("token"))
        files = list(filter(Path.exists, files))  # Kubernetes removes a link after its file.
    except OSError as error:
        raise Unauthorized(f"Cannot read the tokens in {path}: {error}.") from error
    if not 0 < len(files) <= MAX_TOKENS:
        raise Unauthorized(
            f"The folder {path} must have 1 to {MAX_TOKENS} files whose names start with 'token', "
            f"and has {len(files)}."
        )
    if not (keys := [_key(text) for text in map(_text, files) if text]):
        raise ValueError(f"The tokens in {path} are all empty.")
    return keys


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise Unauthorized(f"Cannot read the token in {path}: {error}.") from error


def _read(path: Path) -> bytes:
    if not (text := _text(path)):
        raise ValueError(f"The token in {path} is empty.")
    return _key(text)


def _default_file() -> Path:
    config = path_variable("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(config, "tensorferry", "token")
    try:
        if not path.exists():
            _create(path)
    except OSError as error:
        raise Unauthorized(
            f"Cannot create a token in {path}: {error.strerror}. Set TENSORFERRY_TOKEN instead."
        ) from error
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise Unauthorized(f"Other users can use the token in {path}. Delete it to get a new one.")
    return path


def _create(path: Path) -> None:
    """The file appears whole, and the first of several racing processes wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
