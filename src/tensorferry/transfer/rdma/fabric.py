"""The settings of an RDMA fabric, and the headers that they give a rail's packets. No I/O."""

import os
from typing import Annotated, NamedTuple

import msgspec

from tensorferry.errors import Unavailable

TRAFFIC_CLASS = "TENSORFERRY_RDMA_TRAFFIC_CLASS"
SERVICE_LEVEL = "TENSORFERRY_RDMA_SERVICE_LEVEL"
PKEY = "TENSORFERRY_RDMA_PKEY"
RELAXED_ORDERING = "TENSORFERRY_RDMA_RELAXED_ORDERING"

PARTITION_BITS = 0x7FFF  # Of a partition key. The top bit is set for a full member.
# What NCCL, Mooncake and UCX call each. Their defaults and units differ, so they are only shown.
_OTHER_LIBRARIES = {
    TRAFFIC_CLASS: ("NCCL_IB_TC", "MC_IB_TC", "UCX_IB_TRAFFIC_CLASS"),
    SERVICE_LEVEL: ("NCCL_IB_SL", "MC_IB_SL", "UCX_IB_SL"),
    PKEY: ("NCCL_IB_PKEY", "MC_PKEY_INDEX", "UCX_IB_PKEY"),
}
_MEANINGS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}

# As in native/verbs/rail.h: the GID comes first, and whether the port needs a GRH last.
Terminal = tuple[list[int], int, int, int, int, list[int], bool]


class Priority(NamedTuple):
    """Each is None if it is not set."""

    traffic_class: Annotated[int, msgspec.Meta(ge=0, le=255)] | None = None
    service_level: Annotated[int, msgspec.Meta(ge=0, le=15)] | None = None


class Fabric(NamedTuple):
    priority: Priority = Priority()
    pkey: int | None = None
    relaxed_ordering: bool = True

    @classmethod
    def from_environment(cls) -> "Fabric":
        priority = Priority(_number(TRAFFIC_CLASS, 255), _number(SERVICE_LEVEL, 15))
        if (pkey := _number(PKEY, 0xFFFF)) is not None and not pkey & PARTITION_BITS:
            raise Unavailable(f"{PKEY} must be a key such as 0x8001, not its index in a table")
        return cls(priority, pkey, switch(RELAXED_ORDERING) is not False)


class Path(NamedTuple):
    has_grh: bool
    traffic_class: int
    service_level: int


def path(ours: Terminal, theirs: Terminal, priority: Priority, peers_priority: Priority) -> Path:
    """An end that has no setting takes its peer's, since requests and data need the same class.

    The traffic class travels in the global route header, so on InfiniBand it needs one too.
    """
    traffic_class, service_level = (
        (peers if own is None else own) or 0
        for own, peers in zip(priority, peers_priority, strict=True)
    )
    leaves_subnet = ours[0][:8] != theirs[0][:8]
    has_grh = ours[-1] or theirs[-1] or leaves_subnet or bool(traffic_class)
    return Path(has_grh, traffic_class, service_level)


def settings_of_other_libraries() -> dict[str, dict[str, str]]:
    """For each of our variables that is not set, its counterparts that are."""
    found = {
        ours: {name: _text(name) for name in theirs if _text(name)}
        for ours, theirs in _OTHER_LIBRARIES.items()
    }
    return {ours: theirs for ours, theirs in found.items() if theirs and not _text(ours)}


def switch(name: str) -> bool | None:
    if (text := _text(name)) and text.lower() not in _MEANINGS:
        raise Unavailable(f"{name} must be 1 or 0, not {text!r}")
    return _MEANINGS.get(text.lower())


def _number(name: str, most: int) -> int | None:
    if not (text := _text(name)):
        return None
    try:
        number = int(text, 16 if text.lower().startswith("0x") else 10)
    except ValueError:
        number = -1
    if not 0 <= number <= most:
        raise Unavailable(f"{name} must be a number from 0 to {most}, not {text!r}")
    return number


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()
