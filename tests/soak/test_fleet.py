"""SOAK_FAULTS and SOAK_SEED change a run."""

import contextlib
import os
import random

import pytest

from tests.cluster.conftest import require_hosts
from tests.cluster.rig import Cluster
from tests.cluster.sentinel import Sentinels
from tests.soak.fleet import WEIGHTS, Fleet, Wrong

FAULTS = int(os.environ.get("SOAK_FAULTS", "100"))
SEED = int(os.environ.get("SOAK_SEED", "0"))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600 + 3 * FAULTS)]


@pytest.fixture
def cluster(closing):
    require_hosts()
    return closing(contextlib.closing(Cluster(5, disks=3, directory=Sentinels)))


def test_with_two_copies_no_failure_loses_a_value_or_serves_an_old_one(cluster):
    draw = random.Random(SEED)
    faults = [*WEIGHTS, *draw.choices(list(WEIGHTS), WEIGHTS.values(), k=FAULTS - len(WEIGHTS))]
    fleet = Fleet(cluster, SEED)
    fleet.run(draw.sample(faults, len(faults)))
    print(f"\n{dict(fleet.faults)}\n{dict(fleet.calls)}")
    assert all(fleet.calls[call, "done"] for call in ("set", "get", "delete"))


def test_the_checker_catches_a_cluster_that_keeps_only_one_copy(cluster):
    with pytest.raises(Wrong, match="is lost or stale"):
        Fleet(cluster, SEED, copies=1).run(["kill a node"] * 60)
