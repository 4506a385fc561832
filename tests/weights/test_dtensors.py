import subprocess
import sys

from tensorferry import WeightSync
from tests.support import ROOT


def test_dtensors_of_3_and_4_ranks_load_into_tp_1_and_2(embedded):
    """FSDP2, TP, both together, hybrid sharding and a lone strided shard."""
    store = embedded(capacity="16MiB")
    command = [sys.executable, "-m", "tests.weights.gloo_ranks", store.address]
    subprocess.run(command, cwd=ROOT, check=True, timeout=110)
    assert WeightSync(store, "policy").versions() == [30, 39, 40, 41, 42, 43, 49]
