import os
import re
import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_the_rollout_samples_with_the_weights_that_the_update_made(smollm):
    command = [sys.executable, ROOT / "examples/grpo.py", "--model", smollm]
    command += ["--steps", "2", "--new-tokens", "6"]
    env = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=580, env=env)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"^step \d: .*?drift ([\d.]+), moved ([\d.]+)", done.stdout, re.MULTILINE)
    [(first_drift, moved), (second_drift, _)] = [map(float, step) for step in steps]
    assert max(first_drift, second_drift) < 0.01 < 0.1 < moved
