"""The hand-off's two environment variables."""

import os
from typing import NamedTuple

from tensorferry.arguments import integer_variable

VARIABLE = "TENSORFERRY_SGLANG_HANDOFF"
_TIMEOUT = "TENSORFERRY_SGLANG_TIMEOUT"


class HandoffOptions(NamedTuple):
    transport: str | None
    timeout: float


def handoff_options() -> HandoffOptions | None:
    """None if the hand-off is not asked for."""
    value = os.environ.get(VARIABLE, "").strip().lower()
    if value in ("", "0", "false", "off"):
        return None
    from tensorferry.transfer.transports import TRANSPORTS

    if value not in ("1", "true", "on", *TRANSPORTS):
        raise ValueError(
            f"{VARIABLE} must be 1, 0 or a transport ({', '.join(TRANSPORTS)}), not {value!r}."
        )
    transport = value if value in TRANSPORTS else None
    return HandoffOptions(transport, integer_variable(_TIMEOUT, 10, 2, 3600))
