"""Parses and checks the settings of the connector, the model loader and weight updates."""

from typing import Annotated, Any, TypeVar

import msgspec

from tensorferry.arguments import is_blank
from tensorferry.net import address
from tensorferry.store.client import Store

_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_S = TypeVar("_S", bound=msgspec.Struct)


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str | None = None
    model: str | None = None
    version: str | None = None
    version_key: str | None = None
    listen: str = "127.0.0.1:0"
    advertise: str | None = None
    transport: str | None = None
    ttl: _Seconds = 60
    timeout: _Seconds = 60
    store_timeout: _Seconds = 5


class WeightSource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str
    name: str
    version: int | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0)] = 600


class InitInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    store: str
    name: str
    prefetch: bool = True


class UpdateInfo(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    version: int | None = None
    timeout: Annotated[float, msgspec.Meta(ge=0)] = 0


def convert(what: str, given: dict[str, Any], kind: type[_S]) -> _S:
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(
            f"{what}: {error}. It takes: {', '.join(kind.__struct_fields__)}."
        ) from None


def parse(extra_config: dict[str, Any]) -> Settings:
    """Numbers may be text and an optional setting blank, as templates write them."""
    given = {name: value for name, value in extra_config.items() if not _is_left_out(name, value)}
    settings = convert("kv_connector_extra_config", given, Settings)
    if settings.version_key is not None and (settings.store is None or settings.version):
        raise ValueError(
            "kv_connector_extra_config: version_key needs store, and replaces version."
        )
    return settings


def open_store(settings: Settings) -> Store | None:
    return Store(settings.store, io_timeout=settings.store_timeout) if settings.store else None


def for_rank(settings: Settings, number: int) -> Settings:
    """With addresses of its own for the worker that has this number on its host."""
    listen = address.check(settings.listen, "listen", any_port=True)
    advertise = address.check_advertise(settings.advertise)
    return msgspec.structs.replace(
        settings, listen=_offset(listen, number), advertise=advertise and _offset(advertise, number)
    )


def _offset(where: str, number: int) -> str:
    if address.is_path(where):
        return f"{where}.{number}" if number else where
    host, port = address.split(where)
    return address.join(host, port and port + number)


def _is_left_out(name: str, value: Any) -> bool:
    # A blank `model` or `version` stays as it is, since stored blocks are keyed by it.
    return name in ("store", "version_key", "advertise", "transport") and is_blank(value)
