import json
import os
import re
import subprocess
import sys
from collections import Counter

import psutil
import pytest

from tensorferry import Queue, Store, load
from tests.support import ROOT, eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
ENV = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


def command(model, *options):
    script = [sys.executable, ROOT / "examples/grpo.py", "--model", model, "--new-tokens", 6]
    return list(map(str, [*script, *options]))


def run(*arguments):
    done = subprocess.run(command(*arguments), capture_output=True, text=True, timeout=280, env=ENV)
    assert done.returncode == 0, done.stderr
    return done.stdout


def steps_in(output):
    """Each step's prompts, and the age of its oldest answer."""
    found = re.findall(r"^step (\d+): prompts (\[.*?\]), age (\d+)", output, re.MULTILINE)
    return {int(step): (json.loads(prompts), int(age)) for step, prompts, age in found}


@pytest.fixture
def tiny_model(smollm, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    sizes = {"hidden_size": 72, "head_dim": 8, "intermediate_size": 64, "num_hidden_layers": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(smollm, **sizes))
    for each in (model, AutoTokenizer.from_pretrained(smollm)):
        each.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def test_the_rollout_samples_with_the_weights_that_the_update_made(smollm):
    output = run(smollm, "--steps", 2, "--staleness", 0)
    steps = re.findall(r"^step \d: .*?drift ([\d.]+), moved ([\d.]+)", output, re.MULTILINE)
    [(first_drift, moved), (second_drift, _)] = [map(float, step) for step in steps]
    assert max(first_drift, second_drift) < 0.01 < 0.1 < moved
    assert re.search(r"^[1-9]\d* stale answers", output, re.MULTILINE)


def test_a_run_that_is_killed_trains_on_each_prompt_as_often_as_one_that_is_not(
    tiny_model, tmp_path
):
    options = tiny_model, "--steps", 12, "--staleness", 1, "--ahead", 4
    folder, log = tmp_path / "run", tmp_path / "log"
    saving = *options, "--checkpoint", folder, "--save-every", 3
    with (
        open(log, "w") as output,
        subprocess.Popen(command(*saving), stdout=output, env=ENV) as first,
    ):
        try:
            eventually(lambda: 5 in steps_in(log.read_text()) or first.poll() is not None, 200)
        finally:
            for process in [main := psutil.Process(first.pid), *main.children(recursive=True)]:
                process.kill()
    with load(folder / "trainer.safetensors") as saved, Store() as store:
        assert Queue.restore(store, "q", folder / saved.metadata["queue"]).stats()["rows"] > 0
    before, after = steps_in(log.read_text()), steps_in(run(*saving))
    assert 1 < min(after) <= max(before) + 1 < 12

    counts = []
    for steps in (before | after, steps_in(run(*options))):
        assert list(steps) == list(range(1, 13))
        assert max(age for _, age in steps.values()) <= 1
        counts.append(Counter(prompt for prompts, _ in steps.values() for prompt in prompts))
    assert counts[0] == counts[1] == dict.fromkeys(range(24), 1)
