"""`sglang_on_cpu`, with faults in its hand-off that files in the folder $FAULTS ask for."""

import contextlib
import os
import time
from pathlib import Path

from tensorferry import _native
from tensorferry.integrations import hooks
from tensorferry.transfer.ends import Reader
from tensorferry.transfer.tables.endpoint import TableEndpoint
from tests.engines import sglang_on_cpu

FOLDER = Path(os.environ["FAULTS"])
_METADATA_BYTES = 64 << 10  # A transfer of more is one of KV.


def pause_once(point):
    """Renames `pause-POINT` to `paused`, and waits until that is gone."""
    with contextlib.suppress(FileNotFoundError):
        paused, deadline = (FOLDER / f"pause-{point}").rename(FOLDER / "paused"), time.time() + 120
        while paused.exists() and time.time() < deadline:
            time.sleep(0.02)


def read(reader, plan, into, gate, holds, *, read=Reader.read):
    pause_once("read")
    is_whole = read(reader, plan, into, gate, holds)
    if (FOLDER / "corrupt").exists() and plan.nbytes > _METADATA_BYTES:
        zeros = bytearray(plan.nbytes // 8)
        spoiled = into.resolve(plan.destination).walk.part(plan.nbytes // 2, len(zeros))
        _native.copy(_native.Walk.over([zeros]), spoiled, gate)
    return is_whole


Reader.read = read
hooks.before(TableEndpoint, "send", lambda *_: pause_once("send"))
if __name__ == "__main__":
    sglang_on_cpu.main()
