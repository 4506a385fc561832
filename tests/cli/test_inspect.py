import json
import os

import numpy as np

from tensorferry import save
from tests.support import run_cli


def test_the_real_checkpoint_is_listed_a_tensor_to_a_line(smollm):
    lines = run_cli("inspect", smollm).stdout.splitlines()
    [line] = [line for line in lines if "model.embed_tokens.weight" in line]
    assert line.split()[1:] == ["[49152,", "576]", "bfloat16", "56,623,104"]
    assert "272 tensors, 269,030,016 bytes" in lines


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
