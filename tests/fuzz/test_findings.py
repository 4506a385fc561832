"""What `make fuzz` has found, each with others of its kind."""

import dataclasses

import numpy as np
import pytest

from tensorferry import Corrupt, KVEndpoint, PagedCache, make_ticket
from tensorferry.store.values import unpack
from tensorferry.tensors.format import BIG_INT, BYTES, COMPLEX, LIST, SCALAR, TENSOR, TEXT
from tensorferry.transfer.ends import Exposed
from tensorferry.transfer.transports.base import PeerRegion
from tests.fuzz import endpoint
from tests.fuzz.codec import value_with
from tests.fuzz.conversation import Conversation, script
from tests.fuzz.tickets import signed

_NODES = {
    "a size that overflows numpy's check": [TENSOR, 0, "bfloat16", [2**62 - 1], "numpy"],
    "an offset that overflows it": [TENSOR, 2**63 - 128, "uint8", [128], "numpy"],
    "a negative length": [TENSOR, 0, "bfloat16", [-1], "numpy"],
    "a number for a shape": [TENSOR, 0, "uint8", 3, "numpy"],
    "a record dtype": [TENSOR, 0, "i4,i4", [2], "numpy"],
    "a dtype of pointers": [TENSOR, 0, "object", [2], "numpy"],
    "a number for a dtype": [TENSOR, 0, 0.5, [], "numpy"],
    "an unknown framework": [TENSOR, 0, "uint8", [2], "nfmpy"],
    "a scalar of an unknown dtype": [SCALAR, "int4", b"\1"],
    "a scalar with bytes to spare": [SCALAR, "int8", b"\1\2"],
    "a field to spare": [BIG_INT, b"\1", 7],
    "text for a number": [COMPLEX, "1+2j"],
    "a tensor for text": [TEXT, [TENSOR, 0, "uint8", [2], "numpy"]],
    "the same bytes many times": [LIST, *[[BYTES, 0, 4096]] * 100],
}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("node", _NODES.values(), ids=_NODES)
def test_a_value_that_the_encoder_cannot_have_made_is_corrupt(node, nested):
    stored = value_with([LIST, node] if nested else node)
    with pytest.raises(Corrupt, match="stored value is malformed"):
        unpack(np.frombuffer(stored, np.uint8), None, None)


@pytest.fixture
def kv(closing):
    return closing(KVEndpoint(PagedCache.allocate(endpoint.LAYOUT, 8)))


@pytest.mark.parametrize(
    "content",
    [b"", b"\x01", *(["a:1", b"i", *ranks, "r", b"o"] for ranks in [(1, 7), (0, 0), (2**62, 0)])],
)
def test_a_signed_ticket_that_is_malformed_is_corrupt(kv, content):
    with pytest.raises(Corrupt, match="signed, but malformed"):
        kv.fetch([signed(content)], [0], 4)
    with pytest.raises(Corrupt, match="signed, but malformed"):
        make_ticket(signed(content), "r")


_HELLO = endpoint.hello(sends=True)
_KEYS = endpoint.GEOMETRY.parts["keys"]


def _hello(**changes):
    return endpoint.hello(True, dataclasses.replace(endpoint.GEOMETRY, **changes))


def _keys(**changes):
    return _hello(parts=endpoint.GEOMETRY.parts | {"keys": _KEYS._replace(**changes)})


_OPENINGS = {
    "no keys": [_hello(parts={"values": _KEYS})],
    "an unknown tensor": [_hello(parts=endpoint.GEOMETRY.parts | {"other": _KEYS})],
    "too few layers": [_keys(layers=_KEYS.layers[:1])],
    "other axes": [_keys(layers=[_KEYS.layers[0]._replace(strides=(1, 1))] * 2)],
    "another dtype": [_keys(dtype="bfloat16")],
    "a huge stride": [_keys(layers=[_KEYS.layers[0]._replace(strides=(2**63, 1, 1, 1))] * 2)],
    "huge blocks": [_hello(layout=dataclasses.replace(endpoint.LAYOUT, block_size=2**63))],
    "no regions": [_HELLO, Exposed([], None)],
    "a huge region": [_HELLO, Exposed([PeerRegion(2**63, 1, False)], None)],
}


@pytest.mark.parametrize("opening", _OPENINGS.values(), ids=_OPENINGS)
def test_a_peer_that_describes_an_impossible_cache_is_corrupt(kv, opening):
    with (
        Conversation(script([*opening, endpoint.EXPOSED])) as conversation,
        pytest.raises(Corrupt, match=r"described its cache wrongly|malformed message"),
    ):
        kv._endpoint._connections._answer(conversation.wire)
