"""What `doctor` says of RDMA: the NICs, the fabric's settings, and the locked memory needed."""

from collections.abc import Iterator
from typing import Any

from tensorferry.errors import Unavailable
from tensorferry.net.streams import tcp_streams
from tensorferry.transfer.rdma import fabric, memlock, nics
from tensorferry.transfer.rdma.gpu import pci_address
from tensorferry.transfer.rdma.registry import verbs

_HOST = "host memory"


def describe_rdma(
    gpus: int, cache_bytes: int | None = None, node: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`node` has the stats of a node on this host."""
    places = {_HOST: None} | {f"GPU {n}": pci_address(n) for n in range(gpus)}
    found = {place: nics.select(nics.NicOptions(), pci) for place, pci in places.items()}
    try:
        fabric.Fabric.from_environment()
        verbs()
        problem = None
    except Unavailable as error:
        problem = str(error)
    (priority, pkey, relaxed), count = found[_HOST].fabric, len(found[_HOST].nics)
    needs = {}
    if cache_bytes is not None:
        needs["a cache that sends or receives"] = one_way = memlock.needed(cache_bytes, count)
        needs["a cache that does both"] = 2 * one_way
    if node:
        others = len(node["cluster"]["nodes"][1:]) if node.get("cluster") else 0
        streams = max(1, 2 * others * tcp_streams())  # It reads from each, and each from it.
        needs["the node"] = memlock.needed(node["capacity"], count, connections=streams)
    return {
        "problem": problem,
        "lock_limit": memlock.limit(),
        "lock_needed": needs,
        "fabric": priority._asdict() | {"pkey": pkey, "relaxed_ordering": relaxed},
        "other_libraries": fabric.settings_of_other_libraries(),
        "unusable": found[_HOST].unusable,
        "choices": {
            place: {"nics": [nic._asdict() for nic in each.nics], "reason": each.reason}
            for place, each in found.items()
        },
    }


def rdma_lines(rdma: dict[str, Any]) -> Iterator[str]:
    if rdma["problem"]:
        yield f"For RDMA, {rdma['problem']}."
    for place, choice in rdma["choices"].items():
        if chosen := [
            f"{n['name']}:{n['port']} (GID {n['gid_index']}, {n['gid']})" for n in choice["nics"]
        ]:
            yield f"RDMA for {place} uses {', '.join(chosen)}: {choice['reason']}."
    for label, why in rdma["unusable"].items():
        yield f"RDMA cannot use {label}: {why}."
    if count := len(rdma["choices"][_HOST]["nics"]):
        yield from _fabric_lines(rdma["fabric"], rdma["other_libraries"])
        yield from _memlock_lines(rdma["lock_limit"], rdma["lock_needed"], count)


def _fabric_lines(settings: dict[str, Any], others: dict[str, dict[str, str]]) -> Iterator[str]:
    phrases = {
        "traffic_class": "traffic class {}",
        "service_level": "service level {}",
        "pkey": "partition key {:#06x}",
    }
    given = [text.format(settings[n]) for n, text in phrases.items() if settings[n] is not None]
    given += [] if settings["relaxed_ordering"] else ["no relaxed ordering"]
    if given:
        yield f"RDMA has {', '.join(given)}."
    for ours, theirs in others.items():
        listed = ", ".join(f"{name}={text}" for name, text in theirs.items())
        yield f"Other libraries have {listed}, but {ours} is not set. The fabric may need it."


def _memlock_lines(limit: int | None, needs: dict[str, int], count: int) -> Iterator[str]:
    for what, nbytes in needs.items():
        yield f"RDMA locks {nbytes:,} bytes for {what}."
    if limit is not None:
        enough = bool(needs) and limit >= max(needs.values())
        yield (
            f"The locked-memory limit is {limit:,} bytes. RDMA needs {count} times the size of a "
            f"store or a cache, twice that if the cache both sends and receives, and "
            f"{memlock.needed(0, count):,} bytes for each connection"
            + ("." if enough else f": {memlock.RAISE_LIMIT}.")
        )
