import json
import os

import numpy as np
import pytest

from tensorferry import save
from tests.support import run_cli


@pytest.mark.parametrize(
    ("model", "dtype", "nbytes", "total"),
    [
        ("distilgpt2", "float32", "154,389,504", "352,816,128"),
        ("distilgpt2_bfloat16", "bfloat16", "77,194,752", "176,408,064"),
    ],
)
def test_the_real_checkpoint_is_listed_a_tensor_to_a_line(request, model, dtype, nbytes, total):
    lines = run_cli("inspect", request.getfixturevalue(model)).stdout.splitlines()
    [line] = [line for line in lines if "transformer.wte.weight" in line]
    assert line.split()[1:] == ["[50257,", "768]", dtype, nbytes]
    assert f"82 tensors, {total} bytes" in lines


def test_names_and_metadata_stay_text(tmp_path):
    name, path = "[bold red]w[/] :smile: \x1b[2J\n", tmp_path / "w"
    save({name: np.ones((2, 1), "f2")}, path, metadata={"[link=x]k": "\x1b]0;title\a\x9b"})
    shown = run_cli("inspect", path, env=os.environ | {"NO_COLOR": "1"}).stdout
    assert r"[bold red]w[/] :smile: \x1b[2J\n" in shown
    assert r"[link=x]k: \x1b]0;title\x07\x9b" in shown
    assert not set(shown) & set("\x1b\a\x9b")
    listed = json.loads(run_cli("inspect", path, "--json").stdout)["tensors"]
    assert listed == {name: {"dtype": "float16", "shape": [2, 1], "nbytes": 4}}


def test_a_bad_file_is_one_line(tmp_path):
    (tmp_path / "w\x1b").write_bytes(b"abc")
    done = run_cli("inspect", "w\x1b", cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr.startswith(r"tensorferry: Cannot open w\x1b: it is truncated")
    assert done.stderr.count("\n") == 1
