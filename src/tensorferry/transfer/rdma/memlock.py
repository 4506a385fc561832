"""Locked memory. The kernel counts each registration in full, even of pages that others cover."""

import errno
import resource
from pathlib import Path

from tensorferry.cuda.lanes import SLOT_BYTES, SLOTS
from tensorferry.transfer.rdma.landing import BUFFER_BYTES

CONNECTION_BYTES = BUFFER_BYTES + (1 << 20)  # On one NIC: a buffer or the holds, and the queues.
RAISE_LIMIT = (
    "raise it with ulimit -l unlimited, LimitMEMLOCK=infinity for a service or for Kubernetes' "
    "container runtime, or --ulimit memlock=-1 for Docker"
)
_CAP_IPC_LOCK = 14


def limit() -> int | None:
    """How many bytes this process may register, or None for any number."""
    allowed, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if allowed < 0 or _may_exceed_limit() else allowed


def needed(nbytes: int, nics: int, *, connections: int = 1, stages: bool = False) -> int:
    """To send or to receive `nbytes` of host memory, and if it `stages`, a GPU's memory too."""
    return nics * (nbytes + connections * CONNECTION_BYTES + stages * SLOTS * SLOT_BYTES)


def explain(error: OSError, nbytes: int, nics: int, *, stages: bool) -> str:
    """Why a rail could not be made. If the limit was the cause, how high it must be."""
    if error.errno not in (errno.ENOMEM, errno.EPERM) or (allowed := limit()) is None:
        return str(error.strerror)
    return (
        f"the locked-memory limit is {allowed:,} bytes, and {nbytes:,} bytes on {nics} "
        f"{'NIC' if nics == 1 else 'NICs'} need {needed(nbytes, nics, stages=stages):,}, twice "
        f"that to both send and receive, and {needed(0, nics):,} for each further "
        f"connection; {RAISE_LIMIT}"
    )


def _may_exceed_limit() -> bool:
    """The capability counts only in the host's own user namespace."""
    rights = Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0]
    users = Path("/proc/self/uid_map")
    is_hosts = not users.exists() or users.read_text().split() == ["0", "0", str(2**32 - 1)]
    return is_hosts and bool(int(rights, 16) >> _CAP_IPC_LOCK & 1)
