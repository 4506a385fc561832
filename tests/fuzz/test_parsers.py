"""The parsers that are in C++, under sanitizers."""

import numpy as np
import pytest

from tensorferry.handoff.messages import Abort, Announce
from tensorferry.net.wire import frame
from tensorferry.transfer.plan import Pieces, runs
from tensorferry.transfer.transports.tcp import Read
from tests.fuzz.endpoint import selection
from tests.native import HANDOFF_SOURCES, needs_compiler, run_sanitized


@needs_compiler
@pytest.mark.slow
def test_mutated_messages_are_refused_or_stay_within_their_regions(tmp_path):
    zero = np.zeros(1, np.int64)
    seeds = [
        Announce(1, selection("r"), None),
        Announce(1 << 50, selection("r"), 1, 3),
        Abort("r"),
        Read([Pieces(zero, zero, zero, ((2, 8), (3, 100)), 4)], (runs(8, [0, 8]),), 4, 12),
        Read([runs(16, [0, 64])]),
    ]
    sources, frames = ["tests/fuzz/parsers.cpp", *HANDOFF_SOURCES], b"".join(map(frame, seeds))
    accepted = run_sanitized(tmp_path, "address,undefined", sources, "300000", stdin=frames)
    assert min(accepted) > 100
