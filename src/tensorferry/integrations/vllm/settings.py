"""What `kv_connector_extra_config` may say."""

from typing import Annotated, Any

import msgspec

_Seconds = Annotated[float, msgspec.Meta(gt=0)]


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


def parse(extra_config: dict[str, Any]) -> Settings:
    try:
        settings = msgspec.convert(extra_config, Settings)
    except msgspec.ValidationError as error:
        known = ", ".join(Settings.__struct_fields__)
        raise ValueError(f"kv_connector_extra_config: {error}. It takes: {known}.") from None
    if settings.version_key is not None and (settings.store is None or settings.version):
        raise ValueError(
            "kv_connector_extra_config: version_key needs store, and replaces version."
        )
    return settings
