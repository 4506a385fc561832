"""Instances within values: of the classes that RL frameworks hold, and of registered ones."""

import collections
import dataclasses
import enum
import io
import pathlib
import sys
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import LazyStackedTensorDict, NonTensorData, NonTensorStack, TensorDict

from tensorferry import Corrupt, Queue, Store, Unavailable, register
from tensorferry.queue.repacking import repack
from tensorferry.store.values import unpack
from tests.support import facts, run_python
from tests.tensors.test_codec import packed

FIXTURE = pathlib.Path(__file__).parent / "fixtures/instances.value"


@dataclasses.dataclass(frozen=True)
class Turn:
    role: str
    tokens: object
    notes: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        vars(self).update(role=f"<{self.role}>", length=len(self.tokens))


@register
@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@register
class Point(NamedTuple):
    x: int
    y: object


@register
class Stop(enum.IntEnum):
    LENGTH = 1


class Total:
    def __init__(self, tensor):
        self.tensor, self.total = tensor, int(tensor.sum())


register(Turn, "turn")
register(Total, pack=lambda total: total.tensor, unpack=Total)


def image(mode, form=None):
    made = Image.fromarray(np.arange(105, dtype="u1").reshape(5, 7, 3)).convert(mode)
    if form:
        made.save(file := io.BytesIO(), form, transparency=3)
    return Image.open(file) if form else made


def jagged(*shapes):
    rows = [torch.arange(np.prod(shape)).reshape(shape) for shape in shapes]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def rollouts():
    positions = torch.arange(15).reshape(3, 5), torch.tensor([0, 2, 5])
    entries = {
        "tokens": jagged((3,), (1,)),
        "positions": torch.nested.nested_tensor_from_jagged(*positions, jagged_dim=2),
        "score": torch.tensor([0.5, 1.5], dtype=torch.bfloat16),
        "uid": NonTensorStack("a", {"turns": [np.str_("b")]}),
        "source": NonTensorData("gsm8k", batch_size=[2]),
        "inner": TensorDict({"mask": torch.eye(2, dtype=torch.bool)}, batch_size=[2]),
    }
    return TensorDict(entries, batch_size=[2])


def described(value):
    """All that must come back, by each library's own means."""
    kind = Image.Image if isinstance(value, Image.Image) else type(value)
    if kind is Image.Image:
        return value.mode, value.size, value.convert("RGBA").tobytes(), value.info
    if kind is TensorDict:
        entries = {key: described(each) for key, each in value.items()}
        return kind, value.batch_size, value.names, value.device, entries
    if kind in (NonTensorStack, NonTensorData):
        return kind, value.batch_size, described(value.tolist())
    if kind is LazyStackedTensorDict:
        return kind, value.stack_dim, described(value.tensordicts)
    if isinstance(value, torch.Tensor):
        return (value.layout, described(value.unbind())) if value.is_nested else facts(value)
    if kind is np.ndarray:
        return value.dtype, value.shape, described(value.tolist())
    if isinstance(value, list | tuple):
        return kind, list(map(described, value))
    if hasattr(value, "items"):
        return kind, described(list(value.items()))
    if kind in (Turn, Total):
        return kind, described(vars(value))
    return kind, bytes(value) if isinstance(value, bytes) else repr(value)


def objects(*items):
    return np.fromiter(items, object)


def processed():
    from transformers import BatchEncoding, BatchFeature

    return [BatchFeature({"pixel_values": torch.ones(2, 3)}), BatchEncoding({"ids": [[1], [2, 3]]})]


