"""`get`, `rm` and `clear`."""

import dataclasses
import json
import os
import pty
import subprocess

import ml_dtypes
import numpy as np
import pytest

from tensorferry import Queue, Store, register
from tests.support import run_cli


@dataclasses.dataclass
class Note:
    text: str


register(Note, "note")


@pytest.fixture
def store(closing):
    return closing(Store(capacity="16MiB"))


def test_get_shows_any_value_and_keeps_text_as_text(store):
    key = "[red]*\x1b"
    store["text"] = "two\nlines\x1b[2J"
    store[key] = {
        "long": np.arange(14).reshape(2, 7),
        "half": np.array([1.5, np.inf], ml_dtypes.bfloat16),
        "rest": (Note("\x1b"), np.array(["é"]), {1: b"\xff"}, np.float32(2), None),
    }
    assert run_cli("get", store.address, "text").stdout == "two\nlines\\x1b[2J\n"
    assert run_cli("get", store.address, key).stdout.startswith(
        "{'long': <int64 [2, 7]: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, ...>, "
        "'half': <bfloat16 [2]: 1.5, inf>, 'rest': (<note: {'text': '\\x1b'}>, array(['é']"
    )
    shown = json.loads(run_cli("get", store.address, key, "--json").stdout)
    assert shown["key"] == key
    assert shown["value"] == {
        "long": {"dtype": "int64", "shape": [2, 7], "data": [[*range(7)], [*range(7, 14)]]},
        "half": {"dtype": "bfloat16", "shape": [2], "data": [1.5, "inf"]},
        "rest": [
            {"class": "note", "state": {"text": "\x1b"}},
            {"dtype": "<U1", "shape": [1], "data": ["é"]},
            {"items": [[1, {"base64": "/w=="}]]},
            2.0,
            None,
        ],
    }
    absent = run_cli("get", store.address, "absent")
    assert (absent.returncode, absent.stderr) == (
        1,
        "tensorferry: The store has no key 'absent'.\n",
    )


def test_rm_deletes_all_of_its_keys_or_none(store):
    store.mset(["a", "a*", "ab", "-b"], range(4))
    refused = run_cli("rm", store.address, "a", "typo")
    assert (refused.returncode, "no key 'typo'" in refused.stderr, len(store)) == (1, True, 4)
    assert run_cli("rm", store.address, "--", "a*", "-b").stdout == "Deleted 2 keys.\n"
    forced = run_cli("rm", store.address, "a", "typo", "--force", "--json")
    assert (json.loads(forced.stdout), list(store)) == ({"deleted": 1}, ["ab"])


def test_clear_asks_first_and_leaves_queues_alone(store):
    rows = (queue := Queue(store, "q", tasks=["t"])).put({"x": ["kept"]})
    store.mset([f"a/{number}" for number in range(5000)] + ["b"], range(5001))
    refused = run_cli("clear", store.address, stdin=subprocess.DEVNULL)
    assert (refused.returncode, "--yes" in refused.stderr, len(store)) == (1, True, 5001)
    for answer, left in (b"n\n", 5001), (b"y\n", 1):
        ours, theirs = pty.openpty()
        os.write(ours, answer)
        asked = run_cli("clear", store.address, "--prefix", "a/", stdin=theirs)
        os.close(ours), os.close(theirs)
        assert ("Delete 5,000 keys" in asked.stderr, len(store)) == (True, left)
    assert run_cli("clear", store.address, "--yes").stdout == "Deleted 1 key.\n"
    assert (len(store), queue.get(rows, ["x"])) == (0, {"x": ["kept"]})
