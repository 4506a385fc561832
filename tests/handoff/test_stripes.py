"""Large reads over several TCP connections."""

import numpy as np
import pytest

from tensorferry import Aborted, KVEndpoint, KVLayout, PagedCache, PeerLost
from tensorferry.net.tls import CERT, KEY
from tensorferry.transfer import ends
from tensorferry.transfer.holds import HoldTable
from tests.net import certificates
from tests.support import eventually

LAYOUT = KVLayout(layers=3, kv_heads=1, head_dim=1001, block_size=16, dtype="uint16")
SOURCE, DESTINATION = np.random.default_rng(0).permuted(np.tile(np.arange(16), (2, 1)), axis=1)
TOKENS = 250  # 3 MB, in stripes that end within pieces.


class Pair:
    def __init__(self, closing):
        self.source, self.destination = (PagedCache.allocate(LAYOUT, 16) for _ in range(2))
        for tensor in (*self.source.keys, *self.source.values):
            tensor[...] = np.random.default_rng().integers(1, 1 << 16, tensor.shape)
        self.prefill = closing(KVEndpoint(self.source, transport="tcp"))
        self.decode = closing(KVEndpoint(self.destination))
        self.link = self.prefill.connect([self.decode.address])
        eventually(lambda: self.decode._endpoint._connections._peers)
        [producer] = self.decode._endpoint._connections._peers
        self.wires = producer.reader._puller._wires

    def hand_over(self):
        incoming = self.decode.expect("r", DESTINATION, TOKENS)
        self.link.write_cache("r", SOURCE, TOKENS)
        return incoming.wait(timeout=30)


@pytest.fixture(params=["clear", "TLS"])
def pair(request, closing, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORFERRY_TCP_STREAMS", " 5 ")
    monkeypatch.setattr(ends, "useful_streams", lambda _, streams: streams)  # As between hosts.
    if request.param == "TLS":
        for name, path in zip((CERT, KEY), certificates.make(tmp_path, "both"), strict=True):
            monkeypatch.setenv(name, str(path))
    return Pair(closing)


def bytes_received(wire):
    return int.from_bytes(wire.socket.getsockopt(6, 11, 136)[128:], "little")  # From TCP_INFO.


def test_each_connection_carries_its_share(pair):
    nbytes = pair.hand_over().nbytes
    assert [round(5 * bytes_received(wire) / nbytes, 1) for wire in pair.wires] == [1] * 5
    for sent, received in zip(pair.source.values, pair.destination.values, strict=True):
        sent, received = sent[SOURCE].reshape(256, -1), received[DESTINATION].reshape(256, -1)
        assert (received[:TOKENS] == sent[:TOKENS]).all()
        assert not received[TOKENS:].any()


def test_the_loss_of_one_connection_fails_the_read(pair):
    pair.wires[3].interrupt()
    with pytest.raises(PeerLost):
        pair.hand_over()


def test_a_hold_that_no_longer_stands_fails_the_read(pair, monkeypatch):
    take = HoldTable.take
    monkeypatch.setattr(HoldTable, "take", lambda table: take(table) + 1)
    with pytest.raises(Aborted, match="took back the blocks"):
        pair.hand_over()


@pytest.mark.parametrize("text", ["0", "65", "many", "-1"])
def test_a_wrong_number_of_streams_is_refused(monkeypatch, text):
    monkeypatch.setenv("TENSORFERRY_TCP_STREAMS", text)
    with pytest.raises(ValueError, match="TENSORFERRY_TCP_STREAMS"):
        KVEndpoint(PagedCache.allocate(LAYOUT, 1))
