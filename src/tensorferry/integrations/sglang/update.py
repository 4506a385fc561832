"""Has a server load a published version. This runs in the trainer, and needs no SGLang."""

import base64
import contextlib
import json
import pickle
import time
import urllib.error
import urllib.request

import msgspec
import torch

from tensorferry.arguments import integer, seconds
from tensorferry.errors import PeerLost, Timeout, Unavailable
from tensorferry.net.address import check as check_address

LOADER = "tensorferry.integrations.sglang.load_weights"
UNCHANGED = "The server keeps the weights that it had."
_PAUSES = "retract", "abort", None
_RETRY_SECONDS = 0, 0.1, 0.2, 0.5, 1, 2, 4, 8
_DRAIN_SECONDS = 60


class Order(msgspec.Struct, frozen=True):
    """SGLang passes a loader only named tensors, so this goes as the name of an empty one."""

    store: str
    name: str
    version: int


def update_weights(
    url: str,
    store: str,
    name: str,
    version: int,
    *,
    pause: str | None = "retract",
    api_key: str | None = None,
    timeout: float | None = 600,
) -> None:
    """Make the server at `url` load that version of the WeightSync `name`, and flush its cache.

    `store` is the node's address as the server reaches it. Running requests go on afterwards with
    "retract", and end with "abort". With None the caller pauses the server, and lets it continue.
    """
    if pause not in _PAUSES:
        raise ValueError(f"pause must be one of {_PAUSES}, not {pause!r}.")
    if not isinstance(name, str):
        raise TypeError(f"name must be a str, not a {type(name).__name__}.")
    order = Order(check_address(store, "store"), name, integer("version", version, 0))
    server = _Server(url, api_key, seconds("timeout", timeout))
    settings = json.loads(server.call("/server_info"))
    if LOADER not in (settings.get("custom_weight_loader") or ()):
        raise Unavailable(f"Start the server at {url} with --custom-weight-loader {LOADER}.")
    if settings["dp_size"] > 1:
        raise Unavailable("SGLang does not run a custom weight loader with --dp-size above 1.")
    payload = pickle.dumps([(msgspec.json.encode(order).decode(), torch.empty(0))])
    request = {
        "serialized_named_tensors": [base64.b64encode(payload).decode()]
        * (settings["tp_size"] * settings["pp_size"]),
        "load_format": LOADER,
        "weight_version": str(order.version),
        "selector": "target",
    }
    _pause_and_flush(server, pause)
    may_continue = True
    try:
        server.call("/begin_weight_update", {"selector": "target"})
        may_continue = False
        try:
            server.call("/update_weights_from_tensor", request)
        except Unavailable as error:
            server.call("/end_weight_update", {})
            may_continue = UNCHANGED in str(error)
            raise
        server.call("/end_weight_update", {})
        may_continue = True
    finally:
        if pause and may_continue:  # Otherwise it might answer with a mix of two versions.
            server.call("/continue_generation", {})


def _pause_and_flush(server: "_Server", pause: str | None) -> None:
    """A flush that SGLang refused after the load would leave it with the old weights' KV.

    It refuses while HiCache or a hand-off is moving pages. After "retract" those stand still, so
    the server must run for a while before the next try.
    """
    for delay in _RETRY_SECONDS if pause == "retract" else (0,):
        time.sleep(delay)
        if pause:
            server.call("/pause_generation", {"mode": pause})
        with contextlib.suppress(Unavailable):
            server.call(f"/flush_cache?timeout={_DRAIN_SECONDS if pause == 'abort' else 0}", {})
            return
        if pause:
            server.call("/continue_generation", {})
    advice = "" if pause == "abort" else " Try pause='abort'."
    raise Timeout(f"SGLang is too busy to flush its cache. {UNCHANGED}{advice}")


class _Server:
    def __init__(self, url: str, api_key: str | None, timeout: float | None) -> None:
        if not (isinstance(url, str) and url.startswith(("http://", "https://"))):
            raise ValueError(f"url must be such as 'http://127.0.0.1:30000', not {url!r}.")
        self._url, self._timeout = url.rstrip("/"), timeout
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def call(self, path: str, body: object = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self._url + path, data, self._headers)
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                reason = error.read().decode(errors="replace")
            raise Unavailable(f"SGLang refused {path}: {reason}") from None
        except OSError as error:
            raise PeerLost(f"Lost the server at {self._url} in {path}: {error}.") from error