VALUES = {
    "text": lambda: [np.array([["é", ""], ["\0x", "long" * 2000]]).T, np.array("a", ">U3")],
    "no text": lambda: [np.array([], "U2"), np.empty((2, 0), object), np.array([""])],
    "bytes": lambda: np.array([b"\xff", b"ab"]),
    "scalars": lambda: {np.str_("k\0"): np.bytes_(b"v\0"), (np.str_(""), 1): np.bytes_(b"")},
    "times": lambda: [np.array(["2024-02-29"], "M8[D]"), np.timedelta64(3, "ms")],
    "objects": lambda: objects([1, 2], [3, 4], {"a": torch.ones(2)}, None).reshape(2, 2),
    "arrays in objects": lambda: objects(np.ones(2), np.ones(2)),
    "tensordict": rollouts,
    "named": lambda: TensorDict({"x": torch.ones(2, 1)}, [2, 1], device="cpu", names=["row", None]),
    "ragged": lambda: TensorDict(
        {"x": torch.nested.as_nested_tensor([torch.ones(1, 2), torch.ones(3, 4)])}, [2]
    ),
    "stacked": lambda: LazyStackedTensorDict(*(TensorDict(x=torch.ones(n)) for n in (1, 2))),
    "images": lambda: [*map(image, ["RGB", "RGBA", "L", "1", "P", "F"]), image("P", "PNG")],
    "processed": processed,
    "size": lambda: torch.Size([2, 3]),
    "registered": lambda: {
        Stop.LENGTH: Point(1, Slotted(Turn("user", "hi"))),
        0: Total(np.ones(3)),
    },
}
if hasattr(np.dtypes, "StringDType"):
    VALUES["strings"] = lambda: np.array([["a"], [None]], np.dtypes.StringDType(na_object=None))


@pytest.fixture(scope="module")
def store():
    with Store(capacity="64MiB") as store:
        yield store


@pytest.fixture
def queue(store):
    yield (queue := Queue(store, "q", tasks=["t"]))
    queue.delete()


@pytest.mark.parametrize("name", VALUES)
def test_it_comes_back_as_a_value_and_as_a_row(store, queue, name):
    store["k"], expected = VALUES[name](), described(VALUES[name]())
    assert described(store["k"]) == expected
    rows = queue.put({"x": [VALUES[name](), VALUES[name]()]})
    assert list(map(described, queue.get(rows, ["x"])["x"])) == [expected] * 2


def test_format_2_still_opens():
    stored = unpack(np.fromfile(FIXTURE, np.uint8), None, None)
    assert stored.keys() >= {"text", "objects", "tensordict", "images", "turn"}
    assert described(stored.pop("turn")) == described(Turn("user", [1, 2]))
    for name in stored.keys() & VALUES.keys():
        assert described(stored[name]) == described(VALUES[name]())


def test_only_a_value_with_instances_has_the_new_version():
    pack = packed([1, np.str_("a"), np.ones(2)])
    assert [each[7] for each in (pack, repack(pack, [1]), repack(pack, [2, 0]))] == [2, 2, 1]
    assert repr(unpack(np.frombuffer(repack(pack, [1]), "u1"), None, None)) == repr([np.str_("a")])
    with pytest.raises(Corrupt, match=r"in format 3\. Upgrade"):
        unpack(np.frombuffer(b"TFVALUE\3" + pack[8:], "u1"), None, None)


@pytest.mark.parametrize(
    ("name", "state"),
    [
        (".ndarray", [1, b"\0" * 8, "|O", [1, 1]]),
        (".ndarray", [1, b"\0" * 8, "<U1,O", [1, 1]]),
        (".ndarray", [1, b"\xff" * 4, "<U1", [1, 1]]),
        (".ndarray", [1, b"", "<U1", [1, 1 << 40]]),
        (".bytes_", [1, 1 << 40]),
        (".Image", [1, b"\0", "RGB", [1, 1 << 20, 1 << 20], None, [2]]),
        (".TensorDict", None),
    ],
)
def test_a_state_that_no_writer_gives_is_corrupt(name, state):
    header = msgspec.msgpack.encode([10, name, state])
    data = b"TFVALUE\2" + len(header).to_bytes(8, "little") + header + bytes(64)
    with pytest.raises(Corrupt, match=f"stored {name[1:]} is malformed"):
        unpack(np.frombuffer(data, "u1"), None, None)


def test_a_tensordict_is_columns_and_so_are_arrays_of_text_and_objects(queue):
    given = rollouts()
    rows = queue.put(given)
    queue.put({"name": np.array(["ab", "c"]), "extra": objects({"k": 1}, [2])}, rows=rows)
    got = queue.get(rows, [*given.keys(), "name", "extra"])
    for field in ("tokens", "positions", "score", "inner"):
        assert described(got[field]) == described(list(given[field].unbind(0)))
    assert (got["uid"], got["source"]) == (["a", {"turns": ["b"]}], ["gsm8k"] * 2)
    assert described(got["name"]) == described([np.str_("ab"), np.str_("c")])
    assert got["extra"] == [{"k": 1}, [2]]
    with pytest.raises(TypeError, match=r"Column 'x' must be a list.*NonTensorData"):
        queue.put(TensorDict({"x": NonTensorData("one")}))


def test_a_tensordict_holds_torch_tensors_whatever_the_framework(store):
    store["k"] = [rollouts(), Slotted(torch.ones(2))]
    got, slotted = store.get("k", framework="numpy")
    assert (described(got), type(slotted.value)) == (described(rollouts()), np.ndarray)
    got["score"].zero_()
    assert described(store["k"][0]) == described(rollouts())


def test_out_fills_the_tensors_of_instances_before_they_are_built(store):
    store["k"] = {np.str_("a"): Total(np.arange(4)), "b": rollouts(), "c": np.array(["text"])}
    out = {"a": Total(np.zeros(4, int)), "b": rollouts(), "c": np.array([""])}
    out["b"]["score"].zero_()
    out["b"]["tokens"].values().zero_()
    got = store.get("k", out=out)
    assert (got["a"].total, got["a"].tensor is out["a"].tensor, got["c"]) == (6, True, ["text"])
    assert described(out["b"]) == described(rollouts())
    out["a"].tensor[:] = 0
    with pytest.raises(ValueError, match=r"\['b'\] is a dict, which does not match.*TensorDict"):
        store.get("k", out=out | {"b": {}})
    assert not out["a"].tensor.any()


def test_a_refusal_has_its_path_and_the_remedy(store, queue):
    unknown = dataclasses.make_dataclass("Unknown", ["x"])(1)
    value = {"batch": TensorDict({"extra": NonTensorStack(1, Slotted(unknown))}, [2])}
    path = r"value\['batch'\]\['extra'\]\[1\]\['value'\]: it is a Unknown.*register\(Unknown\)"
    with pytest.raises(TypeError, match=path):
        store["k"] = value
    with pytest.raises(TypeError, match=r"Column 'x', entry 1.*register\(deque, pack="):
        queue.put({"x": objects(1, collections.deque())})
    cycle = Slotted(None)
    cycle.value = cycle
    with pytest.raises(ValueError, match="contains itself"):
        store["k"] = cycle


def test_a_reader_without_the_name_is_told_it_and_loses_nothing(store, queue):
    store["k"] = Turn("user", [1])
    queue.put({"x": [Turn("user", [1])]})
    code = """
import dataclasses, sys
import tensorferry
from tensorferry import register
store = tensorferry.Store(sys.argv[1])
queue = tensorferry.Queue(store, "q")
for read in [lambda: store.pop("k")] + [lambda: queue.take("t", ["x"], size=1, timeout=5)] * 6:
    try:
        read()
    except tensorferry.Unavailable as error:
        assert "name='turn'" in str(error)
    else:
        sys.exit("It was read.")
fields = ["role", ("added", int, 7)]
register(dataclasses.make_dataclass("Later", fields), "turn")
print(store.pop("k"), queue.take("t", ["x"], size=1, timeout=5)["x"][0].tokens)
"""
    assert run_python(code, store.address) == "Later(role='<user>', added=7) [1]\n"


def test_a_class_that_has_changed_too_much_says_how(store):
    register(dataclasses.make_dataclass("Changing", ["old"]))
    store["k"] = register(dataclasses.make_dataclass("Changing", ["old"]))(1)
    register(dataclasses.make_dataclass("Changing", ["old", "new"]))
    with pytest.raises(TypeError, match="lacks 'new'"):
        store["k"]
    register(dataclasses.make_dataclass("Changing", [], slots=True))
    with pytest.raises(TypeError, match=r"has \['old'\]"):
        store["k"]


def test_a_class_of_a_package_that_is_absent_says_so(store, monkeypatch):
    store["k"] = image("L")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(Unavailable, match=r"image needs that package.*PIL"):
        store["k"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([Turn("a", "")], "Expected a class"),
        ([dict, "d", dict, dict], "stored as it is"),
        ([torch.Tensor, "t", list, list], "stored as it is"),
        ([collections.deque], "needs pack and unpack"),
        ([dataclasses.make_dataclass("Output", ["x"], bases=(dict,))], "needs pack and unpack"),
        ([collections.deque, "d", list], "both"),
        ([Slotted, "turn"], "'turn' is registered for .*Turn"),
        ([Slotted, ".TensorDict"], "dot"),
        ([Slotted, 3], "must be a str"),
    ],
)
def test_a_wrong_registration_names_its_cause(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        register(*arguments)
